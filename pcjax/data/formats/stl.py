"""STL, as text or binary, with any number of solids."""

import re
from pathlib import Path

import numpy as np

from pcjax.data.formats import base, text_io, triangulation
from pcjax.data.formats.base import FileFormat, Shape, Vertices

_HEADER_BYTES = 84
_FACET = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("flags", "<u2")])
# A binary header may begin with `solid` too, so only a facet proves that it is text.
_TEXT_HEADER = re.compile(r"\s*solid[^\0]*?\n[ \t]*(facet|endsolid)", re.IGNORECASE)


def read_stl(path: Path) -> list[Shape]:
  is_text = _TEXT_HEADER.match(text_io.read_header(path))
  vertices = _read_text(path) if is_text else _read_binary(path)
  if len(vertices) % 3:
    raise ValueError("one of its facets does not have three vertices.")
  triangles = np.arange(len(vertices), dtype=np.int32).reshape(-1, 3)
  return [triangulation.build_mesh(vertices, triangulation.pack_triangles(triangles))]


def _read_text(path: Path) -> Vertices:
  chunks, last_line = [], ""
  for block in text_io.iterate_blocks(path):
    lines = text_io.split_lines(block.lower())
    vertex_lines = (line for line in lines if line.startswith("vertex"))
    chunks.append(text_io.parse_columns(vertex_lines, (1, 2, 3)))
    last_line = lines[-1] if lines else last_line
  if not last_line.replace(" ", "").startswith("endsolid"):
    raise ValueError("it is truncated: its last line is not `endsolid`.")
  return np.concatenate(chunks)


def _read_binary(path: Path) -> Vertices:
  available = (path.stat().st_size - _HEADER_BYTES) // _FACET.itemsize
  if available < 0:
    raise ValueError("it is neither a text STL nor long enough for a binary one.")
  declared = int(np.fromfile(path, "<u4", 1, offset=_HEADER_BYTES - 4)[0])
  # Streaming writers leave the count at 0.
  count = base.validate_row_count(declared or available, "facets")
  if count > available:
    raise base.make_truncation_error("facets", count, available)
  facets = np.fromfile(path, _FACET, count, offset=_HEADER_BYTES)
  return facets["vertices"].reshape(-1, 3)


FORMAT = FileFormat((".stl",), read_stl, up_axis="z")
