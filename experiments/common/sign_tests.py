"""Paired sign tests between table rows, from their stored per-cloud outcomes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pcjax.evaluation import significance


class Comparison(NamedTuple):
  """Two attacks, compared per cloud by the number of target models that each fools.

  Attributes:
    name: The label of the test.
    row_pairs: The row names of the first and the second attack. Counts are summed
      over the pairs.
    keys: The measurement keys of the target models that are counted.
  """

  name: str
  row_pairs: Sequence[tuple[str, str]]
  keys: Sequence[str]


def compare_rows(first: str, second: str, keys: Sequence[str]) -> Comparison:
  """Returns the comparison of two rows."""
  return Comparison(f"{first} vs. {second}", [(first, second)], keys)


def run_sign_tests(
  comparisons: Sequence[Comparison], records: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
  """Returns the test of each comparison whose outcomes are all in `records`."""
  tests = {}
  for name, row_pairs, keys in comparisons:
    outcomes = [
      records.get(row, {}).get("figures", {}).get(key, {}).get("outcomes", "")
      for pair in row_pairs
      for key in keys
      for row in pair
    ]
    # Each row is a prefix of the test split, so the shortest has the common clouds.
    if cloud_count := min(map(len, outcomes), default=0):
      is_fooled = np.array([list(text[:cloud_count]) for text in outcomes]) == "1"
      first, second = is_fooled.reshape(-1, 2, cloud_count).sum(0)
      tests[name] = significance.compute_sign_test(first, second)._asdict()
  return tests
