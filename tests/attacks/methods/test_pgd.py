"""The attack `pgd`, against independent references."""

import jax.numpy as jnp
import numpy as np
import pytest

from pcjax import InputError, attacks
from tests.support import toys
from tests.support.attack_references import CLOUD, compute_perturbation

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_starts_from_uniform_noise():
  cloud = toys.make_clouds(1, points=1024)[0]
  noise = compute_perturbation(
    attacks.pgd, toys.make_low_margin_model(cloud), cloud, steps=0
  )
  assert np.linalg.norm(noise) == pytest.approx(2.56, rel=0.03)
  assert 0.079 < np.abs(noise).max() <= 0.08 + 1e-6


@pytest.mark.parametrize(("epsilon", "l2_radius"), [(0.05, 9.0), (9.0, 0.05)])
def test_stays_within_both_budgets(epsilon, l2_radius):
  options = {"epsilon": epsilon, "l2_radius": l2_radius, "step_size": 0.04, "steps": 20}
  actual = compute_perturbation(attacks.pgd, **options)
  budget_fractions = (
    np.linalg.norm(actual, axis=-1).max() / epsilon,
    np.linalg.norm(actual) / l2_radius,
  )
  assert max(budget_fractions) == pytest.approx(1, abs=2e-5)


def test_custom_loss_takes_sign_steps_to_the_corners_of_the_box():
  def compute_logits(points):
    return jnp.stack([100.0, 0.0, (points * CLOUD).sum()])

  options = {"epsilon": 0.05, "norm": "linf", "steps": 20}
  actual = compute_perturbation(
    attacks.pgd, compute_logits, loss=lambda logits, goal: logits[2], **options
  )
  np.testing.assert_allclose(actual, -0.05 * np.sign(CLOUD), atol=1e-6)


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"norm": "linf"}, "needs a finite epsilon"),
    ({"loss": "dlr"}, "Unknown loss"),
    ({"loss": lambda logits, goal: logits}, r"scalar, not shape \[4\]"),
  ],
)
def test_invalid_budget_or_loss_is_rejected(options, message):
  with pytest.raises(InputError, match=message):
    compute_perturbation(attacks.pgd, **options)
