"""Random transformations of training clouds, drawn independently for each cloud."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pcjax.types import Clouds


def stretch_clouds(
  clouds: Clouds, key: PRNGKeyArray, max_scale: float, max_shift: float
) -> Clouds:
  """Scales each axis by a log-uniform factor of up to `max_scale`, and shifts it."""
  samples = jax.random.uniform(key, (2, len(clouds), 1, 3), minval=-1)
  return clouds * max_scale ** samples[0] + max_shift * samples[1]


def _scale_and_shift(
  clouds: Clouds, key: PRNGKeyArray, max_scale: float, max_shift: float, axis_count: int
) -> Clouds:
  scales, shifts = jax.random.uniform(key, (2, len(clouds), 1, 3))
  scales = 1 / max_scale + scales[..., :axis_count] * (max_scale - 1 / max_scale)
  return clouds * scales + max_shift * (2 * shifts - 1)


def _drop_points(clouds: Clouds, key: PRNGKeyArray) -> Clouds:
  rate_key, point_key = jax.random.split(key)
  rates = jax.random.uniform(rate_key, (len(clouds), 1, 1), maxval=0.875)
  is_dropped = jax.random.bernoulli(point_key, rates, (*clouds.shape[:2], 1))
  return jnp.where(is_dropped, clouds[:, :1], clouds)


def _resample_points(clouds: Clouds, key: PRNGKeyArray) -> Clouds:
  indices = jax.random.randint(key, (*clouds.shape[:2], 1), 0, clouds.shape[1])
  return jnp.take_along_axis(clouds, indices, 1)


def _rotate_about_y(clouds: Clouds, key: PRNGKeyArray) -> Clouds:
  angles = jax.random.uniform(key, (len(clouds), 1), maxval=2 * jnp.pi)
  (x, y, z), cos, sin = jnp.unstack(clouds, axis=-1), jnp.cos(angles), jnp.sin(angles)
  return jnp.stack([cos * x + sin * z, y, cos * z - sin * x], -1)


def _jitter_points(clouds: Clouds, key: PRNGKeyArray) -> Clouds:
  return clouds + jnp.clip(0.01 * jax.random.normal(key, clouds.shape), -0.05, 0.05)


AUGMENTATIONS: dict[str, Callable[[Clouds, PRNGKeyArray], Clouds]] = {
  "stretch": partial(stretch_clouds, max_scale=1.25, max_shift=0.05),
  "isotropic": partial(_scale_and_shift, max_scale=1.25, max_shift=0.1, axis_count=1),
  "wide_isotropic": partial(
    _scale_and_shift, max_scale=1.5, max_shift=0.2, axis_count=1
  ),
  "scale_and_shift": partial(
    _scale_and_shift, max_scale=1.5, max_shift=0.2, axis_count=3
  ),
  "point_dropout": _drop_points,
  "resample": _resample_points,
  "rotation": _rotate_about_y,
  "jitter": _jitter_points,
}


def augment_clouds(clouds: Clouds, names: Sequence[str], key: PRNGKeyArray) -> Clouds:
  """Applies the named augmentations in order."""
  for index, name in enumerate(names):
    clouds = AUGMENTATIONS[name](clouds, jax.random.fold_in(key, index))
  return clouds
