"""Reads a scan block by block into a random subset, which bounds the memory."""

from collections.abc import Iterable

import numpy as np

from pcjax.data.formats import base
from pcjax.data.formats.base import Shape, Vertices

POINTS_PER_BLOCK = 2**19
MAX_KEPT_POINTS = 2_000_000


def collect_points(blocks: Iterable[Vertices], declared_count: int) -> Shape:
  """Returns all points of `blocks`, or a fixed random subset of `MAX_KEPT_POINTS`."""
  base.validate_row_count(declared_count)
  fraction = MAX_KEPT_POINTS / max(declared_count, MAX_KEPT_POINTS)
  rng, kept, count = np.random.default_rng(0), [np.empty((0, 3))], 0
  for block in blocks:
    size = round(fraction * (count + len(block))) - round(fraction * count)
    if size < len(block):
      count += len(block) - size
      block = block[np.sort(rng.choice(len(block), size, replace=False))]
    count += size
    kept.append(block)
  if count < declared_count:
    raise base.make_truncation_error("points", declared_count, count)
  return Shape(np.concatenate(kept), stored_count=count)
