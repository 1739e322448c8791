"""PointConv's density estimate."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
from scipy.spatial import distance

from pcjax.models.architectures import pointconv
from tests.support import toys


@hypothesis.given(
  st.integers(0, 2**32 - 1), st.floats(0.05, 1), st.sampled_from([40, 601])
)
def test_density_equals_the_sum_of_gaussians(seed, bandwidth, point_count):
  points = toys.make_clouds(1, seed, point_count)[0]
  squares = distance.cdist(points, points, "sqeuclidean")
  expected = np.exp(-squares / (2 * bandwidth**2)).sum(1)
  density = jax.jit(pointconv.estimate_density)(points, bandwidth)
  np.testing.assert_allclose(density, expected, rtol=1e-4)
