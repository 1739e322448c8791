"""Smooth random displacement fields, the probes of `nes` and `boundary`."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, ScalarLike

from pcjax.geometry import linalg
from pcjax.types import Cloud, Clouds

_WAVE_COUNT = 16


def sample_fields(
  points: Cloud,
  key: PRNGKeyArray,
  count: int,
  min_frequency: ScalarLike,
  max_frequency: ScalarLike,
) -> Clouds:
  """Returns `count` sums of plane waves at `points`, with a mean squared norm near 1.

  Neighbors move together, so max pooling cannot replace a moved point by an unmoved
  one. Each field has a log-uniform frequency, in radians per radius of the cloud.
  """
  uniform_key, normal_key = jax.random.split(key)
  uniforms = jax.random.uniform(uniform_key, (count, 1, 1 + _WAVE_COUNT), points.dtype)
  wave_vectors, amplitudes = jax.random.normal(
    normal_key, (2, count, 3, _WAVE_COUNT), points.dtype
  )
  frequencies = min_frequency * (max_frequency / min_frequency) ** uniforms[..., :1]
  radius = linalg.compute_radius(points)
  positions = (points - points.mean(0)) / jnp.where(radius > 0, radius, 1)
  phases = frequencies * (positions @ wave_vectors) + 2 * jnp.pi * uniforms[..., 1:]
  return jnp.sin(phases) @ amplitudes.mT / (1.5 * _WAVE_COUNT) ** 0.5
