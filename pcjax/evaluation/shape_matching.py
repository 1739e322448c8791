"""Finds the clean source of adversarial clouds by geometry, in any order of rows."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import spatial

from pcjax.types import HostCloud, HostClouds

_SAMPLE_SIZE = 128  # Points per cloud in a nearest-neighbor comparison.
_CANDIDATE_COUNT = 4
_CONTROL_COUNT = 4
_BIN_COUNT = 7  # Per axis. Odd, so that no bin edge lies on a plane of symmetry.
# In point spacings. An independent sample of the same surface is at 0.4 or more.
_MAX_COINCIDENT_DISTANCE = 0.2
_MAX_SURFACE_DISTANCE = 2.0
_MIN_DISTANCE_RATIO = 1.5  # By which another clean cloud must be closer.
_MAX_BUDGET = 0.2  # Per coordinate, in radii. Usual attacks stay within 0.18.
_MIN_SHUFFLED_FRACTION = 0.01
_MIN_SWAP_RATIO = 2.5  # By which a swap must change the product of four distances.


def standardize_cloud(cloud: HostCloud) -> HostCloud:
  """Returns `cloud` with mean 0 and root mean square radius 1."""
  centered = cloud - cloud.mean(0, dtype=np.float64)
  return centered / (np.sqrt(3 * np.mean(centered**2)) or 1.0)


def subsample_rows(cloud: HostCloud, max_count: int = _SAMPLE_SIZE) -> HostCloud:
  """Returns at most `max_count` evenly strided rows."""
  return cloud[:: -(-len(cloud) // max_count)]


class CloudComparator:
  """Nearest-neighbor comparisons of clouds, either as given or standardized.

  `index` refers to an adversarial cloud, and `clean_index` to a clean one. Distances
  are medians, which ignore added and moved points, in radii of the clean cloud.
  """

  def __init__(
    self,
    clean: HostClouds,
    clouds: dict[int, HostCloud],
    standardize: bool = False,
  ) -> None:
    def transform(cloud: HostCloud) -> HostCloud:
      return standardize_cloud(cloud) if standardize else cloud

    self._clean, self._clouds, self._transform = clean, clouds, transform
    cache = functools.lru_cache(256)
    self._get_clean_tree = cache(lambda i: _build_tree(transform(clean[i])))
    self._get_tree = cache(lambda i: _build_tree(transform(clouds[i])))

  def measure_distances(self, index: int, clean_index: int) -> Float[np.ndarray, " 2"]:
    """Returns the distances from the adversarial cloud to the clean one, and back."""
    if index not in self._clouds:
      return np.full(2, np.inf)
    tree, clean_tree = self._get_tree(index), self._get_clean_tree(clean_index)
    distances = _measure_distance(tree, clean_tree), _measure_distance(clean_tree, tree)
    return np.divide(distances, np.sqrt(clean_tree.data.var(0).sum()) or 1.0)

  def measure_in_spacings(self, index: int, clean_index: int) -> float:
    """Returns the distance to the clean cloud, divided by its point spacing."""
    clean_tree = self._get_clean_tree(clean_index)
    spacings = clean_tree.query(subsample_rows(clean_tree.data), [2, 4])[0]
    spacing = np.median(spacings[:, 0]) or np.median(spacings[:, 1]) or 1e-12
    return _measure_distance(self._get_tree(index), clean_tree) / spacing

  def has_same_points(self, index: int) -> bool:
    """Returns whether a pair's points coincide, possibly after a rotation."""
    if self.measure_in_spacings(index, index) < _MAX_COINCIDENT_DISTANCE:
      return True
    trees = self._get_tree(index), self._get_clean_tree(index)
    radii = [np.sort(np.linalg.norm(tree.data, axis=1)) for tree in trees]
    is_same_size = trees[0].n == trees[1].n
    return is_same_size and np.abs(radii[0] - radii[1]).max() <= 1e-3 * radii[1][-1]

  def is_within_budget(self, index: int) -> bool:
    """Returns whether a pair is as close as an L-infinity bounded attack leaves it.

    Such noise can make a shape resemble another one more than its own source.
    """
    trees = self._get_tree(index), self._get_clean_tree(index)
    radius = np.linalg.norm(trees[1].data - trees[1].data.mean(0), axis=1).max()
    distances = (a.query(b.data, p=np.inf)[0].max() for a, b in (trees, trees[::-1]))
    return all(distance <= _MAX_BUDGET * radius for distance in distances)

  def find_candidates(self, index: int) -> list[int]:
    """Returns a few clean clouds whose occupancy histograms fit better than its own."""
    histogram = self._compute_histogram(self._transform(self._clouds[index]))
    scores = self._histograms @ histogram
    better = np.flatnonzero(scores > scores[index])
    return better[np.argsort(-scores[better])[:_CANDIDATE_COUNT]].tolist()

  @functools.cached_property
  def _histograms(self) -> Float[np.ndarray, "b bins"]:
    return np.array([self._compute_histogram(self._transform(c)) for c in self._clean])

  @functools.cached_property
  def _bounds(self) -> Float[np.ndarray, "2 3"]:
    points = [self._transform(cloud) for cloud in subsample_rows(self._clean)]
    return np.quantile(np.concatenate(points), [0.005, 0.995], axis=0)

  def _compute_histogram(self, cloud: HostCloud) -> Float[np.ndarray, " bins"]:
    low, high = self._bounds
    scaled = _BIN_COUNT * (cloud - low) / np.maximum(high - low, 1e-12)
    bins = np.clip(scaled, 0, _BIN_COUNT - 1).astype(int) @ _BIN_COUNT ** np.arange(3)
    counts = np.bincount(bins, minlength=_BIN_COUNT**3)
    return np.sqrt(counts / len(cloud), dtype=np.float32)


def _build_tree(cloud: HostCloud) -> spatial.KDTree:
  return spatial.KDTree(cloud, balanced_tree=False, compact_nodes=False)


def _measure_distance(source: spatial.KDTree, target: spatial.KDTree) -> float:
  return float(np.median(target.query(subsample_rows(source.data))[0]))


def _measure_distances(
  comparators: Sequence[CloudComparator], index: int, clean_index: int
) -> Float[np.ndarray, " 2"]:
  return np.min([c.measure_distances(index, clean_index) for c in comparators], axis=0)


def has_same_points(comparators: Sequence[CloudComparator], index: int) -> bool:
  """Returns whether the points of a pair coincide under any of `comparators`."""
  return any(comparator.has_same_points(index) for comparator in comparators)


def find_geometric_matches(
  comparators: Sequence[CloudComparator], indices: list[int]
) -> dict[int, int]:
  """Returns the better clean index of some mispaired clouds among `indices`."""
  matches = {}
  for index in indices:
    candidate_lists = {c: c.find_candidates(index) for c in comparators}
    if not all(candidate_lists.values()) or has_same_points(comparators, index):
      continue
    own_distances = _measure_distances(comparators, index, index)
    for comparator, candidates in candidate_lists.items():
      distances = np.array([comparator.measure_distances(index, j) for j in candidates])
      position = distances.prod(1).argmin()
      best, threshold = candidates[position], _MIN_DISTANCE_RATIO * distances[position]
      if threshold[0] >= own_distances[0]:
        continue
      spacings = comparator.measure_in_spacings(index, best)
      if spacings < _MAX_COINCIDENT_DISTANCE:
        return {index: best}
      paired = own_distances.prod(), _measure_distances(comparators, best, best).prod()
      # The ratio test: a blurred cloud fits many shapes about equally well.
      products = distances.prod(1)
      is_distinctive = np.sum(products <= _MIN_DISTANCE_RATIO * products.min()) == 1
      is_close = spacings < _MAX_SURFACE_DISTANCE and threshold.prod() < min(paired)
      if is_close and is_distinctive and not comparators[0].is_within_budget(index):
        matches[index] = best
    if confirmed := _confirm_matches(matches, len(indices)):
      return confirmed
  return {}


def _confirm_matches(matches: dict[int, int], cloud_count: int) -> dict[int, int]:
  """Returns the `matches` that form a swap, a shift or a shuffle.

  A distorted cloud may resemble another shape by chance. A true mispairing also
  displaces the cloud that belongs at the matched index.
  """
  chained = {i: j for i, j in matches.items() if j in matches}
  if len(chained) >= 2 + _MIN_SHUFFLED_FRACTION * cloud_count:
    return chained
  return {i: j for i, j in chained.items() if matches[j] in (i, j + (j - i))}


def are_unrelated(comparators: Sequence[CloudComparator], indices: list[int]) -> bool:
  """Returns whether swaps of two adversarial clouds often reduce the distances.

  This detects adversarial clouds whose sources are not among the clean clouds.
  """
  if all(map(comparators[0].is_within_budget, indices)):
    return False
  own_products = {i: _measure_distances(comparators, i, i).prod() for i in indices}
  worse_count = better_count = 0
  for position, first in enumerate(indices):
    for second in indices[position + 1 :][:_CONTROL_COUNT]:
      paired = own_products[first] * own_products[second]
      swapped = (
        _measure_distances(comparators, first, second).prod()
        * _measure_distances(comparators, second, first).prod()
      )
      worse_count += _MIN_SWAP_RATIO * paired < swapped
      better_count += _MIN_SWAP_RATIO * swapped < paired
  # For unrelated clouds, about a quarter of the swaps fall on each side.
  min_better_count = _CONTROL_COUNT * max(2, len(indices) / 9)
  return bool(better_count >= min_better_count and 4 * better_count > worse_count)
