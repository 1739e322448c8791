"""The attack `geoa3`, against independent references."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import pcjax
from pcjax import attacks
from pcjax.attacks.methods import geoa3
from tests.support import toys
from tests.support.attack_references import (
  CLOUD,
  LOW_MARGIN_MODEL,
  compute_perturbation,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_regularizer_equals_the_sum_of_its_terms():
  distance = geoa3.build_regularizer(CLOUD, None, 0.1, 1.0)
  value, gradient = jax.value_and_grad(distance)(CLOUD)
  assert value == 0
  assert np.isfinite(gradient).all()
  perturbed = CLOUD + 0.05 * toys.make_clouds(1, seed=1)[0]
  squared_distances = cdist(perturbed, CLOUD, "sqeuclidean")
  expected = (
    squared_distances.min(0).mean()
    + squared_distances.min(1).mean()
    + 0.1 * squared_distances.min(1).max()
  )
  expected += pcjax.metrics.curvature(CLOUD, perturbed)
  assert distance(perturbed) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("attack", [attacks.adv3d, attacks.geoa3])
def test_more_rounds_do_not_increase_distortion(attack):
  distance = {
    attacks.adv3d: lambda actual: np.linalg.norm(actual),
    attacks.geoa3: lambda actual: geoa3.build_regularizer(CLOUD, None, 0.1, 1.0)(
      CLOUD + actual
    ),
  }[attack]
  one_round, ten_rounds = (
    distance(compute_perturbation(attack, LOW_MARGIN_MODEL, rounds=n, steps=40))
    for n in (1, 10)
  )
  assert 0 < ten_rounds <= one_round
