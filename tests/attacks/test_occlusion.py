"""RandOcc and CritOcc, against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import pcjax
from pcjax import attacks
from pcjax.attacks.methods import crit_occ
from pcjax.models import registry
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]
MODEL = toys.make_low_margin_model(CLOUD, (12.0, 0.5, 0, -9))


def refill_cloud(cloud, kept):
  filled = cloud.copy()
  filled[~kept] = np.resize(cloud[kept], (np.sum(~kept), 3))
  return filled


def compute_count_logits(points):
  """Class 0 while at min_odds 38 points are distinct."""
  distinct = (1 / (points[:, None] == points).all(-1).sum(1)).sum()
  return jnp.stack([distinct, 37.5])


def test_rand_occ_stops_at_the_first_successful_multiple_of_five():
  results = [
    attacks.rand_occ(compute_count_logits, CLOUD, 0, jax.random.key(n)) for n in (0, 1)
  ]
  assert [(bool(r.success), int(sum(~r.mask))) for r in results] == [(True, 30)] * 2
  assert (results[0].mask != results[1].mask).any()
  capped = attacks.rand_occ(compute_count_logits, CLOUD, 0, KEY, max_points=25)
  assert not capped.success
  assert sum(~capped.mask) == 25
  assert (capped.mask >= results[0].mask).all()  # So the last five were needed.


def test_rand_occ_can_move_points_to_the_origin():
  result = attacks.rand_occ(compute_count_logits, CLOUD, 0, KEY, to_origin=True)
  assert result.mask.all()
  assert sum(~result.points.any(-1)) == 30


def test_noncritical_points_do_not_affect_the_logits():
  network = registry.build_network("pointnet", {"num_classes": 4, "transforms": 0})
  model, cloud = pcjax.as_classifier(network), toys.make_clouds(1, points=512)[0]
  full_mask, goal = jnp.ones(512, bool), attacks.Goal(0)
  critical = np.asarray(
    jax.jit(crit_occ.find_critical_points)(model, goal, cloud, full_mask, KEY)
  )
  assert critical.sum() < 400
  kept, lost = (
    model(refill_cloud(cloud, mask)) - model(cloud) for mask in (critical, ~critical)
  )
  assert np.abs(kept).max() < 0.01 * np.abs(lost).max()


def test_crit_occ_matches_a_reference_implementation():
  def compute_odds(kept):
    logits = MODEL(refill_cloud(CLOUD, kept))
    return logits[0] - jax.nn.logsumexp(logits[1:]), logits.argmax() != 0

  spacings = np.sort(cdist(CLOUD, CLOUD))[:, 1]
  channels = np.asarray(MODEL.inner(CLOUD, KEY)["pointwise"])
  kept, order = np.ones(len(CLOUD), bool), []
  min_odds, is_adversarial = compute_odds(kept)
  while not is_adversarial:
    critical = np.unique(np.where(kept[:, None], channels, -np.inf).argmax(0))
    for index in critical[np.argsort(-spacings[critical], kind="stable")]:
      kept[index] = False
      trial_odds, is_adversarial = compute_odds(kept)
      kept[index] = trial_odds > min_odds and not is_adversarial
      min_odds, order = (
        min(min_odds, trial_odds),
        order + [index] * int(not kept[index]),
      )
      if is_adversarial:
        break
  unrestored = attacks.crit_occ(MODEL, CLOUD, 0, KEY, restore=False)
  np.testing.assert_array_equal(unrestored.mask, kept)
  for index in order[:-1]:
    kept[index] = True
    kept[index] = compute_odds(kept)[1]
  result = attacks.crit_occ(MODEL, CLOUD, 0, KEY)
  np.testing.assert_array_equal(result.mask, kept)
  assert result.success
  assert 1 < sum(~kept) <= len(order)


def test_crit_occ_terminates_without_progress_and_warns_without_features():
  def compute_inverse_count_logits(points):
    return jnp.stack([100 - compute_count_logits(points)[0], 0.0])

  with pytest.warns(UserWarning, match="no inner features"):
    result = attacks.crit_occ(compute_inverse_count_logits, CLOUD, 0, KEY)
  assert not result.success
  assert result.mask.all()
