"""The attack `mini_pert`, against independent references."""

import jax
import numpy as np
import pytest

from pcjax import attacks
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]
MODEL = toys.make_low_margin_model(CLOUD, (12.0, 0.5, 0, -9))


def test_closed_gates_leave_points_unchanged():
  changed = (attacks.mini_pert(MODEL, CLOUD, 0, KEY).points != CLOUD).any(-1)
  assert 0 < changed.sum() < 24
  misclassified = attacks.mini_pert(MODEL, CLOUD, 3, KEY)  # The hinge loss is zero.
  np.testing.assert_array_equal(misclassified.points, CLOUD)
  capped = attacks.mini_pert(MODEL, CLOUD, 0, KEY, max_points=2)
  assert (capped.points != CLOUD).any(-1).sum() == 2


def test_last_iterate_succeeds_for_most_keys():
  model, options = (
    toys.make_low_margin_model(CLOUD),
    toys.get_quick_options("mini_pert"),
  )
  results = jax.vmap(lambda key: attacks.mini_pert(model, CLOUD, 0, key, **options))(
    jax.random.split(KEY, 32)
  )
  assert results.success.mean() > 0.6  # It is about 0.9.
