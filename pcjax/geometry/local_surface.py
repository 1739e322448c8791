"""The surface that a cloud samples: normals, curvature, roughness and outliers."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, ScalarLike

from pcjax.geometry import linalg, neighbors
from pcjax.kernels import gather
from pcjax.types import Cloud

NEIGHBOR_COUNT = 16


def _compute_offsets(points: Cloud, k: int, approximate: bool) -> Float[Array, "k n 3"]:
  """The offsets from each point to its `k` nearest others, or to all if fewer."""
  nearest = neighbors.knn(
    points, points, min(k + 1, len(points)), approximate=approximate
  )
  return gather.take_rows(points, nearest.T[1:]) - points


def _compute_smallest_eigenvectors(members: Float[Array, "k n 3"]) -> Cloud:
  # Eigenvectors have no derivative where a neighbourhood is symmetric.
  centered = lax.stop_gradient(members - members.mean(0))
  covariances = (centered[..., :, None] * centered[..., None, :]).sum(0)
  return jnp.linalg.eigh(covariances)[1][..., 0]


def normals(
  points: Cloud,
  k: int = NEIGHBOR_COUNT,
  *,
  with_self: bool = False,
  approximate: bool = False,
) -> Cloud:
  """Unit normals of either sign, by PCA of `k` nearest points. No gradient flows."""
  members = _compute_offsets(points, k - with_self, approximate)
  return _compute_smallest_eigenvectors(
    jnp.pad(members, ((int(with_self), 0), (0, 0), (0, 0)))
  )


def compute_curvatures(
  points: Cloud, normals: Cloud, *, approximate: bool = False
) -> Float[Array, " n"]:
  """The mean sine at which a point's neighbours leave its tangent plane."""
  offsets = _compute_offsets(points, NEIGHBOR_COUNT, approximate)
  lengths = jnp.maximum(linalg.safe_norm(offsets, -1), 1e-12)
  return (jnp.abs((offsets * normals).sum(-1)) / lengths).mean(0)


def compute_curvature_errors(
  points: Cloud,
  clean: Cloud,
  clean_normals: Cloud,
  clean_curvatures: Float[Array, " n"],
  *,
  approximate: bool = False,
) -> Float[Array, " n"]:
  """Each point's squared change of curvature from the clean point nearest to it."""
  nearest = neighbors.nearest(points, clean, approximate=approximate)
  nearest_normals = gather.take_rows(clean_normals, nearest)
  nearest_curvatures = gather.take_rows(clean_curvatures, nearest)
  return (
    compute_curvatures(points, nearest_normals, approximate=approximate)
    - nearest_curvatures
  ) ** 2


def compute_roughness(points: Cloud) -> Float[Array, " n"]:
  """The mean height of each point's neighbours over their own plane through it."""
  offsets = _compute_offsets(points, NEIGHBOR_COUNT, approximate=False)
  return jnp.abs((offsets * _compute_smallest_eigenvectors(offsets)).sum(-1)).mean(0)


def find_outliers(
  points: Cloud, k: int, alpha: ScalarLike, *, approximate: bool = False
) -> tuple[Bool[Array, " n"], Float[Array, " n"]]:
  """Which points' spacing is over `alpha` deviations above the mean; and the spacings.

  A spacing is the mean squared distance to the `k` nearest other points.
  """
  spacings = (_compute_offsets(points, k, approximate) ** 2).sum(-1).mean(0)
  # Relative to the minimum, so that rounding cannot put equal values above their mean.
  excess = lax.stop_gradient(spacings - spacings.min())
  return excess > excess.mean() + alpha * excess.std(ddof=1), spacings
