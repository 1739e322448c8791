"""Removes a sensor's artifacts from a raw scan, before they can set its frame."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy import spatial

from pcjax.data import ground_plane
from pcjax.data.coordinate_frame import AXIS_ORDER
from pcjax.data.formats.base import Vertices
from pcjax.validation import MIN_POINTS

Mask = Bool[np.ndarray, " v"]

_SAMPLE_SIZE = 4096  # Points; they determine the object's radius and the ground plane.
_STRAY_FRACTION = 0.05  # The largest share of the distinct points that may be strays.
_STRAY_RATIO = 1.5  # A stray's distance from the center, in radii of the object.
_NEIGHBOR_FRACTION = 0.002  # Of the points; a point with fewer neighbors is isolated.
_NEIGHBOR_RADIUS = 0.5  # In radii of the points that cannot be strays.
_PROBE_COUNT = 16  # Points whose repetitions show what is typical.
_POINTS_PER_BLOCK = 2**16
_MAX_WARNINGS = 5


@dataclasses.dataclass(frozen=True)
class Preparation:
  """What was found in a cloud's file, as numbers of points.

  Attributes:
    examined: All points, or the random subset that was read of a large LiDAR file.
    non_finite: Removed for a NaN or infinite coordinate, or as invalid by the file.
    at_origin: Removed as missing returns at (0, 0, 0).
    strays: Removed as far from the object.
    ground: On a ground plane.
    is_ground_removed: Whether those were removed too.
  """

  examined: int
  non_finite: int = 0
  at_origin: int = 0
  strays: int = 0
  ground: int = 0
  is_ground_removed: bool = False

  def describe(self) -> str:
    """Returns a sentence about the findings, which is empty if there are none."""
    counts = {
      "non-finite row{}": self.non_finite,
      "missing return{} at (0, 0, 0)": self.at_origin,
      "stray point{}": self.strays,
      "ground point{}": self.ground * self.is_ground_removed,
    }
    dropped = [f"{n:,} {text.format('s' * (n > 1))}" for text, n in counts.items() if n]
    clauses = [f"dropped {', '.join(dropped)} of {self.examined:,}"] if dropped else []
    if self.ground and not self.is_ground_removed:
      clauses.append(
        f"{self.ground / self.examined:.0%} of the points appear to be a ground plane, "
        "which --remove_ground removes"
      )
    return "; ".join(clauses)


def prepare_scan(
  points: Vertices, up: str, *, remove_ground: bool, is_mesh_sample: bool = False
) -> tuple[Mask, Preparation]:
  """Returns which of the finite `points` to keep. A mesh has only a ground plane."""
  kept, counts = np.ones(len(points), bool), dict[str, int]()

  def drop_points(name: str, is_artifact: Mask) -> None:
    """`is_artifact` has an entry for each point that has been kept so far."""
    nonlocal points
    if count := int(is_artifact.sum()):
      counts[name] = counts.get(name, 0) + count
      kept[kept], points = ~is_artifact, points[~is_artifact]

  # Coordinates near the largest float, which some sensors write, overflow to strays.
  with np.errstate(over="ignore", invalid="ignore"):
    if not is_mesh_sample:
      drop_points("at_origin", find_missing_returns(points))
      drop_points("strays", find_strays(points))
    is_ground = _find_ground(points, up)
    if is_ground_removed := remove_ground and bool(is_ground.any()):
      drop_points("ground", is_ground)
      drop_points("strays", find_strays(points))  # The ground may have reached them.
  counts["ground"] = int(is_ground.sum())
  return kept, Preparation(len(kept), **counts, is_ground_removed=is_ground_removed)


def find_missing_returns(points: Vertices) -> Mask:
  """Marks the rows at (0, 0, 0), if that point repeats more often than is typical."""
  is_origin = points[:, 0] == 0
  is_origin[is_origin] = ~points[is_origin].any(1)
  if 1 < (count := is_origin.sum()) < len(points):
    others = points[~is_origin]
    probes = np.unique(_sample_rows(others, _PROBE_COUNT), axis=0)
    repeats = [(others[others[:, 0] == p[0]] == p).all(1).sum() for p in probes]
    if count >= 2 * np.median(repeats):
      return is_origin
  return np.zeros(len(points), bool)


def find_strays(points: Vertices) -> Mask:
  """Marks the points outside the object's bounding sphere, if one is far outside.

  The object ends at the first large gap in the distances of its points from the center.
  Isolated points are left out of those, since many strays would fill any gap.
  """
  sample = _sample_rows(points)
  # A sensor's placeholder for a missing return then counts as one point.
  sample = sample[np.unique(sample @ np.sqrt([2, 3, 5]), return_index=True)[1]]
  if len(sample) < MIN_POINTS:
    return np.zeros(len(points), bool)
  center = np.quantile(sample, [_STRAY_FRACTION, 1 - _STRAY_FRACTION], axis=0).mean(0)
  distances, sample_distances = (
    _measure_distances(p, center) for p in (points, sample)
  )
  inner_radius = np.quantile(sample_distances, 1 - _STRAY_FRACTION, method="lower")
  if not 0 < _STRAY_RATIO * inner_radius < distances.max():
    return np.zeros(len(points), bool)
  is_outer = (sample_distances > inner_radius) & np.isfinite(sample_distances)
  neighbor_counts = spatial.KDTree(
    sample[np.isfinite(sample_distances)]
  ).query_ball_point(
    sample[is_outer], _NEIGHBOR_RADIUS * inner_radius, return_length=True
  )
  is_isolated = neighbor_counts < _NEIGHBOR_FRACTION * len(sample)
  radii = np.sort([inner_radius, *sample_distances[is_outer][~is_isolated], np.inf])
  radius = radii[np.argmax(radii[1:] > _STRAY_RATIO * radii[:-1])]
  is_far = distances > _STRAY_RATIO * radius
  # The sample may lack the object's outermost points.
  return distances > 1.05 * radius if is_far.any() else is_far


def warn_of_findings(
  names: Sequence[str], preparations: Sequence[Preparation | None], remove_ground: bool
) -> None:
  """Warns of what was found in each cloud, or of many clouds in the first few."""
  lines = [
    f"{name}: {preparation.describe()}."
    for name, preparation in zip(names, preparations, strict=True)
    if preparation
  ]
  if (remaining_count := len(lines) - _MAX_WARNINGS) > 1:
    lines[_MAX_WARNINGS:] = [f"{remaining_count:,} more clouds have such points."]
  if remove_ground and not any(each and each.ground for each in preparations):
    lines.append("--remove_ground found no ground plane in a raw scan. Check --up.")
  for line in lines:
    warnings.warn(line, stacklevel=1)


def _find_ground(points: Vertices, up: str) -> Mask:
  order = AXIS_ORDER[up]
  if plane := ground_plane.find_plane(_sample_rows(points)[:, order]):
    return points @ plane.normal[order] <= plane.top
  return np.zeros(len(points), bool)


def _sample_rows(points: Vertices, count: int = _SAMPLE_SIZE) -> Vertices:
  """Returns a fixed random subset, since a stride could alias with the scan lines."""
  if len(points) > count:
    rng = np.random.default_rng(0)
    points = points[rng.choice(len(points), count, replace=False)]
  return points.astype(float)


def _measure_distances(
  points: Vertices, center: Float[np.ndarray, " 3"]
) -> Float[np.ndarray, " v"]:
  """Works in blocks, since `cdist` converts its input to float64."""
  blocks = np.split(points, range(_POINTS_PER_BLOCK, len(points), _POINTS_PER_BLOCK))
  return np.concatenate([spatial.distance.cdist([center], b)[0] for b in blocks])
