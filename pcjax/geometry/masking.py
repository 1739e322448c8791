"""Point removal at a static shape: removed rows repeat the remaining ones."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from pcjax.kernels import gather
from pcjax.types import Cloud, Mask


def refill(points: Cloud, kept: Mask) -> Cloud:
  """Kept rows stay, and the i-th removed row repeats kept row i, cyclically.

  The gradients of the copies add up on their source.
  """
  return gather.take_rows(points, find_refill_sources(kept))


def find_refill_sources(kept: Mask) -> Int[Array, " n"]:
  """The index of the point that each row of `refill` holds."""
  count = len(kept)
  sources = jnp.nonzero(kept, size=count)[0]
  removal_order = (jnp.cumsum(~kept) - 1) % jnp.maximum(kept.sum(), 1)
  return jnp.where(kept, jnp.arange(count), gather.take_rows(sources, removal_order))


def infer_mask(clean: Cloud, changed: Cloud) -> Mask:
  """The mask from which `refill` makes `changed` of `clean`; if none does, all rows."""
  is_equal = (clean == changed).all(-1)
  return is_equal | ~(is_equal.any() & (refill(clean, is_equal) == changed).all())
