"""Detects the plane that a scanned object stands on."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import spatial, stats

from pcjax.data.formats.base import Vertices
from pcjax.validation import MIN_POINTS

_CANDIDATE_COUNT = 128
_MAX_TILT = np.radians(20)
# Of a plane's points, in radii of the scan: for a noisy sensor, and for a flat object.
_TOLERANCES = (0.02, 0.01)
_MAX_FRACTION_BELOW = 0.02
_MIN_FRACTION = 0.05  # Of all points, on the plane and outside the object's footprint.
_MIN_OUTER_FRACTION = 0.3  # Of the plane's points.
_SECTOR_COUNT, _MIN_SECTOR_COUNT = 8, 6  # Around the footprint; a laptop's base has 4.
_THICKNESS = 4.5  # In standard deviations of the sensor's noise.


class Plane(NamedTuple):
  """The ground: all points `p` with `p @ normal <= top`."""

  normal: Float[np.ndarray, " 3"]
  top: float


def find_plane(points: Vertices) -> Plane | None:
  """Returns a level plane below the other y-up `points` that surrounds them, if any."""
  if len(points) < 2 * MIN_POINTS:
    return None
  center = points.mean(0)
  scale = np.linalg.norm(points - center, axis=1).max()
  if not 0 < scale < np.inf:
    return None
  points = (points - center) / scale
  for tolerance in _TOLERANCES:
    if (heights := _find_lowest_plane(points, tolerance)) is None:
      return None
    if (is_outer := _find_surrounding_points(points[:, ::2], heights, tolerance)).any():
      break
  else:
    return None
  # The object's underside would bias the fit, so it uses the surrounding points alone.
  for _ in range(2):
    origin = points[is_outer].mean(0)
    normal = np.linalg.eigh(np.cov(points[is_outer].T))[1][:, 0]
    heights = (points - origin) @ (normal := normal * np.sign(normal[1]))
    noise = stats.median_abs_deviation(heights[is_outer], scale="normal")
    offset, thickness = np.median(heights[is_outer]), _THICKNESS * noise + 1e-4
    is_outer &= np.abs(heights - offset) <= thickness
  return Plane(normal, center @ normal + scale * (origin @ normal + offset + thickness))


def _find_lowest_plane(
  points: Vertices, tolerance: float
) -> Float[np.ndarray, " v"] | None:
  """Returns the heights above the best level plane with little below it (RANSAC)."""
  lower = points[points[:, 1] <= np.median(points[:, 1])]
  rng = np.random.default_rng(0)
  a, b, c = lower[rng.integers(len(lower), size=(3, _CANDIDATE_COUNT))]
  normals = np.cross(b - a, c - a)
  lengths = np.linalg.norm(normals, axis=1)
  is_level = np.abs(normals[:, 1]) > np.cos(_MAX_TILT) * lengths
  normals = normals[is_level] / np.copysign(lengths, normals[:, 1])[is_level, None]
  heights = normals @ points.T - np.vecdot(normals, a[is_level])[:, None]
  heights = heights[(heights < -2 * tolerance).mean(1) < _MAX_FRACTION_BELOW]
  scores = np.maximum(tolerance - np.abs(heights), 0).sum(1)
  return heights[scores.argmax()] if len(scores) else None


def _find_surrounding_points(
  positions: Float[np.ndarray, "v 2"],
  heights: Float[np.ndarray, " v"],
  tolerance: float,
) -> Bool[np.ndarray, " v"]:
  """Marks the inliers outside the object's footprint, if they are on most sides."""
  is_inlier, is_object = heights < tolerance, heights > 2 * tolerance
  is_outer = np.zeros(len(positions), bool)
  if is_object.sum() < 3 or is_inlier.mean() < _MIN_FRACTION:
    return is_outer
  hull = spatial.ConvexHull(positions[is_object], qhull_options="QJ")
  margins = positions @ hull.equations[:, :2].T + hull.equations[:, 2]
  is_outer = is_inlier & (margins.max(1) > tolerance)
  angles = np.arctan2(*(positions[is_outer] - positions[is_object].mean(0)).T)
  sector_counts, _ = np.histogram(angles, _SECTOR_COUNT, (-np.pi, np.pi))
  count = is_outer.sum()
  is_ground = (
    count >= max(_MIN_FRACTION * len(positions), _MIN_OUTER_FRACTION * is_inlier.sum())
    and np.sum(sector_counts > 0.02 * count) >= _MIN_SECTOR_COUNT
  )
  return is_outer & is_ground
