"""Statistical outlier removal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pcjax import defenses
from tests.support import toys
from tests.support.toys import KEY

CLOUDS = toys.make_clouds(3)


def apply_defense(defense, cloud, key=KEY, **options):
  """Returns the cloud that the defended model receives."""
  return np.asarray(defense(jnp.ravel, **options)(cloud, key)).reshape(-1, 3)


def test_replaces_an_outlier_and_passes_gradients_to_the_remaining_points():
  cloud = CLOUDS[0].copy()
  cloud[7] = 5
  expected = cloud.copy()
  expected[7] = cloud[0]
  np.testing.assert_array_equal(apply_defense(defenses.sor, cloud), expected)
  model = defenses.sor(jnp.ravel)
  for apply_fn in (model.exact, model.search):
    gradient = jax.grad(lambda x, apply_fn=apply_fn: apply_fn(x, KEY).sum())(cloud)
    assert gradient[:9, 0].tolist() == [2, 1, 1, 1, 1, 1, 1, 0, 1]


@pytest.mark.parametrize("alpha", [0, 1.1, 3e38])
def test_keeps_every_point_of_a_uniform_cloud(alpha):
  pairs = np.float32(
    [[x, y, z / 64] for x in range(4) for y in range(8) for z in (0, 1)]
  )
  np.testing.assert_array_equal(
    defenses.drop_outliers(0.1 * pairs, 1, alpha), 0.1 * pairs
  )
