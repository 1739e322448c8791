"""Normals that preserve edges and thin sheets, from the best plane through each point.

PCA averages all neighbors, so it rounds an edge and mixes the two sides of a sheet.
Here each point scores candidate planes with a loss that outliers barely affect.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from pcjax.geometry import neighbors, oriented_normals
from pcjax.kernels import gather
from pcjax.types import Cloud

Candidates = Float[Array, "c n 3"]

_SCORING_COUNT = 32  # Neighbors whose residuals score a plane.
_SPANNING_COUNT = 7  # Each pair of these neighbors spans a plane with the point.
_SHARING_COUNT = 16  # Neighbors whose planes become candidates in the next round.
_SHARING_ROUNDS = 2
_BANDWIDTH = 1.3  # Of the neighbors' Gaussian weights, in neighborhood radii.
_RESIDUAL_FLOOR = 3e-3  # In neighborhood radii. Smaller residuals are rounding errors.
_INVERSE_TEMPERATURE = 3.0  # Of the final average over the candidates.
_FAR_COORDINATE = 10.0  # Outside the unit ball, so that it is no point's neighbor.


@jax.jit
def fit_normals(points: Cloud) -> Cloud:
  """Returns outward unit normals. They are not smooth, and no gradient flows."""
  points = oriented_normals.scale_to_unit_ball(lax.stop_gradient(points))
  distinct = jnp.where(_find_repeats(points)[:, None], _FAR_COORDINATE, points)
  members = neighbors.knn(points, distinct, min(_SCORING_COUNT, len(points))).T
  offsets = oriented_normals.compute_scaled_offsets(points, distinct, members)[1:]
  weights = jax.nn.softmax(-(offsets**2).sum(-1) / _BANDWIDTH**2, axis=0)
  x, y, z = jnp.moveaxis(offsets, -1, 0)

  def score_plane(normals: Cloud) -> Float[Array, " n"]:
    residuals = x * normals[:, 0] + y * normals[:, 1] + z * normals[:, 2]
    return -(weights * jnp.log(residuals**2 + _RESIDUAL_FLOOR**2)).sum(0)

  def select_best(candidates: Candidates) -> tuple[Cloud, Float[Array, "c n"]]:
    scores = lax.map(score_plane, candidates)
    return candidates[scores.argmax(0), jnp.arange(len(points))], scores

  def share_planes(normals: Cloud, _: None) -> tuple[Cloud, Cloud]:
    candidates = gather.take_rows(normals, members[:_SHARING_COUNT])
    best, scores = select_best(candidates)
    # Under noise many planes score alike, and their average is better than the best.
    shares = jax.nn.softmax(_INVERSE_TEMPERATURE * scores, axis=0)
    shares *= (candidates * best).sum(-1)
    return best, _normalize_vectors((shares[..., None] * candidates).sum(0))

  first, second = np.triu_indices(min(_SPANNING_COUNT, len(offsets)), 1)
  spanned = _normalize_vectors(jnp.cross(offsets[first], offsets[second]))
  _, averages = lax.scan(
    share_planes, select_best(spanned)[0], length=_SHARING_ROUNDS + 1
  )
  return oriented_normals.orient_normals(points, averages[-1], members)


def _find_repeats(points: Cloud) -> Bool[Array, " n"]:
  """Marks all copies of a point but one, since they span no plane."""
  order = jnp.lexsort(points.T)
  is_repeat = (points[order[1:]] == points[order[:-1]]).all(-1)
  return jnp.zeros(len(points), bool).at[order[1:]].set(is_repeat)


def _normalize_vectors(vectors: Float[Array, "*n 3"]) -> Float[Array, "*n 3"]:
  """Returns unit vectors, with the y axis in place of a zero vector."""
  lengths = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
  return jnp.where(
    lengths > 1e-9, vectors / lengths, jnp.eye(3, dtype=vectors.dtype)[1]
  )
