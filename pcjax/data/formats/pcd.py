"""The Point Cloud Library's PCD: `ascii`, `binary` and `binary_compressed`."""

import contextlib
import itertools
import math
import struct
from pathlib import Path

import numpy as np

from pcjax.data.formats import element_reader, normal_columns, text_io
from pcjax.data.formats.base import AXES, FileFormat, Shape, validate_row_count
from pcjax.data.formats.element_reader import BinaryBody, Columns, Field, TextBody

_READ_FIELDS = (*AXES, *normal_columns.NAMES)
_PADDING = "_"  # Compressed data has no such fields, and text may omit them.
_MAX_FIELDS = 2**16
_MAX_LZF_RATIO = 88  # Three bytes decode to at most 264.


def read_pcd(path: Path) -> list[Shape]:
  header: dict[str, list[str]] = {}
  for line in text_io.split_lines(text_io.read_header(path).lower()):
    name, *values = line.split()
    header["fields" if name == "columns" else name] = values
    if name == "data":
      break
  for name in ("fields", "data"):
    if not header.get(name):
      raise ValueError(f"its header has no {name.upper()}.")
  shape = header.get("points") or header.get("width", ["0"]) + header.get("height", [])
  count, fields = validate_row_count(math.prod(map(int, shape))), _parse_fields(header)
  element_reader.require_axes(fields)
  encoding = header["data"][0]
  if encoding == "binary_compressed":
    columns = _read_compressed_columns(path, count, fields)
  else:
    body = _open_body(path, encoding)
    if isinstance(body, TextBody) and body.count_next_values() < len(fields):
      fields = [field for field in fields if field.name != _PADDING]
    columns = body.read_rows("points", count, fields, _READ_FIELDS)
    body.require_end()
  normals = normal_columns.stack_named(columns)
  return [Shape(element_reader.stack_coordinates(columns), normals=normals)]


def _open_body(path: Path, encoding: str) -> TextBody | BinaryBody:
  if encoding == "binary":
    return BinaryBody(path, text_io.find_body_offset(path, r"DATA\s+binary"), "<")
  if encoding != "ascii":
    raise ValueError(f"its DATA is {encoding}, not ascii, binary or binary_compressed.")
  lines = text_io.iterate_lines(path)
  lines = itertools.dropwhile(lambda line: line[:4].lower() != "data", lines)
  return TextBody(itertools.islice(lines, 1, None))


def _parse_fields(header: dict[str, list[str]]) -> list[Field]:
  names = header["fields"]
  types, sizes, counts = (
    header.get(key, [default] * len(names))
    for key, default in (("type", "f"), ("size", "4"), ("count", "1"))
  )
  if not len(names) == len(types) == len(sizes) == len(counts):
    raise ValueError("its FIELDS, SIZE, TYPE and COUNT differ in length.")
  if sum(map(int, counts)) > _MAX_FIELDS:
    raise ValueError(f"its COUNT declares more than {_MAX_FIELDS:,} values per point.")
  stores_padding = header["data"][0] != "binary_compressed"
  return [
    Field(name, type_code + size)
    for name, type_code, size, count in zip(names, types, sizes, counts, strict=True)
    for _ in range(int(count) if name != _PADDING or stores_padding else 0)
  ]


def _read_compressed_columns(path: Path, count: int, fields: list[Field]) -> Columns:
  """Reads LZF-compressed data, which is stored one field after another."""
  import imagecodecs  # Only this encoding needs it.

  sizes = [count * np.dtype(field.dtype).itemsize for field in fields]
  with path.open("rb") as file:
    file.seek(text_io.find_body_offset(path, r"DATA\s+binary_compressed"))
    compressed_size, size = struct.unpack("<II", file.read(8))
    compressed = file.read(min(compressed_size, path.stat().st_size))
  data: bytes | bytearray | memoryview = b""
  if 0 < size == sum(sizes) <= _MAX_LZF_RATIO * len(compressed):
    with contextlib.suppress(imagecodecs.LzfError):
      data = imagecodecs.lzf_decode(compressed, out=size)
  if not 0 < len(data) == size:
    raise ValueError(f"its compressed data does not decode to {count:,} points.")
  offsets = itertools.accumulate(sizes[:-1], initial=0)
  return {
    field.name: np.frombuffer(data, "<" + field.dtype, count, offset)
    for field, offset in zip(fields, offsets, strict=True)
    if field.name in _READ_FIELDS
  }


FORMAT = FileFormat((".pcd",), read_pcd, up_axis="z")
