"""`TransferMatrix`, against NumPy and `pcjax.score`."""

import jax
import numpy as np
import pytest

import pcjax
from pcjax.evaluation.transfer_matrix import TransferMatrix

# Each model returns the axis with the largest maximum, or with the largest mean.
MODELS = {"max": lambda points: points.max(0), "mean": lambda points: points.mean(0)}


@pytest.fixture(scope="module")
def inputs():
  rng = np.random.default_rng(0)
  clean = rng.uniform(-0.5, 0.5, (24, 32, 3)).astype(np.float32)
  adversarial = clean + rng.normal(0, 0.04, (24, 1, 3)).astype(np.float32)
  return clean, adversarial, clean.max(1).argmax(-1)


def test_outcomes_equal_numpy_predictions(inputs):
  clean, adversarial, labels = inputs
  matrix = TransferMatrix(clean, labels, jax.random.key(0))
  # The second row reuses the names for other models, which a cache must not confuse.
  for models in (MODELS, {"max": MODELS["mean"], "mean": MODELS["max"]}):
    for name, outcomes in matrix.compute_row(models, adversarial).items():
      before, after = (
        np.array([models[name](c).argmax() for c in x]) for x in (clean, adversarial)
      )
      np.testing.assert_array_equal(outcomes.correct, before == labels)
      np.testing.assert_array_equal(outcomes.success, after != labels)
      assert 0 < outcomes.success.sum() < len(labels)


def test_masked_points_are_not_classified(inputs):
  clean, _, labels = inputs
  mask = np.broadcast_to(np.arange(32) < 8, (24, 32))
  row = TransferMatrix(clean, labels, jax.random.key(0)).compute_row(
    MODELS, clean, mask
  )
  np.testing.assert_array_equal(
    row["max"].success, clean[:, :8].max(1).argmax(-1) != labels
  )


def test_summaries_equal_those_of_score(inputs):
  clean, adversarial, labels = inputs
  summaries = TransferMatrix(clean, labels, jax.random.key(0)).summarize_row(
    MODELS, adversarial
  )
  for name, model in MODELS.items():
    assert summaries[name] == pcjax.score(model, clean, adversarial, labels)
