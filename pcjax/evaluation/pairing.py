"""Checks that each adversarial cloud derives from the clean cloud of the same index.

A mispaired cloud is usually of another class, and would count as a success. Distance
from the clean cloud proves nothing, since an attack may be strong. The evidence is that
a different clean cloud fits much better.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pcjax.evaluation import row_matching, shape_matching
from pcjax.evaluation.shape_matching import CloudComparator, has_same_points
from pcjax.types import HostCloud, HostClouds

_MIN_POINT_COUNT = 8
_MAX_SAMPLED_PAIRS = 128


class PairingReport(NamedTuple):
  """The result of `check_pairs`.

  Attributes:
    error: A message if clouds are mispaired, or else None.
    is_conclusive: Whether all sampled pairs correspond point by point.
  """

  error: str | None
  is_conclusive: bool = False


def check_pairs(clean: HostClouds, adversarial: Sequence[HostCloud]) -> PairingReport:
  """Compares each adversarial cloud with its own clean cloud and with the others.

  Rows may be permuted, added or removed, and clouds translated and scaled. Clouds that
  are non-finite or nearly empty are ignored.
  """
  clouds = {
    index: cloud
    for index, cloud in enumerate(adversarial)
    if len(cloud) >= _MIN_POINT_COUNT and np.isfinite(cloud).all()
  }
  matches, verified = row_matching.compare_rows(clean, clouds)
  comparators = [CloudComparator(clean, clouds, flag) for flag in (False, True)]
  unverified = sorted(clouds.keys() - verified)
  matches = matches or shape_matching.find_geometric_matches(comparators, unverified)
  if matches:
    index = min(matches)
    return PairingReport(
      f"The clouds are mispaired: adversarial cloud {index} matches clean cloud "
      f"{matches[index]} much better than clean cloud {index}."
    )
  shuffled = np.random.default_rng(0).permutation(unverified)[:_MAX_SAMPLED_PAIRS]
  sampled = [i for i in shuffled.tolist() if not has_same_points(comparators, i)]
  if shape_matching.are_unrelated(comparators, sampled):
    return PairingReport(
      f"Many adversarial clouds, such as cloud {min(sampled)}, are no closer to their "
      "own clean clouds than to the other clean clouds."
    )
  return PairingReport(None, is_conclusive=not sampled)
