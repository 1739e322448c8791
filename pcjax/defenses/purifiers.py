"""PyTorch modules as input defenses."""

import dataclasses
from typing import Any

import jax
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray

from pcjax.defenses import base
from pcjax.errors import InputError
from pcjax.geometry import neighbors
from pcjax.kernels import gather
from pcjax.models import adapters
from pcjax.models.classifier import Classifier, Model
from pcjax.options import MaybeCount, validate_value
from pcjax.types import Cloud


def purified(
  model: Model,
  purifier: Any,
  *,
  channels_first: bool | None = None,
  draws: MaybeCount = None,
  batch_size: MaybeCount = None,
  copy: bool = True,
) -> Classifier:
  """Returns `model` preceded by a `torch.nn.Module` from clouds to clouds.

  Gradients pass through the purifier. If it has none, each output point passes its
  gradient to the nearest input point (BPDA).

  Args:
    model: The classifier, which need not be in PyTorch.
    purifier: Returns a batch in the layout of its input, or a list of clouds. If the
      number of points depends on the data, they are repeated to the input's number.
    channels_first: As for `wrap_torch`.
    draws: The number of draws that an attack's step averages. By default 4 for a random
      purifier.
    batch_size: As for `wrap_torch`.
    copy: As for `wrap_torch`.
  """
  if not adapters.is_torch_module(purifier):
    actual = type(purifier).__name__
    raise InputError(f"purifier must be a torch.nn.Module, not a {actual}.")
  from pcjax.models.pytorch.purifier import build_purifier  # PyTorch is optional.

  model, draws = (
    adapters.as_classifier(model),
    validate_value("draws", draws, MaybeCount),
  )
  function = build_purifier(
    purifier, model.num_points, channels_first, batch_size, copy
  )
  apply_fn, name = function.as_partial(), f"PyTorch purifier {type(purifier).__name__}"
  if not function.has_gradient:
    apply_fn, name = Partial(_apply_with_bpda, apply_fn), f"{name} (BPDA)"
  defended = base.preprocessed(model, apply_fn, draws=draws or function.draws)
  return dataclasses.replace(
    defended,
    twice_differentiable=model.twice_differentiable and not function.has_gradient,
    defense=", then ".join(filter(None, (name, model.defense))),
  )


def _apply_with_bpda(apply_fn: Partial, points: Cloud, key: PRNGKeyArray) -> Cloud:
  constant_points = jax.lax.stop_gradient(points)
  cloud = apply_fn(constant_points, key)
  sources = gather.take_rows(points, neighbors.nearest(cloud, constant_points))
  return cloud + (sources - jax.lax.stop_gradient(sources))
