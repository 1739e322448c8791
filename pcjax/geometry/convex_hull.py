"""Convex solids, as triangles whose normals point out. Empty triangles pad them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from pcjax.geometry.linalg import safe_norm

Triangles = Float[Array, "f 3 3"]


def compute_convex_hull(vertices: Float[Array, "k 3"]) -> Float[Array, "2*k-4 3 3"]:
  """The convex hull of a few vertices, no four of which lie in one plane.

  Every triple is tried, which gives a fixed shape and a gradient.
  """
  triples = jnp.asarray(np.array([*itertools.combinations(range(len(vertices)), 3)]))
  detached = jax.lax.stop_gradient(vertices)
  heights = _compute_heights(detached, detached[triples])
  is_other = (jnp.arange(len(vertices))[:, None, None] != triples).all(-1)
  is_outward, is_inward = (
    (heights < 0).all(0, where=is_other),
    (heights > 0).all(0, where=is_other),
  )
  [indices] = jnp.nonzero(
    is_outward | is_inward, size=2 * len(vertices) - 4, fill_value=-1
  )
  oriented = jnp.where(
    is_inward[indices, None], triples[indices, ::-1], triples[indices]
  )
  return jnp.where(indices[:, None, None] < 0, 0, vertices[oriented])


def compute_triangle_areas(triangles: Triangles) -> Float[Array, " f"]:
  """The area of each triangle."""
  return safe_norm(_compute_normals(triangles), -1) / 2


def contains_points(solid: Triangles, points: Float[Array, "n 3"]) -> Bool[Array, " n"]:
  """Which points lie within the solid. One without any area contains none."""
  return (_compute_heights(points, solid) <= 0).all(1) & compute_triangle_areas(
    solid
  ).any()


def sample_triangle_points(
  triangles: Triangles, key: PRNGKeyArray
) -> Float[Array, "f 3"]:
  """A uniformly random point of each triangle, which moves with its vertices."""
  fractions = jax.random.uniform(key, (2, len(triangles), 1), triangles.dtype)
  u, v = jnp.where(fractions.sum(0) > 1, 1 - fractions, fractions)
  a, b, c = jnp.unstack(triangles, axis=1)
  return a + u * (b - a) + v * (c - a)


def _compute_normals(triangles: Triangles) -> Float[Array, "f 3"]:
  a, b, c = jnp.unstack(triangles, axis=1)
  return jnp.cross(b - a, c - a)


def _compute_heights(
  points: Float[Array, "n 3"], triangles: Triangles
) -> Float[Array, "n f"]:
  """Each point's height over each triangle's plane, times twice that area."""
  normals, origins = _compute_normals(triangles), triangles[:, 0]
  terms = ((points[:, None, i] - origins[:, i]) * normals[:, i] for i in range(3))
  return sum(terms, jnp.zeros((), points.dtype))
