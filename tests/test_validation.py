"""Validation of array arguments."""

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError, validation


def test_only_tracers_are_traced():
  values = (1.0, np.ones(2), jax.device_put(1.0), [[1], [1, 2]])
  assert not any(map(validation.is_traced, values))
  assert jax.eval_shape(lambda x: np.ones(1 + validation.is_traced(x)), 1.0).size == 2


@pytest.mark.parametrize(
  ("metadata", "message"),
  [
    ({"draws": 0}, "draws must be an integer from 1"),
    ({"draws": 1.5}, "draws must be an integer from 1"),
    ({"normalization": None}, "Unknown normalization 'None'"),
    ({"up_axis": "Z"}, "Unknown up axis 'Z'. Did you mean 'z'"),
    ({"num_points": 31}, "num_points must be from 32"),
  ],
)
def test_invalid_classifier_metadata_is_rejected(metadata, message):
  with pytest.raises(InputError, match=message):
    pcjax.as_classifier(lambda points: points[0], **metadata)
