"""Adversarial training as a defense."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import pcjax
from pcjax import attacks
from pcjax.models import registry
from pcjax.training.objectives import AdversarialClassification, Classification
from tests.support import toys
from tests.support.toys import KEY

CLOUDS = toys.make_clouds(3)


@pytest.fixture(scope="module")
def network():
  return registry.build_network(
    "pointnet", {"num_classes": 4, "transforms": 0, "dropout": 0.0}
  )


def test_training_attack_holds_its_budget_and_keeps_batch_statistics(network):
  network, labels = nnx.clone(network), jnp.arange(3)
  before = jax.tree.map(jnp.copy, nnx.state(network, nnx.BatchStat))
  attacked = nnx.jit(AdversarialClassification().attack_clouds)(
    network, CLOUDS, labels, KEY
  )
  chex.assert_trees_all_equal(nnx.state(network, nnx.BatchStat), before)
  assert np.linalg.norm(attacked - CLOUDS, axis=-1).max() == pytest.approx(
    0.05, abs=1e-6
  )
  losses = [
    optax.softmax_cross_entropy_with_integer_labels(
      pcjax.as_classifier(network)(x), labels
    )
    for x in (CLOUDS, attacked)
  ]
  assert (losses[1] > losses[0]).all()


def test_zero_budget_equals_standard_training(network):
  losses = [
    nnx.jit(objective.compute_loss, static_argnums=4)(
      nnx.clone(network), CLOUDS, jnp.arange(3), KEY, 1
    )
    for objective in (Classification(), AdversarialClassification(epsilon=0.0))
  ]
  assert losses[0] == pytest.approx(float(losses[1]), rel=1e-4)


@pytest.mark.slow
def test_pointnet_at_is_more_robust_than_pointnet(shared):
  data = pcjax.load_dataset(shared / "data/modelnet40", limit=48)
  options = {"epsilon": 0.02, "loss": "cross_entropy", "steps": 20}
  robust = {}
  for name in ("pointnet", "pointnet_at"):
    model = pcjax.load_model(name)
    result = pcjax.run(attacks.ifgm, model, data.clouds, data.labels, KEY, **options)
    robust[name] = 1 - result.success.mean()
  assert robust["pointnet_at"] > robust["pointnet"] + 0.2
