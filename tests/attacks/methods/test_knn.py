"""The attack `knn`, against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcjax
from pcjax import attacks
from tests.support.attack_references import (
  CLOUD,
  HIGH_MARGIN_MODEL,
  NORMALS,
  compute_margin,
  compute_perturbation,
  run_projected_adam,
)
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_equals_adam_on_the_published_loss():
  def compute_loss(cloud):
    spacings = jnp.sort(((cloud[:, None] - cloud) ** 2).sum(-1))[:, 1:6].mean(1)
    outliers = spacings * (spacings > spacings.mean() + 1.05 * spacings.std(ddof=1))
    cd = jnp.sort(((cloud[:, None] - CLOUD) ** 2).sum(-1))[:, 0].mean()
    return compute_margin(cloud) + len(cloud) * (5 * cd + 3 * outliers.mean())

  expected = run_projected_adam(jax.jit(jax.grad(compute_loss)), 20, 0.01, 1e-3)
  np.testing.assert_allclose(
    compute_perturbation(attacks.knn, steps=20, epsilon=0.01), expected, atol=2e-5
  )


def test_per_cloud_normals_prevent_inward_displacements():
  clouds, normals = np.stack([CLOUD, CLOUD]), np.stack([NORMALS, -3 * NORMALS])
  result = pcjax.run(
    attacks.knn, HIGH_MARGIN_MODEL, clouds, [0, 0], KEY, steps=20, normals=normals
  )
  outward = ((result.points - clouds) * normals).sum(-1)
  assert outward.min() >= -1e-6
  assert (outward.max(1) > 0.01).all()
