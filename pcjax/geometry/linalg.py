"""Norms that are safe at zero and for very small values."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def safe_norm(x: Float[Array, "*shape"], axis: int | None = None) -> Array:
  """The Euclidean norm, with a gradient of zero rather than NaN at zero."""
  squared = (x * x).sum(axis)
  at_zero = squared == 0
  return jnp.where(at_zero, 0, jnp.sqrt(jnp.where(at_zero, 1, squared)))


def normalize(x: Float[Array, "*shape"], axis: int | None = None) -> Array:
  """`x` scaled to a norm of 1, however small it is. Zero stays zero."""
  largest = lax.stop_gradient(jnp.abs(x).max(axis, keepdims=True))
  x /= jnp.where(largest == 0, 1, largest)  # Otherwise the squares may underflow.
  return x * lax.rsqrt(jnp.maximum((x * x).sum(axis, keepdims=True), 0.5))


def compute_radius(points: Float[Array, "n 3"]) -> Float[Array, ""]:
  """The largest distance from the centroid."""
  return safe_norm(points - points.mean(0), -1).max()
