"""The attack `shape_adv`, against independent references."""

import jax.numpy as jnp
import numpy as np
import pytest

import pcjax
from pcjax import attacks
from pcjax.models import numerics, registry
from pcjax.models.network import freeze_for_inference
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


def test_starts_from_the_reconstruction_for_any_point_order():
  network = registry.build_network("latent_3d", {"num_points": toys.POINTS})
  options = {"autoencoder": network, "epsilon": None, "rounds": 1, "steps": 0}
  order = np.random.default_rng(0).permutation(toys.POINTS)
  actual, permuted = (
    attacks.shape_adv(HIGH_MARGIN_MODEL, cloud, 0, KEY, **options).points
    for cloud in (CLOUD, CLOUD[order])
  )
  decoded = freeze_for_inference(network, numerics.Numerics())(CLOUD)
  assert pcjax.metrics.hausdorff(actual, decoded) < 1e-12
  np.testing.assert_allclose(permuted, actual[order], atol=1e-6)


def test_uses_the_five_nearest_guides():
  shifts = np.float32([-9, 0.05, 0.05, 0.05, -9, 0.05, 0.05])[:, None, None] * [0, 1, 0]
  options = {"autoencoder": toys.IdentityAutoencoder(), "rounds": 1, "steps": 100}
  actual = compute_perturbation(
    attacks.shape_adv, lambda _: jnp.eye(2)[0], guides=CLOUD + shifts, **options
  )
  np.testing.assert_allclose(np.median(actual, 0), [0, 0.025, 0], atol=2e-3)
  latent_result = compute_perturbation(
    attacks.shape_adv, LOW_MARGIN_MODEL, distance="latent", **options
  )
  assert (
    compute_margin(CLOUD + latent_result, LOW_MARGIN_MODEL)
    < 0
    < np.linalg.norm(latent_result)
    < 0.1
  )
