"""`Rate` and its entries in a summary."""

import json

import numpy as np
from hypothesis import given, strategies
from scipy import stats

from pcjax.evaluation.statistics import Rate


@given(total=strategies.integers(1, 5000), fraction=strategies.floats(0, 1))
def test_interval_equals_scipys_wilson_interval(total, fraction):
  count = round(fraction * total)
  expected = stats.binomtest(count, total).proportion_ci(method="wilson")
  np.testing.assert_allclose(Rate(count, total).interval, expected, atol=1e-12)


@given(strategies.lists(strategies.sampled_from([0, 0.25, 1])))
def test_rate_round_trips_through_json(outcomes):
  rate = Rate.from_outcomes(np.array(outcomes))
  summary = json.loads(json.dumps(rate.to_summary("x")))
  assert summary.keys() == {"x", "x_counts", "x_interval"}
  assert summary["x_counts"] == [sum(outcomes), len(outcomes)]
  assert summary["x"] == (np.mean(outcomes) if outcomes else None)
  assert Rate.from_summary(summary, "x") == rate
