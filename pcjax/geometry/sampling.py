"""Farthest-point sampling."""

from jaxtyping import Array, Int

from pcjax.errors import InputError
from pcjax.kernels.farthest_points import sample_farthest_points
from pcjax.types import Cloud


def farthest_points(
  points: Cloud, count: int, *, skip_origin: bool = False
) -> Int[Array, " count"]:
  """The indices of `count` evenly spread points, in order of selection from index 0.

  With `skip_origin`, no later point has a squared norm of 1e-3 or less, as in the CUDA
  kernel behind the public PCT and Mamba weights.
  """
  if count > len(points):
    raise InputError(f"Cannot pick {count} centres from {len(points)} points.")
  return sample_farthest_points(points, count, skip_origin=skip_origin)
