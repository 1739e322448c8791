"""The attack `si_adv`, against independent references."""

import numpy as np
import pytest

from pcjax import attacks
from tests.support.attack_references import (
  CLOUD,
  NORMALS,
  compute_perturbation,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_step_is_tangent_for_normals_of_either_sign():
  step = compute_perturbation(attacks.si_adv, steps=1, normals=NORMALS)
  assert np.linalg.norm(step) == pytest.approx(0.007 * CLOUD.size**0.5, rel=1e-4)
  np.testing.assert_allclose((step * NORMALS).sum(-1), 0, atol=1e-6)
  flipped = NORMALS * np.float32([[1], [-1]] * 32)
  np.testing.assert_array_equal(
    step, compute_perturbation(attacks.si_adv, steps=1, normals=flipped)
  )
  flat = compute_perturbation(attacks.si_adv, cloud=CLOUD * np.float32([1, 1, 0]))
  assert np.abs(flat[:, 2]).max() < 1e-6 < 0.05 < np.abs(flat).max()
