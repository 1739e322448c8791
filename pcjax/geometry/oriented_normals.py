"""Oriented, differentiable normals: estimated, or carried along by a deformation."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.geometry import linalg, neighbors
from pcjax.kernels import chunking, gather, pairwise
from pcjax.types import Cloud

Neighborhoods = Int[Array, "k n"]

NEIGHBOR_COUNT = 10  # Including the point itself.
_RIDGE = 1e-3  # Of a neighborhood's variance. It bounds the derivatives.
_SOFTENING = 1e-3  # Of the cloud's squared radius.
_VOTING_ROUNDS = 4
_COPLANARITY = (
  0.1  # In neighborhood radii. A neighbor farther off the plane is ignored.
)
_FLAT_SIDE = (3e-6, 1e-5, 1e-6)  # In radii. It orients a cloud that is one plane.


def find_neighborhoods(points: Cloud, *, approximate: bool = False) -> Neighborhoods:
  """Returns the indices of the points that determine each point's normal."""
  k = min(NEIGHBOR_COUNT, len(points))
  return neighbors.knn(points, points, k, approximate=approximate).T


def estimate_normals(points: Cloud, members: Neighborhoods) -> Cloud:
  """Returns each neighborhood's direction of least variance, pointing outwards."""
  offsets = _center_members(points, members)
  covariances = _normalize_trace(_sum_outer_products(offsets))[0]
  constant = lax.stop_gradient(covariances)
  variances, axes = jnp.linalg.eigh(constant)
  unit_points = scale_to_unit_ball(lax.stop_gradient(points))
  normals, tangents = orient_normals(unit_points, axes[..., 0], members), axes[..., 1:]
  # This term is zero, with the eigenvector's derivative. That of `eigh` is not finite
  # where two variances are equal, as on a grid.
  change = ((covariances - constant) * normals[:, None]).sum(-1)
  gaps = jnp.maximum(variances[:, 1:] - variances[:, :1], _RIDGE)
  slopes = (tangents * change[..., None]).sum(1) / gaps
  return _tilt_normals(normals, (tangents * slopes[:, None]).sum(-1))


def transport_normals(
  points: Cloud, displacements: Cloud, normals: Cloud, members: Neighborhoods
) -> Cloud:
  """Returns the normals of a surface after its points have moved.

  Each normal tilts by the least-squares slope of its neighbors' displacements along
  it. That is exact for a plane under an affine map, and without displacements.

  Args:
    points: The positions after the displacements.
    displacements: The vector by which each point moved.
    normals: The unit normals before that.
    members: The neighborhoods of `points`.
  """
  offsets = _center_members(points, members)
  offsets -= (offsets * normals).sum(-1, keepdims=True) * normals
  heights = (gather.take_rows(displacements, members) * normals).sum(-1, keepdims=True)
  covariances, traces = _normalize_trace(_sum_outer_products(offsets))
  moments = (offsets * heights).sum(0) / traces
  # In the tangent plane, a 2 x 2 matrix A has the inverse (trace(A) - A) / det(A).
  determinants = (1 - (covariances**2).sum((1, 2))) / 2 + _RIDGE * (1 + _RIDGE)
  products = (1 + _RIDGE) * moments - (covariances * moments[:, None]).sum(-1)
  return _tilt_normals(normals, products / determinants[:, None])


def orient_normals(points: Cloud, normals: Cloud, members: Neighborhoods) -> Cloud:
  """Returns `normals`, each with the sign that points away from the nearby points.

  Coplanar neighbors then vote, which excludes the other side of a thin sheet. Unlike
  propagation along a spanning tree, this is parallel, and an error does not spread.
  `points` must be from `scale_to_unit_ball`.
  """
  flat_side = jnp.array(_FLAT_SIDE, points.dtype)

  def vote_block(queries: Float[Array, "m 3"], axes: Float[Array, "m 3"]) -> Array:
    weights = (pairwise.compute_squared_distances(queries, points) + _SOFTENING) ** -2
    levels = ((queries + flat_side) * axes).sum(-1, keepdims=True)
    depths = weights * (levels - jnp.matmul(axes, points.T, precision="highest"))
    return depths.sum(1) / jnp.maximum(jnp.abs(depths).sum(1), 1e-18)

  block_size = pairwise.get_query_block_size(len(points))
  votes = chunking.map_blocks(vote_block, block_size, points, normals)
  offsets = compute_scaled_offsets(points, points, members)
  others = gather.take_rows(normals, members)
  heights = (offsets * normals).sum(-1) ** 2 + (offsets * others).sum(-1) ** 2
  weights = (others * normals).sum(-1) ** 3 / (1 + heights / _COPLANARITY**2) ** 2
  weights /= jnp.maximum(jnp.abs(weights).sum(0), 1e-18)
  for _ in range(_VOTING_ROUNDS):
    votes = (weights * gather.take_rows(votes, members)).sum(0)
  return jnp.where(votes[:, None] < 0, -normals, normals)


def scale_to_unit_ball(points: Cloud) -> Cloud:
  """Returns `points` centered, and with a radius of 1 unless they coincide."""
  points = points - points.mean(0)
  return points / jnp.maximum(linalg.compute_radius(points), 1e-18)


def compute_scaled_offsets(
  queries: Cloud, points: Cloud, members: Neighborhoods
) -> Float[Array, "k n 3"]:
  """Returns the vectors to the members, in radii of the `NEIGHBOR_COUNT` nearest."""
  offsets = gather.take_rows(points, members) - queries
  radii = jnp.linalg.norm(offsets[:NEIGHBOR_COUNT][-1], axis=-1, keepdims=True)
  return offsets / jnp.maximum(radii, 1e-6)


def _center_members(points: Cloud, members: Neighborhoods) -> Float[Array, "k n 3"]:
  offsets = gather.take_rows(points, members) - points  # Exactly zero for duplicates.
  return offsets - offsets.mean(0)


def _sum_outer_products(offsets: Float[Array, "k n 3"]) -> Float[Array, "n 3 3"]:
  return (offsets[..., :, None] * offsets[..., None, :]).sum(0)


def _normalize_trace(
  matrices: Float[Array, "n 3 3"],
) -> tuple[Float[Array, "n 3 3"], Float[Array, "n 1"]]:
  """Returns `matrices` divided by their traces, and those, with 1 in place of 0."""
  traces = jnp.trace(matrices, axis1=1, axis2=2)[:, None]
  traces = jnp.where(traces > 1e-18, traces, 1)  # Its square must not underflow.
  return matrices / traces[..., None], traces


def _tilt_normals(normals: Cloud, slopes: Cloud) -> Cloud:
  return (normals - slopes) / jnp.sqrt(1 + (slopes**2).sum(-1, keepdims=True))
