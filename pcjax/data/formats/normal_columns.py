"""Finds a file's normals, by the names of its columns or else by their values."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from pcjax.data.formats.base import AXES, Vertices

_NAME_TRIPLES = [
  tuple(prefix + axis for axis in AXES) for prefix in ("n", "normal_", "normal", "n_")
]
NAMES = tuple(name for triple in _NAME_TRIPLES for name in triple)

_SAMPLE_SIZE = 1000  # Rows.
_LENGTH_TOLERANCE = 0.05


def find_names(available: Collection[str]) -> tuple[str, ...]:
  """Returns the three lower-case names of the normal's components, or else none."""
  return next((names for names in _NAME_TRIPLES if set(names) <= set(available)), ())


def stack_named(columns: Mapping[str, Any]) -> Vertices | None:
  """Returns the columns that are named as normals, if there are any."""
  names = find_names(columns)
  return np.stack([columns[name] for name in names], -1) if names else None


def find_unit_columns(values: Float[np.ndarray, "n c"]) -> int | None:
  """Returns the index of the first three adjacent columns that hold unit vectors."""
  sample = values[:: len(values) // _SAMPLE_SIZE + 1].astype(float)
  for start in range(values.shape[1] - 2):
    with np.errstate(over="ignore"):
      lengths = np.linalg.norm(sample[:, start : start + 3], axis=1)
    lengths = lengths[lengths > 0]  # Zero and NaN mark a missing normal.
    if len(lengths) and (np.abs(lengths - 1) < _LENGTH_TOLERANCE).all():
      return start
  return None


def select_unnamed(values: Float[np.ndarray, "n c"]) -> Vertices | None:
  """Returns the normals among the unnamed columns that follow x, y and z, if any.

  Pure colors are unit vectors too, so at least one component must be negative.
  """
  if (start := find_unit_columns(values)) is None:
    return None
  normals = values[:, start : start + 3]
  return normals if (normals < 0).any() else None
