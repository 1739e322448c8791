"""The attack `ifgm`, against independent references."""

import jax
import numpy as np
import pytest

from pcjax import attacks
from tests.support.attack_references import (
  CLOUD,
  LOW_MARGIN_MODEL,
  compute_margin,
  compute_perturbation,
)

pytestmark = pytest.mark.usefixtures("quick_compile")

RADIUS = 0.08 * CLOUD.size**0.5


def test_step_is_one_fiftieth_of_the_radius():
  gradient = jax.grad(compute_margin)(CLOUD)
  expected = -RADIUS / 50 * gradient / np.linalg.norm(gradient)
  np.testing.assert_allclose(
    compute_perturbation(attacks.ifgm, steps=1), expected, atol=1e-6
  )


def test_stops_at_first_success_only_with_margin_loss():
  first = compute_perturbation(attacks.ifgm, LOW_MARGIN_MODEL, step_size=1e-3)
  assert (
    compute_margin(CLOUD + first, LOW_MARGIN_MODEL)
    < 0
    < compute_margin(CLOUD + 0.8 * first, LOW_MARGIN_MODEL)
  )
  full_run = compute_perturbation(
    attacks.ifgm, LOW_MARGIN_MODEL, step_size=1e-3, loss="cross_entropy"
  )
  assert np.linalg.norm(full_run) == pytest.approx(0.05, rel=0.02)
