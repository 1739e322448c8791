"""DUP-Net: outlier removal followed by upsampling."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from pcjax.defenses.base import Preprocessor, defense, preprocessed
from pcjax.defenses.methods.sor import drop_outliers
from pcjax.errors import InputError
from pcjax.geometry import sampling
from pcjax.kernels import gather
from pcjax.models import numerics, zoo
from pcjax.models.classifier import Classifier
from pcjax.models.network import to_fast_inference
from pcjax.options import Count, Scalar
from pcjax.types import Cloud

Output = Literal["all", "first", "fps"]


@defense
def dup_net(
  model: Classifier,
  *,
  upsampler: Any = None,
  output: Output = "all",
  k: Count = 2,
  alpha: Scalar = 1.1,
) -> Classifier:
  """DUP-Net (Zhou et al., 2019): `sor`, followed by fourfold upsampling with PU-Net.

  Gradients pass straight through PU-Net, from each new point to its source point.

  Args:
    model: The classifier to defend.
    upsampler: From `pcjax.load_upsampler`; by default the bundled `pu_net`.
    output: The model receives `all` upsampled points, or as many as the input has:
      those of PU-Net's `first` branch, or a farthest point sample (`fps`).
    k: As for `sor`.
    alpha: As for `sor`.
  """
  upsampler = zoo.load_upsampler() if upsampler is None else upsampler
  if getattr(upsampler, "kind", None) != "upsampler":
    raise InputError("upsampler must be a network, as from pcjax.load_upsampler().")
  preprocessors = (
    Preprocessor.from_function(
      _filter_and_upsample,
      to_fast_inference(upsampler, precision),
      alpha,
      k=k,
      output=output,
      approximate=precision.approximate,
    )
    for precision in (numerics.Numerics(), numerics.get_fast_numerics())
  )
  return preprocessed(model, *preprocessors)


def _filter_and_upsample(
  points: Cloud,
  key: PRNGKeyArray,
  upsampler: Any,
  alpha: ScalarLike,
  k: int,
  output: Output,
  approximate: bool,
) -> Float[Array, "m 3"]:
  filtered = drop_outliers(points, k, alpha, approximate=approximate)
  detached = jax.lax.stop_gradient(filtered)
  upsampled = upsampler(detached)
  upsampled += jnp.tile(filtered - detached, (len(upsampled) // len(points), 1))
  if output == "fps":
    return gather.take_rows(upsampled, sampling.farthest_points(upsampled, len(points)))
  return upsampled if output == "all" else upsampled[: len(points)]
