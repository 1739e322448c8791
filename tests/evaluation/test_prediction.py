"""Correctness of a prediction, by the attacks' criterion."""

import numpy as np
import pytest

from pcjax.evaluation.prediction import is_correct


@pytest.mark.parametrize(
  ("coordinate", "logits", "expected"),
  [
    (0, [1, 0], True),
    (0, [0, 1], False),
    (0, [np.nan, 0], False),
    (0, [1, np.nan], False),
    (np.nan, [0, 1], True),
    (np.inf, [np.nan, np.nan], True),
  ],
)
def test_nan_counts_against_its_source(coordinate, logits, expected):
  points = np.full((4, 3), coordinate, np.float32)
  assert is_correct(0, points, np.float32(logits)) == expected
