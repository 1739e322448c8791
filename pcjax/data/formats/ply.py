"""PLY: a reader for text and both byte orders, and the writer of adversarial clouds."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, UInt8

from pcjax.data.coordinate_frame import Frame
from pcjax.data.formats import element_reader, normal_columns, text_io, triangulation
from pcjax.data.formats.base import AXES, FileFormat, Origin, Shape, validate_row_count
from pcjax.data.formats.element_reader import BinaryBody, Field, TextBody
from pcjax.storage import versioning
from pcjax.types import HostCloud

FORMAT_VERSION = 1

_END_HEADER = r"[ \t]*end_header"
_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">"}
_DTYPES = {
  **{"char": "i1", "short": "i2", "int": "i4", "float": "f4", "double": "f8"},
  **{"uchar": "u1", "ushort": "u2", "uint": "u4"},
}
_INDICES = ("vertex_indices", "vertex_index")
_READ_PROPERTIES = {
  "vertex": (*AXES, *normal_columns.NAMES, "kept"),
  "face": _INDICES,
  "tristrips": _INDICES,
}


def read_ply(path: Path) -> list[Shape]:
  header, *rest = re.split(
    rf"(?im)^{_END_HEADER}", text_io.read_header(path), maxsplit=1
  )
  if not header.lstrip().lower().startswith("ply") or not rest:
    raise ValueError("it has no PLY header, from `ply` to `end_header`.")
  body, elements = _open_body(path, header), {}
  for name, count, fields in list(_parse_elements(header)):
    if name == "vertex":
      element_reader.require_axes(fields)
    if name == "face" and count and not {f.name for f in fields} & set(_INDICES):
      raise ValueError("its faces have no vertex_indices.")
    if fields:
      requested = _READ_PROPERTIES.get(name, ())
      elements[name] = body.read_rows(f"{name} rows", count, fields, requested)
  body.require_end()
  vertices = element_reader.stack_coordinates(elements.get("vertex", {}))
  normals = normal_columns.stack_named(elements.get("vertex", {}))
  if metadata := _parse_metadata(path, header):
    frame = Frame(tuple(metadata["center"]), metadata["radius"], metadata["up"])
    mask = np.asarray(elements["vertex"].get("kept", np.ones(len(vertices))), bool)
    name, normalization = metadata["name"], metadata["normalization"]
    origin = Origin(name, frame, normalization, mask, metadata["target"])
    if len(elements) == 1:  # Otherwise another program has modified the file.
      return [Shape(vertices, origin=origin, normals=normals)]
  faces, strips = (
    element_reader.concatenate_ragged(list(elements.get(name, {}).values()))
    for name in ("face", "tristrips")
  )
  if len(strips.values):
    return [triangulation.add_strips(vertices, faces, strips, normals)]
  return [triangulation.build_mesh(vertices, faces, normals)]


def write_ply(
  path: Path,
  points: HostCloud,
  colors: UInt8[np.ndarray, "n 3"],
  moved: Bool[np.ndarray, " n"],
  origin: Origin,
  normals: HostCloud | None = None,
) -> None:
  """Writes `points` in the input file's coordinates, with `origin` as comments."""
  metadata = {
    "format_version": FORMAT_VERSION,
    **{name: getattr(origin, name) for name in ("name", "normalization", "target")},
    **dataclasses.asdict(origin.frame),
  }
  properties = dict.fromkeys(AXES, "double")
  properties |= dict.fromkeys(("red", "green", "blue", "moved", "kept"), "uchar")
  columns = [*origin.frame.to_file(points).T, *colors.T, moved, origin.mask]
  if normals is not None:
    properties |= dict.fromkeys(("nx", "ny", "nz"), "float")
    columns += list(origin.frame.permute_axes(normals).T)
  header = [
    "ply",
    "format binary_little_endian 1.0",
    *(f"comment pcjax.{name} {_encode_json(v)}" for name, v in metadata.items()),
    f"element vertex {len(points)}",
    *(f"property {ply_type} {name}" for name, ply_type in properties.items()),
    "end_header\n",
  ]
  dtype = [(name, "<" + _DTYPES[t]) for name, t in properties.items()]
  rows = np.rec.fromarrays(columns, dtype=dtype)
  path.write_bytes("\n".join(header).encode("ascii") + rows.tobytes())


def _encode_json(value: Any) -> str:
  """Escapes `end_header`, at which many readers end the header even in a comment."""
  text = json.dumps(value, separators=(",", ":"))
  return text.replace("end_header", r"end\u005fheader")


def _parse_metadata(path: Path, header: str) -> dict[str, Any]:
  """Returns the comments that `write_ply` wrote; none for another program's file."""
  comments = re.findall(r"^comment pcjax\.(\w+) (.*)$", header, re.MULTILINE)
  metadata = {name: json.loads(value) for name, value in comments}
  version = metadata.get("format_version", 0)
  versioning.require_supported_version(path, version, FORMAT_VERSION)
  return metadata


def _open_body(path: Path, header: str) -> TextBody | BinaryBody:
  match = re.search(r"^\s*format\s+(\S+)", header, re.MULTILINE)
  encoding = match[1].lower() if match else None
  if encoding in _BYTE_ORDERS:
    offset = text_io.find_body_offset(path, _END_HEADER)
    return BinaryBody(path, offset, _BYTE_ORDERS[encoding])
  if encoding != "ascii":
    raise ValueError(f"its format is {encoding}, not ascii, {', '.join(_BYTE_ORDERS)}.")
  lines = text_io.iterate_lines(path)
  lines = itertools.dropwhile(lambda line: line.lower() != "end_header", lines)
  lines = itertools.islice(lines, 1, None)
  return TextBody(line for line in lines if not line.startswith("comment"))


def _parse_elements(header: str) -> Iterator[tuple[str, int, list[Field]]]:
  """Yields the name, row count and fields of each element."""
  for text in re.split(r"^\s*element\s", header, flags=re.MULTILINE)[1:]:
    (name, count), *lines = (line.lower().split() for line in text.strip().split("\n"))
    fields = [_parse_property(tokens) for tokens in lines if tokens[:1] == ["property"]]
    yield name, validate_row_count(int(count), f"{name} rows"), fields


def _parse_property(tokens: list[str]) -> Field:
  types = tokens[-2:1:-1] if "list" in tokens else tokens[1:2]
  # NumPy's names, such as `float32`, are valid in PLY too.
  return Field(tokens[-1], *(_DTYPES.get(t) or np.dtype(t).str[1:] for t in types))


FORMAT = FileFormat((".ply",), read_ply, up_axis="z")
