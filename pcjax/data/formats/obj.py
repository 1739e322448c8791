"""Wavefront OBJ: the vertices and faces of all objects and groups, as one shape."""

import re
from pathlib import Path

import numpy as np

from pcjax.data.formats import text_io, triangulation
from pcjax.data.formats.base import FileFormat, Shape, Vertices, validate_row_count
from pcjax.data.formats.element_reader import RaggedArray, concatenate_ragged


def read_obj(path: Path) -> list[Shape]:
  vertices, faces, vertex_count = [np.empty((0, 3))], [], 0
  for block in text_io.iterate_blocks(path):
    statements = _split_statements(block)
    if "surf" in block and any(line.startswith("surf ") for line in statements):
      raise ValueError("it contains free-form surfaces. Export it as polygons.")
    keywords, lines = np.array(statements, "U2"), np.array(statements, object)
    is_vertex, is_face = keywords == "v ", keywords == "f "
    vertices.append(text_io.parse_columns(lines[is_vertex], (1, 2, 3)))
    if is_face.any():
      face_text = re.sub(r"/\S*", "", "\n".join(lines[is_face])).replace("f ", "")
      indices, lengths = text_io.parse_ragged_rows(face_text.split("\n"))
      # A negative index is relative to the number of preceding vertices.
      preceding = np.repeat(vertex_count + is_vertex.cumsum()[is_face], lengths)
      indices = np.where(indices < 0, preceding + indices, indices - 1).clip(-1, 2**30)
      faces.append(RaggedArray(lengths.astype(np.int32), indices.astype(np.int32)))
    vertex_count = validate_row_count(vertex_count + len(vertices[-1]), "vertices")
  normals = None if faces else _read_normals(path, vertex_count)
  all_faces = concatenate_ragged(faces)
  return [triangulation.build_mesh(np.concatenate(vertices), all_faces, normals)]


def _split_statements(block: str) -> list[str]:
  """A backslash continues a line, but not a comment or a path that ends in one."""
  block = re.sub(r"(?<=[\d\s])\\\n(?=[ \t]*[-+.\d])", " ", re.sub("#.*", "", block))
  return text_io.split_lines(block.replace("\t", " "))


def _read_normals(path: Path, vertex_count: int) -> Vertices | None:
  """Without faces, normals belong to the vertices only if there is one for each."""
  blocks = (block for block in text_io.iterate_blocks(path) if "vn" in block)
  lines = (line for block in blocks for line in _split_statements(block))
  normals = text_io.parse_columns((x for x in lines if x.startswith("vn ")), (1, 2, 3))
  return normals if len(normals) == vertex_count else None


FORMAT = FileFormat((".obj",), read_obj, up_axis="y")
