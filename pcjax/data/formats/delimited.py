"""Delimited text (TXT, XYZ, CSV, ...): one point per line, below any header lines."""

import contextlib
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcjax.data.formats import base, columns, dialect, normal_columns, text_io
from pcjax.data.formats.base import FileFormat, Shape
from pcjax.data.formats.columns import Selection
from pcjax.data.formats.dialect import Dialect, Row, is_integer, is_number
from pcjax.validation import MIN_POINTS

_SAMPLE_LINE_COUNT = 200
_LINES_PER_CHUNK = 4096  # A line that NumPy's parser rejects slows only its own chunk.
_FOOTER_WORDS = ("total", "sum", "mean", "average")  # In a spreadsheet's last row.
_FOOTER = re.compile(rf'(?i)[\s"]*(grand )?({"|".join(_FOOTER_WORDS)})(me)?\b')
_MAX_UNNAMED_COLUMNS = 16  # That are searched for coordinates and normals.


class _TableLayout(NamedTuple):
  """The position of the points in a table.

  Attributes:
    dialect: The delimiter and decimal separator.
    first_line_index: The index of the line with the first point.
    typical_row: A row whose numeric columns are those of most rows.
    axes: The indices of the columns to parse.
    build_shape: Returns the cloud, given those columns.
  """

  dialect: Dialect
  first_line_index: int
  typical_row: Row
  axes: list[int]
  build_shape: Callable[[columns.Table], Shape]


def read_delimited(
  path: Path, selection: Selection | None, max_lines: int | None = None
) -> list[Shape]:
  lines = _iterate_lines(path, max_lines)
  sample = list(itertools.islice(lines, _SAMPLE_LINE_COUNT))
  has_count = path.suffix.lower() == ".pts" and is_integer("".join(sample[:1]).strip())
  declared_count = base.validate_row_count(int(sample[0])) if has_count else 0
  layout, chunks, count = _infer_layout(sample, selection), [], 0
  lines = itertools.chain(sample[layout.first_line_index :], lines)
  for line_number in itertools.count(layout.first_line_index + 1, _LINES_PER_CHUNK):
    if not (chunk := list(itertools.islice(lines, _LINES_PER_CHUNK))):
      break
    chunks.append(_parse_chunk(chunk, line_number, layout, has_count))
    count = base.validate_row_count(count + len(chunks[-1]))
  if count < declared_count:
    raise base.make_truncation_error("points", declared_count, count)
  return [layout.build_shape(np.concatenate(chunks))]


def _iterate_lines(path: Path, max_lines: int | None) -> Iterator[str]:
  if max_lines is None:
    blocks = (b.removesuffix("\n").split("\n") for b in text_io.iterate_blocks(path))
    return itertools.chain.from_iterable(blocks)
  with text_io.open_text(path) as file:
    return iter([line.rstrip("\n") for line in itertools.islice(file, max_lines)])


def _infer_layout(lines: list[str], selection: Selection | None) -> _TableLayout:
  delimiter, rows = dialect.detect_delimiter(lines)
  if not rows:
    raise ValueError(
      f"none of its first {_SAMPLE_LINE_COUNT} lines has the three numbers x, y and z."
    )
  start = min(rows)
  if _is_default_header(rows[start]) and len(rows) > 1:
    del rows[start]
    start += 1
  cells = list(zip(*rows.values(), strict=True))  # By column.
  typical_row = [column[0] for column in cells]
  headers = [_split_header(line, delimiter) for line in reversed(lines[:start])]
  build_shape: Callable[[columns.Table], Shape] = columns.take_columns
  if 3 <= len(rows) < MIN_POINTS <= len(cells):  # Channels first: one line per axis.
    axes, build_shape = list(range(len(cells))), _transpose_table
  elif not (axes := _find_declared_columns(headers, cells, selection)):
    first = next(i for i, cell in enumerate(typical_row) if not _is_label(cell))
    others = range(first + 3, min(len(cells), first + _MAX_UNNAMED_COLUMNS))
    axes = [first, first + 1, first + 2, *(i for i in others if is_number(cells[i][0]))]
    if len(axes) == 3:
      width = max(len(cells), lines[start].count("\t") + 1)
      _require_z_column([h for h in headers if len(h) == width], cells[first:], first)
    has_header = any(_is_header(names, typical_row) for names in headers)
    build_shape = functools.partial(
      columns.infer_columns, indices=axes, has_header=has_header
    )
  _validate_axes(cells, axes[:3], delimiter)
  decimal = dialect.detect_decimal_separator([cells[axis] for axis in axes[:3]])
  detected = Dialect(delimiter, decimal)
  # A point that is formatted unlike the others is still not a header line.
  while start and _is_point(
    detected.split_cells(lines[start - 1]), len(cells), axes[:3]
  ):
    start -= 1
  return _TableLayout(detected, start, typical_row, axes, build_shape)


def _require_z_column(
  headers: list[Row], cells: Sequence[Sequence[str]], first: int
) -> None:
  """Rejects three numeric columns, from index `first` on, that end with x and y."""
  pairs = (names[first + 1 : first + 3] for names in headers)
  is_named = any("x" in x and x.replace("x", "y") == y for x, y in pairs)
  is_numbered = all(map(is_integer, cells[0])) and columns.is_row_number(
    np.array(cells[0], float)
  )
  if is_named or (is_numbered and len(cells) > 3 and not any(cells[3])):
    raise ValueError(
      f"its z column seems to be missing. If column {first} is x, pass "
      f"--columns={first},{first + 1},{first + 2}."
    )


def _transpose_table(values: columns.Table) -> Shape:
  return Shape(values[:3].T, normals=normal_columns.select_unnamed(values[3:].T))


def _is_default_header(row: Row) -> bool:
  """Returns whether `row` is 0, 1, 2, ..., which pandas writes for unnamed columns."""
  return row == list(map(str, range(len(row))))


def _is_point(row: Row, column_count: int, axes: list[int]) -> bool:
  is_header = _is_default_header(list(filter(None, row)))
  number_count = sum(is_number(row[axis]) for axis in axes if axis < len(row))
  return not is_header and len(row) >= min(column_count, 3) and number_count >= 2


def _is_label(cell: str) -> bool:
  return not is_number(cell) and (not cell or cell[0].isalpha())


def _is_header(names: Row, row: Row) -> bool:
  """Returns whether `names` has a word for each number in `row`."""
  pairs = zip(names, row, strict=False)
  are_words = (name[:1].isalpha() for name, cell in pairs if is_number(cell))
  return len(names) == len(row) and all(are_words)


def _split_header(line: str, delimiter: str | None) -> Row:
  """Returns the lower-case cells of `line`, without a comment marker or units."""
  text = re.sub(r"^[\s#/%]*(\w+:\s)?| ?[(\[][^,;|\t]*?[)\]]", "", line.lower())
  leading_tabs = line[: len(line) - len(line.lstrip("\t"))]
  return Dialect(delimiter).split_cells(leading_tabs + text)


def _find_declared_columns(
  headers: list[Row], cells: Sequence[Sequence[str]], selection: Selection | None
) -> list[int]:
  """Returns the columns of `selection`, or else of a header's x, y and z, or none."""
  if selection:
    matches = (h for h in headers if set(selection) <= set(h) and len(h) <= len(cells))
    names = next(matches, headers[0] if headers else [])
    if set(selection) <= set(names):
      names = _align_header(names, cells)
    return columns.resolve_selection(selection, len(cells), names)
  for names in filter(columns.find_named_columns, headers):
    axes = columns.find_named_columns(_align_header(names, cells))
    if max(axes[:3]) < len(cells):
      return axes if max(axes) < len(cells) else axes[:3]
  return []


def _align_header(names: Row, cells: Sequence[Sequence[str]]) -> Row:
  """R leaves its row names unnamed, and other programs their last columns."""
  first, axes = cells[0], columns.find_named_columns(names)[:3]
  if len(names) >= len(cells) or min(axes, default=0) > 0:
    return names
  if len(first) > 1 and all(map(is_integer, first)) and len(set(first)) == len(first):
    if not columns.is_row_number(np.array(first, float)):
      raise columns.make_ambiguity_error(range(len(cells)), "may be a row name or x")
    return ["", *names]
  return [""] * next(i for i, c in enumerate(cells) if not _is_label(c[0])) + names


def _validate_axes(
  table: Sequence[Sequence[str]], axes: list[int], delimiter: str | None
) -> None:
  for axis in axes:
    cell = table[axis][0] if axis < len(table) else ""
    if not is_number(cell):
      raise ValueError(f"column {axis + 1} should be a coordinate, but has {cell!r}.")
  # Three numbers with decimal commas would be split into six integers.
  cells = [cell for column in table[axes[0] : axes[0] + 6] for cell in column]
  if delimiter == "," and len(table) >= axes[0] + 6 and all(map(is_integer, cells)):
    for cell in filter(re.compile(r"-0$|0\d").match, cells):
      raise ValueError(
        f"',' is ambiguous near {cell!r}: it is both the delimiter and the decimal "
        "separator. Save the file with semicolons or decimal points."
      )


def _parse_chunk(
  lines: list[str], first_line_number: int, layout: _TableLayout, has_count: bool
) -> Float[np.ndarray, "n axes"]:
  delimiter, axes = layout.dialect.delimiter, layout.axes
  # A type for every column makes NumPy check each row's width.
  dtype = ",".join("f8" if i in axes else "U1" for i in range(len(layout.typical_row)))
  for text in _rewrite_for_numpy("\n".join(lines), layout.dialect):
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
      rows = np.loadtxt(
        text.split("\n"), dtype, None, delimiter, quotechar='"', ndmin=1
      )
      return np.stack([rows[f"f{axis}"] for axis in axes], 1)
  numbered_lines = enumerate(lines, first_line_number)
  points = (_parse_line(line, i, layout, has_count) for i, line in numbered_lines)
  return np.array(list(filter(None, points))).reshape(-1, len(axes))


def _rewrite_for_numpy(text: str, text_dialect: Dialect) -> Iterator[str]:
  """Yields versions of `text` for `np.loadtxt`, which is faster than `_parse_line`."""
  delimiter, decimal = text_dialect
  lowercase = text.lower()
  has_comments = any(token in lowercase for token in ("#", "//", *_FOOTER_WORDS))
  if has_comments or (decimal == "," and "." in text):
    return
  if decimal == delimiter:
    parts = text.split('"')
    parts[1::2] = '"'.join(parts[1::2]).replace(",", ".").split('"')[: len(parts) // 2]
    text = '"'.join(parts)
  elif decimal == ",":
    text = text.replace(",", ".")
  yield text
  if delimiter:
    text = re.sub(rf"\n[{delimiter}]+(?=\n)", "", f"\n{text}\n")
    for empty_cell in ("\n" + delimiter, *[2 * delimiter] * 2, delimiter + "\n"):
      text = text.replace(empty_cell, "nan".join(empty_cell))
    yield text


def _parse_line(
  line: str, line_number: int, layout: _TableLayout, has_count: bool
) -> list[float]:
  """Returns the values of `layout.axes`, NaN where missing, or none for a comment."""
  row, typical_row = layout.dialect.split_cells(line), layout.typical_row
  cells = [row[axis] if axis < len(row) else "" for axis in layout.axes]
  values = list(map(layout.dialect.parse_number, cells))
  has_other_width = len(row) != len(typical_row)
  is_comment = not any(map(is_number, cells[:4])) or (
    has_other_width and row[0][:1].isalpha() and not typical_row[0][:1].isalpha()
  )
  if is_comment or _FOOTER.match(line) or (has_count and len(row) == 1):
    return []
  for cell, value in zip(cells[:4], values, strict=False):
    if value is None and re.match(r"(?!#).*\d", cell):
      raise ValueError(f"line {line_number:,} has {cell!r}, unlike the other numbers.")
  if has_other_width:
    actual, expected = (sum(map(is_number, each)) for each in (row, typical_row))
    if actual != expected:
      raise ValueError(f"line {line_number:,} has {actual} numbers, not {expected}.")
  return [math.nan if value is None else value for value in values]


_SUFFIXES = (".txt", ".xyz", ".csv", ".tsv", ".pts", ".asc", ".xyzn", ".xyzrgb")
FORMAT = FileFormat(_SUFFIXES, read_delimited, up_axis="y", has_columns=True)
