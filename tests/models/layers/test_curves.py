"""CurveNet's curve grouping."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np

from pcjax.models.layers import curves


@hypothesis.given(st.integers(0, 2**32 - 1), st.sampled_from([1, 7]))
def test_start_indices_ascend_and_end_with_the_smallest_gate(seed, count):
  gates = np.float32(np.random.default_rng(seed).permutation(20))
  threshold = 20 - count
  expected = [*np.flatnonzero(gates > threshold), *np.flatnonzero(gates == threshold)]
  indices = jax.jit(curves.select_start_indices, static_argnums=1)(gates, count)
  np.testing.assert_array_equal(indices, expected)
