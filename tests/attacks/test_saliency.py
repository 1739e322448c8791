"""HighSal and LowSal, against independent references."""

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError, attacks
from pcjax.geometry import refill
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]
MODEL = toys.make_low_margin_model(CLOUD, (12.0, 0.5, 0, -9))


@pytest.mark.parametrize(
  ("attack", "sign"), [(attacks.high_sal, 1), (attacks.low_sal, -1)]
)
def test_matches_a_reference_implementation(attack, sign):
  def compute_loss(points, kept):
    logits = MODEL(refill(points, kept))
    return jax.nn.logsumexp(logits[1:]) - logits[0]

  kept = np.ones(len(CLOUD), bool)
  for count in (5, 5, 2):
    offsets = CLOUD - np.median(CLOUD[kept], 0)
    derivatives = (offsets * jax.grad(compute_loss)(CLOUD, kept)).sum(-1)
    scores = np.where(
      kept, -sign * np.linalg.norm(offsets, axis=-1) * derivatives, -np.inf
    )
    kept[np.argsort(-scores)[:count]] = False
  result = attack(MODEL, CLOUD, 0, KEY, max_points=12)
  np.testing.assert_array_equal(result.mask, kept)
  assert sign * (compute_loss(CLOUD, kept) - compute_loss(CLOUD, kept | True)) > 0


def test_breaks_ties_by_lowest_index_and_rejects_removing_all_points():
  result = attacks.high_sal(lambda x: 0 * x[0], CLOUD, 0, KEY, max_points=7)
  assert np.flatnonzero(~result.mask).tolist() == list(range(7))
  with pytest.raises(InputError, match="max_points=200 of 64 points"):
    attacks.high_sal(MODEL, CLOUD, 0, KEY)


@pytest.mark.slow
def test_removes_200_points_on_pointnet(pointnet, shapes):
  losses = []
  for attack in (attacks.high_sal, attacks.low_sal):
    result = pcjax.run(attack, pointnet, shapes.clouds[:2], shapes.labels[:2], KEY)
    assert (~result.mask).sum(1).tolist() == [200, 200]
    losses.append(
      -jax.nn.log_softmax(pointnet(result.points))[(0, 1), shapes.labels[:2]]
    )
  assert (losses[0] > losses[1]).all()
