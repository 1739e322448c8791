"""Uniform sampling of points on a triangle mesh."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import spatial

from pcjax.data.formats.base import Shape, Triangles, Vertices

_FACES_PER_BLOCK = 2**18  # Gathering a large mesh at once would take gigabytes.


def compute_triangle_areas(
  vertices: Vertices, faces: Triangles
) -> Float[np.ndarray, " f"]:
  """Returns each triangle's area, which is non-finite if one of its vertices is."""
  areas = []
  for start in range(0, len(faces), _FACES_PER_BLOCK):
    block = faces[start : start + _FACES_PER_BLOCK]
    a, b, c = vertices[block.T].astype(float, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
      areas.append(np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2)
  return np.concatenate(areas)


def sample_triangles(
  mesh: Shape, weights: Float[np.ndarray, " f"], count: int, seed: int
) -> Shape:
  """Returns uniform points on triangles that are drawn in proportion to `weights`.

  Each has its triangle's normal, by the right-hand rule and of any length. That of a
  double-sided triangle has no defined sign, and is zero.
  """
  assert mesh.faces is not None
  rng, cdf = np.random.default_rng(seed), weights.cumsum()
  indices = np.searchsorted(cdf, cdf[-1] * rng.random(count), side="right")
  a, b, c = mesh.vertices[mesh.faces[indices].T].astype(float)
  uv = rng.random((count, 2))
  # Half of the parallelogram lies outside the triangle, and is reflected into it.
  u, v = np.where(uv.sum(1, keepdims=True) > 1, 1 - uv, uv).T[..., None]
  normals = np.cross(b - a, c - a)
  if mesh.is_reversed is not None:
    normals[mesh.is_reversed[indices]] *= -1
  normals[_find_double_sided(mesh, indices)] = 0
  return Shape(a + u * (b - a) + v * (c - a), normals=normals)


def _find_double_sided(
  mesh: Shape, indices: Int[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
  """Marks the faces at `indices` whose corners also occur with the opposite winding."""
  faces, is_reversed = mesh.faces, mesh.is_reversed
  assert faces is not None
  # Vertices match by position, since STL repeats each for every face.
  corners = spatial.KDTree(np.unique(mesh.vertices[faces[indices].ravel()], axis=0))
  vertex_ids, is_finite = (
    np.full(len(mesh.vertices), corners.n),
    np.isfinite(mesh.vertices).all(1),
  )
  vertex_ids[is_finite] = corners.query(
    mesh.vertices[is_finite], p=np.inf, distance_upper_bound=np.finfo(float).tiny
  )[1]

  def encode_faces(rows: np.ndarray, step: int) -> Int[np.ndarray, " m"]:
    """Returns a number for each face that does not depend on its first corner."""
    ids = vertex_ids[faces[rows, ::step]]
    if is_reversed is not None:
      ids = np.where(is_reversed[rows, None], ids[:, ::-1], ids)
    rotations = (np.roll(ids.T, shift, 0) for shift in range(3))
    return np.min(
      [np.ravel_multi_index(tuple(r), (corners.n + 1,) * 3) for r in rotations], 0
    )

  candidates = np.flatnonzero((vertex_ids < corners.n)[faces].all(1))
  return np.isin(encode_faces(indices, -1), encode_faces(candidates, 1))
