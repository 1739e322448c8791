"""Simple random sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pcjax import InputError, defenses
from tests.support.toys import KEY


def apply_defense(defense, cloud, key=KEY, **options):
  """Returns the cloud that the defended model receives."""
  return np.asarray(defense(jnp.ravel, **options)(cloud, key)).reshape(-1, 3)


def test_keeps_524_distinct_points_that_depend_on_the_key(shapes):
  cloud = shapes.clouds[0]
  first, again, other = (
    apply_defense(defenses.srs, cloud, jax.random.key(seed)) for seed in (1, 1, 2)
  )
  assert len(np.unique(first, axis=0)) == len(first) == 524
  assert not cdist(first, cloud).min(1).any()
  np.testing.assert_array_equal(first, again)
  assert cdist(other, first).min(1).any()
  with pytest.raises(InputError, match="500 of 100 points"):
    apply_defense(defenses.srs, cloud[:100])
