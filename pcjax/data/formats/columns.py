"""Selects the coordinates and normals among the columns of a table or an array."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from pcjax.data.formats import normal_columns
from pcjax.data.formats.base import AXES, Shape
from pcjax.errors import InputError

ColumnsSpec = str | Sequence[int | str]  # As users give it.
Selection = tuple[str, ...]
Table = Float[np.ndarray, "n c"]

_AXIS_PATTERNS = [
  re.compile(
    rf"(?:(?:pos|position|points?|p|coords?|coordinates?|vertex|location)[\W_]*)?{axis}"
    rf"(?:[\W_]*(?:[cmk]?m|in|ft|pos\w*|coord\w*))?|points[:_]{index}|{survey_name}"
  )
  for index, (axis, survey_name) in enumerate(
    (("x", "easting"), ("y", "northing"), ("z", "elevation|height"))
  )
]
_MAX_EXTENT_RATIO = 200  # Between two coordinates of one object.


def parse_selection(columns: ColumnsSpec | None) -> Selection | None:
  """Returns the `columns` argument as lower-case strings, or rejects it."""
  if columns is None:
    return None
  items = columns.split(",") if isinstance(columns, str) else np.ravel(columns)
  selection = tuple(str(item).strip().lower() for item in items)
  is_list = len(selection) in (3, 6) and len(set(selection)) == len(selection)
  if not is_list and any(selection.count(axis) != 1 for axis in AXES):
    raise InputError(
      f"columns must be three distinct indices or names, such as 1,2,3, or a name for "
      f"every column, such as time,x,y,z, not {columns!r}."
    )
  return selection


def resolve_selection(
  selection: Selection, column_count: int, names: Sequence[str] = ()
) -> list[int]:
  """Returns the indices of x, y, z and any normal. `names` are those of the header."""
  if all(item.isdecimal() for item in selection):
    if max(indices := list(map(int, selection))) < column_count:
      return indices
  elif len(selection) in (3, 6) and set(selection) <= set(names):
    return list(map(list(names).index, selection))
  elif len(selection) == column_count and set(AXES) <= set(selection):
    return list(map(selection.index, (*AXES, *normal_columns.find_names(selection))))
  suffix = f": {', '.join(names)}" if names else ""
  raise ValueError(
    f"--columns={','.join(selection)} does not match its columns 0 to "
    f"{column_count - 1}{suffix}."
  )


def find_named_columns(names: Sequence[str]) -> list[int]:
  """Returns the indices of x, y, z and any normal in a lower-case header, or none."""
  axes = [
    next((i for i, name in enumerate(names) if pattern.fullmatch(name)), -1)
    for pattern in _AXIS_PATTERNS
  ]
  if min(axes) < 0:  # Any three names that differ only in the axis, such as `x_world`.
    triples = [
      list(map(names.index, triple))
      for name in names
      for match in re.finditer("x", name)
      if name not in normal_columns.NAMES
      for triple in [[name[: match.start()] + a + name[match.end() :] for a in AXES]]
      if set(triple) <= set(names)
    ]
    # After three other columns, it could as well be a velocity.
    if len(triples) != 1 or min(axes := triples[0]) >= 3:
      return []
  return axes + list(map(names.index, normal_columns.find_names(names)))


def take_columns(values: Table) -> Shape:
  """Returns the cloud of three selected columns, or of six with its normals."""
  return Shape(values[:, :3], normals=values[:, 3:] if values.shape[1] > 3 else None)


def infer_columns(
  values: Table, indices: Sequence[int] | None = None, *, has_header: bool = False
) -> Shape:
  """Returns the cloud in the first three columns after a row number, or raises.

  Args:
    values: The numeric columns.
    indices: Their indices in the file, for the error message.
    has_header: Whether a header names them, but not as x, y and z.
  """
  indices = range(values.shape[1]) if indices is None else indices
  if values.shape[1] == 3:
    return Shape(values)
  if is_row_number(values[:, 0]) and _are_alike(values[:, 1:4]):
    return infer_columns(values[:, 1:], indices[1:], has_header=has_header)
  normals = normal_columns.select_unnamed(values[:, 3:])
  first, is_integer = _drop_non_finite(values[:, 0]), _find_integer_columns(values)
  has_colors = is_integer[3:6].sum() == 3 and not (values[:, 3:6] > 2**16).any()
  # Another column first would leave z among the normals or colors.
  is_confirmed = has_colors or normal_columns.find_unit_columns(values[:, 3:6]) == 0
  if is_integer[0] and len(first) > 1 and (first[1:] > first[:-1]).all():
    raise make_ambiguity_error(indices, "may be an identifier or x")
  if not is_confirmed and len(first):
    if is_integer[0] and not is_integer[1:3].all():
      raise make_ambiguity_error(indices, "may be an identifier or x")
    if (first[1:] >= first[:-1]).all():
      raise make_ambiguity_error(indices, "never decreases, so it may be a time or x")
    if has_header:
      raise make_ambiguity_error(
        indices, "may not be x, which the header does not name"
      )
  return Shape(values[:, :3], normals=normals)


def is_row_number(column: Float[np.ndarray, " n"]) -> bool:
  """Returns whether `column` has consecutive integers once each, as no surface does."""
  is_integer = len(column) > 1 and column[0] % 1 == 0
  return bool(is_integer and (np.diff(np.sort(column)) == 1).all())


def make_ambiguity_error(indices: Sequence[int], cause: str) -> ValueError:
  """Returns the error for numeric columns, at `indices`, with two interpretations."""
  first, second = (",".join(map(str, indices[start : start + 3])) for start in (0, 1))
  return ValueError(
    f"its columns are ambiguous: column {indices[0]} {cause}. Give the indices of x, y "
    f"and z, as in --columns={first} or --columns={second}."
  )


def _are_alike(values: Table) -> bool:
  """Returns whether the columns may be x, y and z, unlike y, z and an intensity."""
  extents = [np.ptp(c.astype(float)) for c in map(_drop_non_finite, values.T) if len(c)]
  is_comparable = bool(extents) and max(extents) <= _MAX_EXTENT_RATIO * min(extents)
  return is_comparable and len(set(_find_integer_columns(values))) == 1


def _find_integer_columns(values: Table) -> np.ndarray:
  columns = map(_drop_non_finite, values.T[:6])
  return np.array([(column == column.round()).all() for column in columns])


def _drop_non_finite(column: Float[np.ndarray, " n"]) -> Float[np.ndarray, " m"]:
  return column[np.isfinite(column)]
