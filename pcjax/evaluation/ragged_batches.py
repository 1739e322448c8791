"""Batches of adversarial clouds of different sizes, with removed or added points."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from pcjax import validation
from pcjax.errors import InputError
from pcjax.evaluation import pairing
from pcjax.geometry.masking import refill
from pcjax.types import HostCloud, HostClouds

_refill_batch = jax.jit(jax.vmap(refill))


class Batch(NamedTuple):
  """Adversarial clouds of one size, with removed points replaced by remaining ones.

  Attributes:
    indices: Their indices among all clouds.
    points: The model's input.
    mask: The remaining points.
    paired: Whether each row corresponds to the clean cloud's row.
  """

  indices: Int[np.ndarray, " b"]
  points: Float[np.ndarray, "b m 3"]
  mask: Bool[np.ndarray, "b m"]
  paired: bool


def group_by_size(
  clean: HostClouds, adversarial: Any, mask: Any = None, pad: bool = True
) -> list[Batch]:
  """Groups clouds by size, and with `pad` pads those below their clean size."""
  validation.require_eager()
  if not isinstance(adversarial, list | tuple):
    adversarial = validation.validate_float_array(adversarial, "adversarial")
    if adversarial.ndim != 3:
      shape = list(adversarial.shape)
      raise InputError(f"adversarial must have shape [B, M, 3], not {shape}.")
  if len(adversarial) != len(clean):
    raise InputError(
      f"There are {len(clean)} clean clouds, but {len(adversarial)} adversarial ones."
    )
  if mask is not None and len(mask) != len(clean):
    raise InputError(f"mask must have a row for each of the {len(clean)} clouds.")
  clean_size, groups = clean.shape[1], dict[tuple[int, bool], list[Any]]()
  for index, cloud in enumerate(adversarial):
    points = _validate_cloud(cloud, index)
    size = len(points)
    kept = (
      np.ones(size, bool) if mask is None else _validate_mask(mask[index], size, index)
    )
    padding = 0, max(0, clean_size - size) * pad
    member = index, np.pad(points, (padding, (0, 0))), np.pad(kept, padding)
    groups.setdefault((size + padding[1], size == clean_size), []).append(member)
  return [_stack_batch(members, paired) for (_, paired), members in groups.items()]


def require_paired(clean: HostClouds, batches: list[Batch]) -> None:
  """Raises an `InputError` if `batches` are not in the order of `clean`."""
  clouds = {
    index: points[mask]
    for batch in batches
    for index, points, mask in zip(batch.indices, batch.points, batch.mask, strict=True)
  }
  if error := pairing.check_pairs(clean, [clouds[i] for i in range(len(clean))]).error:
    raise InputError(
      f"{error} Give the same clouds in the same order; if they are, disable this "
      "check with check_pairs=False or --nocheck_pairs."
    )


def _stack_batch(members: list[Any], paired: bool) -> Batch:
  indices, points, mask = map(np.stack, zip(*members, strict=True))
  if not mask.all():
    points = np.asarray(_refill_batch(points, mask))
  return Batch(indices, points, mask, paired)


def _validate_cloud(cloud: Any, index: int) -> HostCloud:
  points = validation.validate_float_array(cloud, "adversarial")
  if points.shape[1:] != (3,) or not 0 < len(points) <= validation.MAX_POINTS:
    raise InputError(
      f"Adversarial cloud {index} must have shape [M, 3], with M from 1 to "
      f"{validation.MAX_POINTS:,}, not {list(points.shape)}."
    )
  return points


def _validate_mask(mask: Any, size: int, index: int) -> Bool[np.ndarray, " m"]:
  mask = np.asarray(validation.convert_tensors(mask))
  if mask.shape != (size,) or not np.isin(mask, (0, 1)).all() or not mask.any():
    raise InputError(f"mask[{index}] must be {size} booleans, at least one true.")
  return mask.astype(bool)
