"""The attack `pf_attack`, against independent references."""

import numpy as np
import pytest

from pcjax import attacks
from pcjax.attacks.methods import pf_attack
from tests.support import toys
from tests.support.attack_references import CLOUD, NORMALS, compute_perturbation
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_halves_sum_to_the_perturbation():
  perturbed = CLOUD + 0.05 * toys.make_clouds(1, seed=1)[0]
  first, second = (
    half - CLOUD for half in pf_attack.split_perturbation(CLOUD, perturbed, KEY)
  )
  np.testing.assert_array_equal(first + second, perturbed - CLOUD)
  assert 0.4 < np.mean(first == 0) < 0.6
  assert ((first == 0).any(1) & (first != 0).any(1)).any()  # By coordinate, not point.


@pytest.mark.parametrize("attack", [attacks.pf_attack, attacks.cfg])
def test_projection_selects_the_normals(attack):
  def measure_tangential_part(projection):
    actual = compute_perturbation(
      attack, steps=1, normals=2 * NORMALS, projection=projection
    )
    assert np.abs(actual).max() > 5e-3
    return np.abs(np.cross(actual, NORMALS)).max()

  assert (
    measure_tangential_part("own") < 1e-6 < 1e-3 < measure_tangential_part("reference")
  )
