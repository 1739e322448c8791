"""Measurements, and sign tests between stored rows."""

import numpy as np
import pytest
from scipy import stats

from experiments.common import measures, sign_tests


@pytest.mark.parametrize("values", [[1, np.nan], []])
def test_mean_of_undefined_values_is_none(values):
  assert measures.measure_mean(np.array(values)) == {"value": None}


def test_mean_rate_has_the_wilson_interval_of_one_model():
  rate = measures.measure_rate(np.arange(40) < 10)
  expected = stats.binomtest(10, 40).proportion_ci(method="wilson")
  assert rate["interval"] == pytest.approx(expected)
  assert measures.average_rates([rate] * 3) == rate | {"counts": (30, 120)}


def test_sign_tests_count_fooled_models_on_the_common_clouds():
  outcomes = {"a": ("11-0111", "1100111"), "b": ("10-1", "0101")}
  records = {
    row: {"figures": {"x": {"outcomes": x}, "y": {"outcomes": y}}}
    for row, (x, y) in outcomes.items()
  }
  comparisons = [
    sign_tests.compare_rows("a", "b", ["x", "y"]),
    sign_tests.Comparison("pooled", [("a", "b"), ("b", "a")], ["x"]),
    sign_tests.compare_rows("a", "missing row", ["x"]),
    sign_tests.compare_rows("b", "a", ["x", "missing model"]),
  ]
  assert sign_tests.run_sign_tests(comparisons, records) == {
    "a vs. b": {"wins": 2, "losses": 1, "ties": 1, "p_value": 1},
    "pooled": {"wins": 0, "losses": 0, "ties": 4, "p_value": 1},
  }
