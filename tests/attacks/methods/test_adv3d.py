"""The attack `adv3d`, against independent references."""

import jax.numpy as jnp
import numpy as np
import pytest

from pcjax import attacks
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_approaches_the_minimum_norm_on_a_linear_model():
  cloud, weights = toys.make_clouds(2)
  offset = (cloud * weights).sum() - 1.5

  def compute_logits(points):
    return 20 * jnp.stack([(points * weights).sum() - offset, 0.0])

  result = attacks.adv3d(compute_logits, cloud, 0, KEY)
  min_norm = 1.5 / np.linalg.norm(weights)
  assert result.success
  assert min_norm <= np.linalg.norm(result.points - cloud) < 1.03 * min_norm


def test_returns_a_misclassified_cloud_unchanged():
  model, cloud = toys.make_smooth_model(), toys.make_clouds(1)[0]
  result = attacks.adv3d(model, cloud, model(cloud).argmin(), KEY)
  assert result.success
  np.testing.assert_array_equal(result.points, cloud)
