"""The representation of removed points as copies of remaining ones."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pcjax.geometry import (
  masking,
  refill,
)
from tests.support import toys


@given(seed=st.integers(0, 2**31), count=st.integers(1, toys.POINTS))
def test_refill_cycles_through_remaining_points_and_is_detected(seed, count):
  cloud = toys.make_clouds(1, seed)[0]
  kept = np.random.default_rng(seed).permutation(len(cloud)) < count
  filled = np.asarray(jax.jit(refill)(cloud, kept))
  np.testing.assert_array_equal(filled[kept], cloud[kept])
  np.testing.assert_array_equal(filled[~kept], np.resize(cloud[kept], (sum(~kept), 3)))
  np.testing.assert_array_equal(jax.jit(masking.infer_mask)(cloud, filled), kept)
  assert jax.jit(masking.infer_mask)(cloud, np.where(kept[:, None], cloud, 0)).all()


def test_the_gradients_of_copies_add_up_on_their_source():
  kept = jnp.array([False, True, False, True, False])
  gradient = jax.grad(lambda points: refill(points, kept).sum())(jnp.ones((5, 3)))
  assert gradient[:, 0].tolist() == [0, 3, 0, 2, 0]
