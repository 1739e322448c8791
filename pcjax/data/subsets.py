"""Selects the clouds that `limit` keeps, so that they represent the whole data set."""

import numpy as np
from jaxtyping import Int
from scipy import special

from pcjax.data.dataset import Dataset
from pcjax.types import HostLabels

_SIGNIFICANCE_LEVEL = 1e-6


def apply_limit(data: Dataset, limit: int | None) -> Dataset:
  """Returns at most `limit` clouds of `data`, selected by `select_indices`."""
  if limit is None or limit >= len(data):
    return data
  return data.take(select_indices(len(data), data.labels, limit))


def select_indices(
  cloud_count: int, labels: HostLabels | None, limit: int | None
) -> Int[np.ndarray, " selected"]:
  """Returns the first `limit` indices, or a stratified sample if ordered by class."""
  if limit is None or limit >= cloud_count:
    return np.arange(cloud_count)
  if labels is None or not is_ordered_by_class(labels):
    return np.arange(limit)
  _, first_indices, classes = np.unique(labels, return_index=True, return_inverse=True)
  # Evenly spaced indices of the stored order would alias with the shards' period.
  grouped_indices = np.argsort(first_indices[classes], kind="stable")
  return np.sort(grouped_indices[np.arange(limit) * cloud_count // limit])


def is_ordered_by_class(labels: HostLabels) -> bool:
  """Returns whether a cloud's index depends on its class, unlike in a shuffled set."""
  _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
  if not 1 < len(class_sizes) < len(labels):
    return False
  return _has_class_runs(classes, class_sizes) or _has_class_drift(classes, class_sizes)


def _has_class_runs(classes: HostLabels, class_sizes: Int[np.ndarray, " c"]) -> bool:
  """Tests whether adjacent clouds share a class more often than after a shuffle."""
  count = len(classes)
  observed = np.count_nonzero(np.diff(classes) == 0)
  expected = np.sum(class_sizes * (class_sizes - 1.0)) / count
  maximum = count - len(class_sizes)
  # No order of a few clouds is significant, so a large effect also counts.
  is_mostly_grouped = 2 * maximum >= count and 2 * observed >= expected + maximum
  p_value = special.bdtrc(observed - 1, count - 1, expected / (count - 1))
  return bool(is_mostly_grouped or p_value < _SIGNIFICANCE_LEVEL)


def _has_class_drift(classes: HostLabels, class_sizes: Int[np.ndarray, " c"]) -> bool:
  """Tests whether the classes differ in mean index (Kruskal-Wallis)."""
  count = len(classes)
  index_sums = np.bincount(classes, np.arange(count) - (count - 1) / 2)
  statistic = 12 * np.sum(index_sums**2 / class_sizes) / (count * (count + 1))
  return bool(special.chdtrc(len(class_sizes) - 1, statistic) < _SIGNIFICANCE_LEVEL)
