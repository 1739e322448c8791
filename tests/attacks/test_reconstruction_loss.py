"""AdvPC and AOF, against projected Adam on their published losses."""

import jax
import numpy as np
import pytest

import pcjax
from pcjax import attacks
from pcjax.geometry import graph_laplacian
from tests.support import toys
from tests.support.attack_references import (
  CLOUD,
  HIGH_MARGIN_MODEL,
  compute_margin,
  compute_perturbation,
  run_projected_adam,
)
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.parametrize(
  ("attack", "options"),
  [
    (attacks.advpc, {"autoencoder": toys.make_prior().autoencoder, "view_weight": 0}),
    (attacks.advpc, {"autoencoder": toys.IdentityAutoencoder()}),
    (attacks.aof, {"modes": toys.POINTS, "view_weight": 0.9}),
  ],
)
def test_equals_projected_adam_without_a_reconstruction(attack, options):
  actual = compute_perturbation(attack, steps=8, epsilon=0.03, **options)
  np.testing.assert_allclose(
    actual, run_projected_adam(jax.grad(compute_margin), 8), atol=2e-5
  )


def test_advpc_differentiates_through_the_autoencoder():
  autoencoder = toys.make_prior().autoencoder
  model = toys.make_low_margin_model(
    jax.jit(autoencoder.__call__)(CLOUD), (900.0, 0.5, 0, -9)
  )

  def compute_loss(cloud):
    return 0.75 * compute_margin(cloud, model) + 0.25 * compute_margin(
      autoencoder(cloud), model
    )

  actual = compute_perturbation(
    attacks.advpc, model, autoencoder=autoencoder, steps=3, epsilon=0.03
  )
  np.testing.assert_allclose(
    actual, run_projected_adam(jax.jit(jax.grad(compute_loss)), 3), atol=1e-4
  )


def test_aof_uses_the_unprojected_gradient_and_requires_both_successes():
  modes = np.asarray(graph_laplacian.compute_laplacian_eigenvectors(CLOUD, 12))
  projector = modes @ modes.T

  def compute_gradient(cloud):
    return 0.75 * jax.grad(compute_margin)(cloud) + 0.25 * jax.grad(compute_margin)(
      projector @ cloud
    )

  actual = compute_perturbation(attacks.aof, modes=12, steps=5, epsilon=0.03)
  np.testing.assert_allclose(actual, run_projected_adam(compute_gradient, 5), atol=2e-5)
  model = toys.make_low_margin_model(projector @ CLOUD, (9.0, 0.5, 0, -9))
  label = int(model(CLOUD).argmax())
  cloud = attacks.aof(model, CLOUD, label, KEY, modes=12).points
  assert model(cloud).argmax() != label != model(projector @ cloud).argmax()


def test_default_autoencoder_loads_inside_jit():
  attacks.options._load_bundled_autoencoder.cache_clear()
  actual = jax.jit(
    lambda x: attacks.advpc(HIGH_MARGIN_MODEL, x, 0, KEY, steps=2).points
  )(CLOUD)
  expected = compute_perturbation(
    attacks.advpc, autoencoder=pcjax.load_autoencoder("advpc"), steps=2
  )
  np.testing.assert_allclose(actual - CLOUD, expected, atol=1e-4)
