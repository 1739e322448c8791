"""A simulated scan of an object with an attached patch."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.geometry import convex_hull, neighbors
from pcjax.geometry.linalg import safe_norm

SAMPLES = 2**14
NOISE = 0.005
# A patch extends this far past its vertices, so that it can be printed.
THICKNESS = 0.01

_NEIGHBOR_COUNT = 5
_RESOLUTION = 32
_MAX_HOLE_WIDTH = 4  # In pixels. A narrower hole is attributed to sampling.
_IMAGE_SIZE = _RESOLUTION + 2 * (_MAX_HOLE_WIDTH + 1)


class Surface(NamedTuple):
  """An object, as many points on it and its depth as seen from six sides.

  Attributes:
    samples: Points spread evenly over it.
    area: Its area.
    box: Its minimum and maximum coordinates.
    depths: Along each axis, the minimum and maximum coordinate under each pixel.
  """

  samples: Float[Array, "s 3"]
  area: Float[Array, ""]
  box: Float[Array, "2 3"]
  depths: Float[Array, "2 pixels"]

  @classmethod
  def from_samples(cls, samples: Float[Array, "s 3"], area: ScalarLike) -> "Surface":
    box = jnp.stack([samples.min(0), samples.max(0)])
    background = jnp.full(3 * _IMAGE_SIZE**2, jnp.inf, samples.dtype)
    pixels = _project_to_pixels(samples, box)
    depths = jnp.stack(
      [s * _fill_holes(background.at[pixels].min(s * samples)) for s in (1, -1)]
    )
    return cls(samples, jnp.asarray(area), box, depths)

  @classmethod
  def from_cloud(cls, points: Float[Array, "n 3"], key: PRNGKeyArray) -> "Surface":
    """Samples the triangles that each point forms with its nearest neighbours."""
    nearest = neighbors.knn(points, points, _NEIGHBOR_COUNT + 1)
    point_key, pair_key, position_key = jax.random.split(key, 3)
    indices = jax.random.randint(point_key, (SAMPLES, 1), 0, len(points))
    combinations = jnp.array(
      [*itertools.combinations(range(1, _NEIGHBOR_COUNT + 1), 2)]
    )
    pairs = jax.random.choice(pair_key, combinations, (SAMPLES,))
    triangles = points[jnp.concatenate([indices, nearest[indices, pairs]], 1)]
    discs = jnp.pi * ((points[nearest[:, -1]] - points) ** 2).sum(-1)
    return cls.from_samples(
      convex_hull.sample_triangle_points(triangles, position_key),
      discs.sum() / _NEIGHBOR_COUNT,
    )

  def in_view(self, points: Float[Array, "n 3"]) -> Bool[Array, " n"]:
    """Which points the object leaves visible from at least one side."""
    minima, maxima = self.depths[:, _project_to_pixels(points, self.box)]
    return ((points < minima) | (points > maxima)).any(-1)


def simulate_scan(
  surface: Surface,
  patch: convex_hull.Triangles,
  key: PRNGKeyArray,
  *,
  count: int,
  noise: ScalarLike,
  normalized: bool,
) -> Float[Array, "count 3"]:
  """Samples the visible surface of the object and its patch, uniformly by area.

  Args:
    surface: The object.
    patch: A convex solid. Without any area, the bare object is scanned.
    key: Draws the points.
    count: The number of points.
    noise: The standard deviation of the error on each coordinate.
    normalized: Centre the scan and scale it to the unit ball, as loading it would.
  """
  face_key, position_key, row_key, noise_key = jax.random.split(key, 4)
  sample_count = count + count // 2  # Some are occluded.
  cumulative_areas = jax.lax.stop_gradient(
    convex_hull.compute_triangle_areas(patch)
  ).cumsum()
  draws = (cumulative_areas[-1] + surface.area) * jax.random.uniform(
    face_key, (sample_count,)
  )
  faces = (draws[:, None] >= cumulative_areas).sum(1)
  on_patch = faces < len(patch)
  patch_points = convex_hull.sample_triangle_points(
    patch[jnp.where(on_patch, faces, 0)], position_key
  )
  object_points = jax.random.choice(row_key, surface.samples, (sample_count,))
  is_visible = jnp.where(
    on_patch,
    surface.in_view(patch_points),
    ~convex_hull.contains_points(patch, object_points),
  )
  [indices] = jnp.nonzero(is_visible, size=count, fill_value=is_visible.argmax())
  points = jnp.where(on_patch[:, None], patch_points, object_points)[indices]
  points += noise * jax.random.normal(noise_key, points.shape, points.dtype)
  if not normalized:
    return points
  points -= points.mean(0)
  return points / jnp.maximum(safe_norm(points, -1).max(), 1e-30)


def _project_to_pixels(
  points: Float[Array, "n 3"], box: Float[Array, "2 3"]
) -> Int[Array, "n 3"]:
  """Each point's pixel in the depth image of each axis, which has an empty border."""
  size = jnp.maximum((box[1] - box[0]).max(), 1e-30) * 1.0001 / _RESOLUTION
  cells = jnp.floor((points - box[0]) / size) + _MAX_HOLE_WIDTH + 1
  cells = jnp.clip(cells, 0, _IMAGE_SIZE - 1).astype(int)
  return (jnp.arange(3) * _IMAGE_SIZE + jnp.roll(cells, 1, 1)) * _IMAGE_SIZE + jnp.roll(
    cells, 2, 1
  )


def _fill_holes(nearest: Float[Array, " pixels"]) -> Float[Array, " pixels"]:
  """A morphological closing of the depth images, which keeps their outlines."""
  images, window = (
    nearest.reshape(3, _IMAGE_SIZE, _IMAGE_SIZE),
    (1, *[_MAX_HOLE_WIDTH + 1] * 2),
  )
  for start, reducer in ((jnp.inf, jax.lax.min), (-jnp.inf, jax.lax.max)):
    images = jax.lax.reduce_window(images, start, reducer, window, (1, 1, 1), "SAME")
  return images.ravel()
