"""The subsampling of the classification objective."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
from scipy.spatial import distance

from pcjax.training.objectives import Classification

subsample_clouds = jax.jit(
  Classification(farthest_fraction=0.5).subsample_clouds, static_argnums=1
)


def is_farthest_sample(sample, cloud):
  nearest = np.minimum.accumulate(distance.cdist(cloud, sample), axis=1)
  selected = np.minimum.accumulate(distance.cdist(sample, sample), axis=1).diagonal(-1)
  return np.allclose(selected, nearest.max(0)[:-1], atol=1e-3)


@hypothesis.given(st.integers(0, 2**31 - 1))
def test_farthest_fraction_of_the_clouds_is_sampled_evenly(seed):
  clouds = np.random.default_rng(seed).random((4, 64, 3), np.float32)
  samples = np.asarray(subsample_clouds(clouds, 16, jax.random.key(seed)))
  pairs = list(zip(samples, clouds, strict=True))
  assert [is_farthest_sample(*pair) for pair in pairs] == [True, True, False, False]
  for sample, cloud in pairs:
    assert len(set(map(tuple, sample)) & set(map(tuple, cloud))) == 16
