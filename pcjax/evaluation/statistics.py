"""`Rate`: a proportion with its counts and interval, and its keys in a summary."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Shaped

from pcjax import metrics

Summary = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Rate:
  """The number of true outcomes among some trials.

  Attributes:
    count: The number of true outcomes. It may be fractional for a random model.
    total: The number of trials.
  """

  count: float
  total: int

  @classmethod
  def from_outcomes(cls, outcomes: Shaped[np.ndarray, " trials"]) -> Self:
    """Counts `outcomes`, each a boolean or a fraction from 0 to 1."""
    count = float(outcomes.sum(dtype=float))
    return cls(int(count) if count.is_integer() else round(count, 2), len(outcomes))

  @classmethod
  def from_summary(cls, summary: Mapping[str, Any], name: str) -> Self:
    """Reads the rate that `to_summary(name)` wrote."""
    return cls(*summary[f"{name}_counts"])

  @property
  def fraction(self) -> float | None:
    """`count / total`, or None without trials."""
    return self.count / self.total if self.total else None

  @property
  def interval(self) -> tuple[float, float] | None:
    """The 95% Wilson score interval, or None without trials."""
    return metrics.wilson_interval(self.count, self.total)

  def to_summary(self, name: str) -> Summary:
    """Returns the entries `NAME`, `NAME_counts` and `NAME_interval`."""
    return {
      name: self.fraction,
      f"{name}_counts": (self.count, self.total),
      f"{name}_interval": self.interval,
    }


def summarize_rate(name: str, outcomes: Shaped[np.ndarray, " trials"]) -> Summary:
  """Returns the summary entries of the rate of true `outcomes`."""
  return Rate.from_outcomes(outcomes).to_summary(name)
