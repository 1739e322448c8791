"""The attack `mat_adv`, against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcjax import attacks
from pcjax.attacks.methods import mat_adv
from tests.support.attack_references import (
  NORMALS,
  compute_perturbation,
)
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_spheres_fit_a_ball_and_displace_its_points():
  ball = jnp.asarray(0.3 * NORMALS)
  spheres = jax.jit(mat_adv.fit_spheres, static_argnums=1)(ball, 4, KEY)
  np.testing.assert_allclose(spheres.centers, 0, atol=0.03)
  np.testing.assert_allclose(spheres.radii, 0.3, atol=0.02)
  binding, zero_update = (
    mat_adv.bind_points(ball, spheres),
    jax.tree.map(jnp.zeros_like, spheres),
  )
  shift = jnp.array([0.01, -0.02, 0.03])
  shifted = binding.compute_perturbation(
    zero_update._replace(centers=jnp.tile(shift, (4, 1)))
  )
  np.testing.assert_allclose(shifted, np.tile(shift, (len(ball), 1)), atol=1e-7)
  grown = binding.compute_perturbation(zero_update._replace(radii=jnp.full(4, 0.01)))
  np.testing.assert_allclose(grown, 0.01 * NORMALS, atol=1e-3)
  assert not compute_perturbation(attacks.mat_adv, steps=0).any()
