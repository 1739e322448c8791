"""The attack `cfg`, against independent references."""

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError, attacks
from pcjax.attacks.methods import cfg
from pcjax.geometry import local_surface
from pcjax.models import registry
from tests.support import toys
from tests.support.attack_references import (
  CLOUD,
  HIGH_MARGIN_MODEL,
  LOW_MARGIN_MODEL,
  compute_margin,
  compute_perturbation,
)
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture(scope="module")
def untrained_pointnet():
  return pcjax.as_classifier(
    registry.build_network("pointnet", {"num_classes": 4, "transforms": 0})
  )


def test_importance_is_equivariant_and_zero_for_noncritical_points(untrained_pointnet):
  cloud, order = (
    toys.make_clouds(1, points=512)[0],
    np.random.default_rng(0).permutation(512),
  )
  importance = jax.jit(cfg.compute_feature_importance)
  actual, features = (
    importance(untrained_pointnet, cloud, KEY),
    untrained_pointnet.inner(cloud, KEY),
  )
  assert actual.shape == features["early"].shape == (512, 64)
  channels = np.asarray(features["pointwise"])
  is_critical = (channels >= channels.max(0) - 2e-4 * np.abs(channels.max(0))).any(1)
  assert actual.any()
  assert not is_critical.all()
  assert not actual[~is_critical].any()
  permuted = importance(untrained_pointnet, cloud[order], KEY)
  assert np.linalg.norm(permuted - actual[order]) < 0.2 * np.linalg.norm(actual)


def test_suppresses_the_important_features():
  weights = cfg.compute_feature_importance(HIGH_MARGIN_MODEL, CLOUD, KEY)
  np.testing.assert_allclose(
    weights,
    4 * jax.nn.softmax(4 * HIGH_MARGIN_MODEL.inner(CLOUD, KEY)["early"], 0),
    atol=1e-5,
  )

  def measure_activation(**options):
    actual = compute_perturbation(attacks.cfg, steps=30, projection="none", **options)
    return np.abs(weights * HIGH_MARGIN_MODEL.inner(CLOUD + actual, KEY)["early"]).sum()

  assert measure_activation(feature_weight=0.008) < 0.97 * measure_activation(
    feature_weight=0.0
  )


def test_dropout_term_reduces_the_margin():
  options = {"steps": 30, "feature_weight": 0.0, "dropout_weight": 1.0}
  assert (
    compute_margin(CLOUD + compute_perturbation(attacks.cfg, **options))
    < compute_margin(CLOUD) - 10
  )


def test_rejects_a_model_without_features():
  with pytest.raises(InputError, match=r"needs the inner feature 'early'.*features="):
    attacks.cfg(toys.make_smooth_model(), CLOUD, 0, KEY)
  for features, message in (
    (lambda p, _: p, "dict"),
    (lambda p, _: {"erly": p}, "early"),
  ):
    with pytest.raises(InputError, match=message):
      attacks.cfg(
        pcjax.as_classifier(LOW_MARGIN_MODEL, features=features), CLOUD, 0, KEY
      )


def test_estimates_normals_by_default():
  actual = compute_perturbation(attacks.cfg, steps=1)
  assert (
    np.abs(np.cross(actual, local_surface.normals(CLOUD))).max()
    < 1e-6
    < np.abs(actual).max()
  )
