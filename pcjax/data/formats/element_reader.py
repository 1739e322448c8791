"""Reads the rows that a header declares: the text or binary body of PLY, OFF or PCD."""

import itertools
import mmap
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from pcjax.data.formats import base, text_io

_ROWS_PER_BLOCK = 2**17

Columns = dict[str, Any]
Offsets = Int[np.ndarray, " rows"]


class Field(NamedTuple):
  """A scalar of NumPy type `dtype` or, with a `length_dtype`, a list of them."""

  name: str
  dtype: str = "f4"
  length_dtype: str | None = None


class RaggedArray(NamedTuple):
  """One list per row, stored as the lengths and the concatenated values."""

  lengths: Int[np.ndarray, " rows"]
  values: np.ndarray


class TextBody:
  """Parses rows from lines, at the precision with which they are written."""

  def __init__(self, lines: Iterator[str]) -> None:
    self._lines = lines

  def read_rows(
    self, element: str, count: int, fields: Sequence[Field], requested: Collection[str]
  ) -> Columns:
    """Returns the `requested` fields of `count` rows. Errors call them `element`."""
    lines = self._take_lines(element, base.validate_row_count(count, element))
    if not any(field.length_dtype for field in fields):
      indices = {f.name: index for index, f in enumerate(fields) if f.name in requested}
      values = text_io.parse_columns(lines, indices.values() or [0])
      return dict(zip(indices, values.T, strict=False))
    blocks = []
    while block := list(itertools.islice(lines, _ROWS_PER_BLOCK)):
      numbers, row_lengths = text_io.parse_ragged_rows(block)
      bounds = np.append(0, row_lengths.cumsum())
      get_view = lambda _, numbers=numbers: (numbers, 1)  # noqa: E731
      blocks.append(_gather_fields(get_view, bounds, fields, requested, element))
    return _concatenate_blocks(blocks)

  def count_next_values(self) -> int:
    """Returns the number of values in the next row, without consuming it."""
    rows = list(itertools.islice(self._lines, 1))
    self._lines = itertools.chain(rows, self._lines)
    return len("".join(rows).split())

  def require_end(self) -> None:
    """Rejects rows that the header does not declare."""
    if len(next(self._lines, "").split()) >= 3:
      raise ValueError("it contains more rows than its header declares.")

  def _take_lines(self, element: str, count: int) -> Iterator[str]:
    taken = 0
    while taken < count:
      block = list(itertools.islice(self._lines, min(_ROWS_PER_BLOCK, count - taken)))
      if not block:
        raise base.make_truncation_error(element, count, taken)
      taken += len(block)
      yield from block


class BinaryBody:
  """Parses rows from a file's bytes, from `offset` on. `byte_order` is `<` or `>`."""

  def __init__(self, path: Path, offset: int, byte_order: str) -> None:
    with path.open("rb") as file:
      self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    self._offset, self._byte_order = offset, byte_order

  def read_rows(
    self, element: str, count: int, fields: Sequence[Field], requested: Collection[str]
  ) -> Columns:
    """See `TextBody.read_rows`."""
    blocks = []
    for start in range(0, base.validate_row_count(count, element), _ROWS_PER_BLOCK):
      bounds = self._find_row_bounds(min(_ROWS_PER_BLOCK, count - start), fields)
      if (bounds > len(self._bytes)).any():
        complete_count = start + sum(bounds[1:] <= len(self._bytes))
        raise base.make_truncation_error(element, count, complete_count)
      blocks.append(_gather_fields(self._get_view, bounds, fields, requested, element))
      self._offset = int(bounds[-1])
    return _concatenate_blocks(blocks)

  def require_end(self) -> None:
    """Accepts trailing bytes, because writers pad binary files."""

  def _get_view(self, type_code: str) -> tuple[np.ndarray, int]:
    """Returns the value of that type that starts at each byte, and its size."""
    dtype = np.dtype(self._byte_order + type_code)
    count = len(self._bytes) - dtype.itemsize + 1
    return np.ndarray(count, dtype, self._bytes, strides=(1,)), dtype.itemsize

  def _find_row_bounds(self, count: int, fields: Sequence[Field]) -> Offsets:
    """Returns each row's start and the last one's end, past the file if truncated."""
    sizes = [np.dtype(field.dtype).itemsize for field in fields]
    if not any(field.length_dtype for field in fields):
      return self._offset + sum(sizes) * np.arange(count + 1)
    field_formats = [
      (size, code and struct.Struct(self._byte_order + np.dtype(code).char))
      for size, (_, _, code) in zip(sizes, fields, strict=True)
    ]
    bounds = [offset := self._offset]
    try:
      for _ in range(count):
        for size, length in field_formats:
          if length:
            size = length.size + size * length.unpack_from(self._bytes, offset)[0]
          offset += size
        bounds.append(offset)
    except struct.error:
      bounds.append(len(self._bytes) + 1)
    return np.array(bounds)


def stack_coordinates(columns: Columns) -> base.Vertices:
  """Returns the fields x, y and z as one array."""
  return np.stack([columns.get(axis, ()) for axis in base.AXES], 1, dtype=float)


def require_axes(fields: Sequence[Field]) -> None:
  """Rejects rows without the scalar fields x, y and z."""
  names = [field.name for field in fields if not field.length_dtype]
  if not set(base.AXES) <= set(names):
    raise ValueError(f"its points have no x, y and z, only: {', '.join(names)}.")


def concatenate_ragged(arrays: Sequence[RaggedArray]) -> RaggedArray:
  """Returns the rows of all `arrays`, of which there may be none."""
  empty = RaggedArray(np.empty(0, np.int32), np.empty(0, np.int32))
  return RaggedArray(*map(np.concatenate, zip(empty, *arrays, strict=True)))


def _gather_fields(
  get_view: Callable[[str], tuple[np.ndarray, int]],
  bounds: Offsets,
  fields: Sequence[Field],
  requested: Collection[str],
  element: str,
) -> Columns:
  """Reads one field at a time, vectorized over the rows between `bounds`."""
  columns: Columns = {}
  cursors, row_ends = bounds[:-1], bounds[1:]

  def advance_cursors(distance: Any) -> Offsets:
    if np.any(distance < 0) or (cursors + distance > row_ends).any():
      raise ValueError(f"one of its {element} has fewer numbers than are declared.")
    return cursors + distance

  for name, dtype, length_dtype in fields:
    view, size = get_view(length_dtype or dtype)
    starts, cursors = cursors, advance_cursors(size)
    if length_dtype:
      lengths, (view, size) = _cast_to_int32(view[starts], element), get_view(dtype)
      starts, cursors = cursors, advance_cursors(size * lengths.astype(np.int64))
      if name in requested:
        offsets = np.repeat(starts - size * (lengths.cumsum() - lengths), lengths)
        values = view[offsets + size * np.arange(len(offsets))]
        columns[name] = RaggedArray(lengths, _cast_to_int32(values, element))
    elif name in requested:
      columns[name] = view[starts]
  return columns


def _cast_to_int32(numbers: np.ndarray, element: str) -> Int[np.ndarray, " n"]:
  with np.errstate(invalid="ignore"):
    integers = numbers.astype(np.int32)
  for invalid in numbers[integers != numbers][:1]:
    raise ValueError(f"one of its {element} has {invalid} for a count or an index.")
  return integers


def _concatenate_blocks(blocks: list[Columns]) -> Columns:
  columns: Columns = {}
  for name in list(blocks[0] if blocks else ()):
    chunks = [block.pop(name) for block in blocks]
    is_ragged = isinstance(chunks[0], RaggedArray)
    columns[name] = concatenate_ragged(chunks) if is_ragged else np.concatenate(chunks)
  return columns
