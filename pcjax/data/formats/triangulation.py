"""Converts polygons to triangles that cover the same area."""

import mapbox_earcut
import numpy as np
from jaxtyping import Bool, Int

from pcjax.data.formats.base import Shape, Triangles, Vertices
from pcjax.data.formats.element_reader import RaggedArray, concatenate_ragged

_FACES_PER_BLOCK = 2**16


def build_mesh(
  vertices: Vertices, faces: RaggedArray | None, normals: Vertices | None = None
) -> Shape:
  """Returns the triangle mesh of `faces`, or else a cloud with `normals`."""
  if faces is None or not (faces.lengths >= 3).any():
    return Shape(vertices, normals=normals)
  lengths, indices = faces
  if indices.min() < 0 or indices.max() >= len(vertices):
    raise ValueError(f"a face index is out of range for {len(vertices):,} vertices.")
  if (lengths == 3).all():
    return Shape(vertices, indices.reshape(-1, 3))
  all_starts, triangles = lengths.cumsum() - lengths, []
  for length in np.unique(lengths[lengths >= 3]):
    starts = all_starts[lengths == length]
    for block in np.array_split(starts, -(-len(starts) // _FACES_PER_BLOCK)):
      polygons = indices[block[:, None] + np.arange(length)]
      triangles += _triangulate_polygons(vertices, polygons)
  all_triangles, is_reversed = map(np.concatenate, zip(*triangles, strict=True))
  return Shape(vertices, all_triangles, is_reversed=is_reversed)


def add_strips(
  vertices: Vertices, faces: RaggedArray, strips: RaggedArray, normals: Vertices | None
) -> Shape:
  """Like `build_mesh`, with triangle strips too, which the index -1 restarts."""
  indices = np.insert(strips.values, strips.lengths.cumsum(), -1)
  triangles = np.stack([indices[:-2], indices[1:-1], indices[2:]], 1)
  offsets = np.flatnonzero((triangles >= 0).all(1))
  all_faces = concatenate_ragged([faces, pack_triangles(triangles[offsets])])
  mesh = build_mesh(vertices, all_faces, normals)
  if mesh.faces is None:
    return mesh
  # The winding alternates along a strip. `build_mesh` lists the triangles first.
  restarts = np.maximum.accumulate(np.where(indices < 0, np.arange(len(indices)), -1))
  is_reversed = np.zeros(len(mesh.faces), bool)
  is_reversed[np.sum(faces.lengths == 3) :][: len(offsets)] = (
    offsets - restarts[offsets]
  ) % 2 == 0
  if mesh.is_reversed is not None:
    is_reversed |= mesh.is_reversed
  return mesh._replace(is_reversed=is_reversed)


def pack_triangles(triangles: Triangles) -> RaggedArray:
  """Returns `triangles` as the `faces` argument of `build_mesh`."""
  return RaggedArray(np.full(len(triangles), 3, np.int32), triangles.ravel())


def _triangulate_polygons(
  vertices: Vertices, faces: Int[np.ndarray, "f length"]
) -> list[tuple[Triangles, Bool[np.ndarray, " triangles"]]]:
  """Returns triangles, and which of them have the opposite winding of their face.

  It uses a triangle fan, or ear clipping where a fan would leave a concave face.
  """
  with np.errstate(invalid="ignore", over="ignore"):
    edges = vertices[faces[:, 1:]] - vertices[faces[:, :1]]
    triangle_normals = np.cross(edges[:, :-1], edges[:, 1:])
    normals = triangle_normals.sum(1)
    is_concave = (np.einsum("ftc,fc->ft", triangle_normals, normals) < 0).any(1)
  first, others = faces[~is_concave, :1], faces[~is_concave, 1:]
  fans = np.stack(np.broadcast_arrays(first, others[:, :-1], others[:, 1:]), -1)
  triangles = [(fans.reshape(-1, 3), np.zeros(fans.size // 3, bool))]
  for face, normal in zip(faces[is_concave], normals[is_concave], strict=True):
    planar = np.delete(vertices[face] - vertices[face[0]], np.abs(normal).argmax(), 1)
    indices = mapbox_earcut.triangulate_float64(
      np.ascontiguousarray(planar), np.array([len(face)], np.uint32)
    )
    ears = face[indices].reshape(-1, 3)
    a, b, c = vertices[ears.T]
    triangles.append((ears, np.cross(b - a, c - a) @ normal < 0))
  return triangles
