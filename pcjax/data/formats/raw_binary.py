"""Headerless float32 rows (`.bin`), as in KITTI, nuScenes and ScanObjectNN."""

from pathlib import Path

import numpy as np

from pcjax.data.formats import base, columns
from pcjax.data.formats.base import AXES, FileFormat, Shape
from pcjax.data.formats.columns import Selection, Table

_SCANOBJECTNN_WIDTH = 11  # x, y, z, a normal, a color and two labels.
_MAX_COORDINATE = 1e8  # Bytes of another type give larger floats.


def read_raw_binary(path: Path, selection: Selection | None) -> list[Shape]:
  if path.stat().st_size % 4:
    raise ValueError("its size is not a multiple of the 4 bytes of a float32.")
  values = np.asarray(np.memmap(path, "<f4", "r"))
  point_count, remainder = divmod(len(values) - 1, _SCANOBJECTNN_WIDTH)
  if not remainder and values[0] == point_count:
    shape = columns.take_columns(values[1:].reshape(-1, _SCANOBJECTNN_WIDTH)[:, :6])
    return [shape._replace(up_axis="y", is_benchmark=True)]
  if selection and set(AXES) <= set(selection):
    if (rows := _reshape_rows(values, len(selection))) is None:
      raise ValueError(f"its {len(values):,} floats are not rows of {len(selection)}.")
    indices = columns.resolve_selection(selection, len(selection))
    return [columns.take_columns(rows[:, indices])]
  for width in (5, 4):
    if (rows := _reshape_rows(values, width)) is not None and _is_lidar_sweep(rows):
      return [Shape(rows[:, :3])]
  raise ValueError(
    "it does not have the layout of KITTI, nuScenes or ScanObjectNN. If it has rows of "
    "float32, name every column, as in --columns=x,y,z,intensity."
  )


def _reshape_rows(values: np.ndarray, width: int) -> Table | None:
  base.validate_row_count(len(values) // width)
  return None if len(values) % width else values.reshape(-1, width)


def _is_lidar_sweep(rows: Table) -> bool:
  """Tests for x, y, z, an intensity and, in a fifth column, nuScenes's ring index.

  With a wrong width, coordinates would be among the attributes and exceed their range.
  """
  points, attributes, rings = rows[:, :3], rows[:, 3:], rows[:, 4:]
  if (np.abs(points) > _MAX_COORDINATE).any() or (rings != rings.round()).any():
    return False
  return any(
    ((attributes >= 0) & (attributes <= maximum)).all()
    and ((points < 0) | (points > maximum)).any()
    for maximum in (1, 255)
  )


FORMAT = FileFormat((".bin",), read_raw_binary, up_axis="z", has_columns=True)
