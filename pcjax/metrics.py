"""Distortion metrics of adversarial clouds, and the confidence interval of a rate."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from scipy import special

from pcjax.geometry import assignment, distances, local_surface, masking
from pcjax.geometry.linalg import safe_norm
from pcjax.types import Cloud, Mask
from pcjax.validation import convert_tensors

__all__ = [
  "MOVED_THRESHOLD",
  "chamfer",
  "curvature",
  "distortion",
  "emd",
  "hausdorff",
  "regularity",
  "wilson_interval",
]

MOVED_THRESHOLD = 1e-6  # A shorter displacement is an attack's initial noise.
CONVENTION = (
  "Lengths are in the model's frame. chamfer and hausdorff are the mean and largest "
  "squared distance to the other cloud, in the worse direction; emd is not squared."
)
METRIC_NAMES = (
  *("points_changed", "chamfer", "hausdorff", "longest_move", "l2_frobenius"),
  *("l2_mean", "regularity", "curvature", "emd"),
)
_REMOVED_COORDINATE = 1e12  # Keeps removed points out of every neighborhood.


def _accept_tensors[**P, R](function: Callable[P, R]) -> Callable[P, R]:
  """Returns `function` with its PyTorch arguments converted to NumPy arrays."""

  @functools.wraps(function)
  def convert_and_call(*args: Any, **kwargs: Any) -> R:
    kwargs = {name: convert_tensors(value) for name, value in kwargs.items()}
    return function(*map(convert_tensors, args), **kwargs)

  return convert_and_call


chamfer = _accept_tensors(distances.chamfer)
hausdorff = _accept_tensors(distances.hausdorff)
emd = _accept_tensors(assignment.compute_emd)


@_accept_tensors
def distortion(
  clean: Cloud,
  adversarial: Float[Array, "m 3"],
  mask: Mask | None = None,
  *,
  paired: bool = True,
  with_emd: bool = True,
) -> dict[str, Float[Array, ""]]:
  """Returns every distortion metric of one cloud, over its remaining points.

  An undefined metric is NaN: EMD once points are removed or added, and the
  norms of the displacements unless the rows are paired.

  Args:
    clean: The clean cloud.
    adversarial: Its adversarial version.
    mask: The remaining points. Rows that `geometry.refill` filled are recognized
      without it, if nothing else changed.
    paired: Whether row i of one cloud corresponds to row i of the other, if both have
      the same size.
    with_emd: If false, EMD, which is solved on the host, is left at zero.
  """
  clean, adversarial = jnp.asarray(clean), jnp.asarray(adversarial)
  paired = paired and clean.shape == adversarial.shape
  kept = jnp.ones(len(adversarial), bool) if mask is None else jnp.asarray(mask)
  if paired:
    kept &= masking.infer_mask(clean, adversarial)
  adversarial, undefined = masking.refill(adversarial, kept), jnp.float32(jnp.nan)
  to_clean = jnp.where(kept, distances.compute_nearest_distances(adversarial, clean), 0)
  from_clean = distances.compute_nearest_distances(clean, adversarial)
  if paired:
    norms = jnp.where(kept, safe_norm(adversarial - clean, -1), 0)
    changed_count = ((norms > MOVED_THRESHOLD) | ~kept).sum()
    emd_input = jnp.where(kept.all(), adversarial, clean)
    emd_value = emd(clean, emd_input) if with_emd else jnp.float32(0)
  else:
    norms, emd_value = undefined[None], undefined
    changed_count = jnp.maximum(
      (to_clean > MOVED_THRESHOLD**2).sum(), (from_clean > MOVED_THRESHOLD**2).sum()
    )
  return {
    "chamfer": jnp.maximum(to_clean.sum() / kept.sum(), from_clean.mean()),
    "hausdorff": jnp.maximum(to_clean.max(), from_clean.max()),
    "l2_frobenius": safe_norm(norms),
    "l2_mean": norms.mean(),
    "longest_move": norms.max(),
    "points_changed": changed_count,
    "regularity": regularity(adversarial, kept),
    "curvature": curvature(clean, adversarial, kept),
    "emd": jnp.where(kept.all(), emd_value, undefined),
  }


@_accept_tensors
def regularity(points: Cloud, mask: Mask | None = None) -> Float[Array, ""]:
  """Returns GR, the maximum roughness of a point. A clean cloud has about 0.1."""
  points, kept, is_defined = _apply_mask(points, mask)
  maximum = jnp.where(kept, local_surface.compute_roughness(points), 0).max()
  return jnp.where(is_defined, maximum, jnp.nan)


@_accept_tensors
def curvature(
  clean: Cloud, adversarial: Float[Array, "m 3"], mask: Mask | None = None
) -> Float[Array, ""]:
  """Returns Curv, the mean squared curvature change from the nearest clean point."""
  points, kept, is_defined = _apply_mask(adversarial, mask)
  normals = local_surface.normals(clean)
  curvatures = local_surface.compute_curvatures(clean, normals)
  errors = local_surface.compute_curvature_errors(points, clean, normals, curvatures)
  return jnp.where(is_defined, errors.mean(where=kept), jnp.nan)


def _apply_mask(
  points: Cloud, mask: Mask | None
) -> tuple[Cloud, Mask, Bool[Array, ""]]:
  """Returns the masked cloud, the mask, and whether it has full neighborhoods."""
  kept = jnp.ones(len(points), bool) if mask is None else jnp.asarray(mask)
  masked = jnp.where(kept[:, None], points, _REMOVED_COORDINATE)
  return masked, kept, kept.sum() > local_surface.NEIGHBOR_COUNT


@_accept_tensors
def wilson_interval(successes: float, trials: float) -> tuple[float, float] | None:
  """Returns the 95% Wilson score interval of a rate, or None without trials."""
  if not trials:
    return None
  z = float(special.ndtri(0.975))
  center = (successes + z**2 / 2) / (trials + z**2)
  deviation = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5
  half_width = deviation / (trials + z**2)
  return (
    center - half_width if successes else 0.0,
    center + half_width if successes < trials else 1.0,
  )
