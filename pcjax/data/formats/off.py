"""Geomview's OFF, including ModelNet's files with no space after the keyword."""

import re
from pathlib import Path

import numpy as np

from pcjax.data.formats import element_reader, normal_columns, text_io, triangulation
from pcjax.data.formats.base import FileFormat, Shape, validate_row_count
from pcjax.data.formats.element_reader import BinaryBody, Field, TextBody

_KEYWORD = re.compile(r"(?i:(ST)?(C)?(N)?(4)?)(n)?(?i:OFF\s*(BINARY)?)")


def read_off(path: Path) -> list[Shape]:
  first_line, *_ = text_io.split_lines(text_io.read_header(path)) or [""]
  keyword = _KEYWORD.match(first_line)
  flags = map(bool, keyword.groups() if keyword else [False] * 6)
  has_texture, has_color, has_normal, is_homogeneous, has_dimension, is_binary = flags
  names = ["dimension"] * has_dimension + ["vertices", "faces", "edges"]
  vertex_fields = list(map(Field, "xyzw"[: 3 + is_homogeneous]))
  normal_names = ("nx", "ny", "nz") if has_normal else ()
  vertex_fields += map(Field, normal_names)
  face_fields = [Field("indices", "i4", "i4")]
  body: TextBody | BinaryBody
  if is_binary:
    body = BinaryBody(path, text_io.find_body_offset(path, r"[^#\r\n]*BINARY"), ">")
    header = body.read_rows("headers", 1, [Field(name, "i4") for name in names], names)
    counts = {name: int(value[0]) for name, value in header.items()}
    vertex_fields += [Field("")] * (4 * has_color + 2 * has_texture)
    face_fields.append(Field("color", "f4", "i4"))
  else:
    lines = text_io.iterate_lines(path)
    tokens = next(lines, "")[keyword.end() if keyword else 0 :].split()
    while len(tokens) < len(names) - 1 and (line := next(lines, None)):
      tokens += line.split()
    if not tokens or not all(token.isdigit() for token in tokens):
      raise ValueError("it does not begin with OFF and the vertex and face counts.")
    body, counts = TextBody(lines), dict(zip(names, map(int, tokens), strict=False))
  if counts.get("dimension", 3) != 3:
    raise ValueError(f"its vertices have {counts['dimension']} dimensions, not 3.")
  face_count = validate_row_count(counts.get("faces", 0), "faces")
  requested = (*"xyzw", *(() if face_count else normal_names))
  columns = body.read_rows("vertices", counts["vertices"], vertex_fields, requested)
  faces = body.read_rows("faces", face_count, face_fields, ["indices"]).get("indices")
  body.require_end()
  vertices = element_reader.stack_coordinates(columns)
  if "w" in columns:
    with np.errstate(divide="ignore", invalid="ignore"):
      vertices /= columns["w"][:, None]
  return [
    triangulation.build_mesh(vertices, faces, normal_columns.stack_named(columns))
  ]


FORMAT = FileFormat((".off",), read_off, up_axis="z")
