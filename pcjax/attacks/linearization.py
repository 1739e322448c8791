"""A first-order model of the logits, which replaces the network between evaluations."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, ScalarLike

from pcjax.attacks.incremental import Search
from pcjax.types import Cloud, Logits

_ERROR_DECAY = 0.8

LogitFunction = Callable[[Logits], Float[Array, ""]]


class Linearization(NamedTuple):
  """The first-order expansion of a scalar function of a model's logits.

  Attributes:
    reference: The cloud at which the model was evaluated.
    value: The function's value there.
    gradient: Its gradient in `reference`.
    error: A moving average of the absolute errors of the earlier expansions.
  """

  reference: Cloud
  value: Float[Array, ""]
  gradient: Cloud
  error: Float[Array, ""]

  @classmethod
  def create_empty(cls, points: Cloud) -> Self:
    """Returns the predecessor of a search's first expansion."""
    return cls(points, jnp.float32(jnp.nan), jnp.zeros_like(points), jnp.float32(0))

  def predict_change(self, points: Cloud) -> Float[Array, ""]:
    """Returns the change in the function from `reference` to `points`."""
    return (self.gradient * (points - self.reference)).sum()

  def exceeds_drift(self, points: Cloud, max_drift: ScalarLike) -> Bool[Array, ""]:
    """Whether a point is farther than `max_drift` from its reference."""
    return ((points - self.reference) ** 2).sum(-1).max() > max_drift**2


class LinearSearch(NamedTuple):
  """A replacement for `model.search`, on whose logits the function is linear.

  Attributes:
    linearization: The function's expansion.
    logits: The logits of its reference.
    direction: The smallest change in `logits` that increases the function by 1.
  """

  linearization: Linearization
  logits: Logits
  direction: Logits

  def __call__(self, points: Cloud, key: PRNGKeyArray) -> Logits:
    change = self.linearization.predict_change(points) * self.direction
    return self.logits + change.astype(self.logits.dtype)


def linearize_objective(
  objective: Callable[..., tuple[Array, Any]],
  compute_value: LogitFunction,
  previous: Linearization,
) -> Callable[..., tuple[Array, Any]]:
  """Adds the model's `LinearSearch` to the auxiliary output of `objective`.

  `objective(params, key, search)` must call `search` once. Its value is unchanged, as
  is its gradient if it depends on the logits only through `compute_value`.
  """

  def evaluate_objective(
    params: Any, key: PRNGKeyArray, search: Search
  ) -> tuple[Array, tuple[Any, LinearSearch]]:
    linear_searches = []

    def search_and_record(points: Cloud, key: PRNGKeyArray) -> Logits:
      linear_search = _linearize_search(
        lambda cloud: search(cloud, key), compute_value, points, previous
      )
      linear_searches.append(linear_search)
      return linear_search(points, key)

    loss, outputs = objective(params, key, search_and_record)
    [linear_search] = linear_searches
    return loss, (outputs, linear_search)

  return evaluate_objective


def _linearize_search(
  compute_logits: Callable[[Cloud], Logits],
  compute_value: LogitFunction,
  points: Cloud,
  previous: Linearization,
) -> LinearSearch:
  points = jax.lax.stop_gradient(points)
  logits, vjp_fn = jax.vjp(compute_logits, points)
  value, cotangent = jax.value_and_grad(compute_value)(logits)
  error = jnp.abs(previous.value + previous.predict_change(points) - value)
  error = _ERROR_DECAY * previous.error + (1 - _ERROR_DECAY) * _zero_non_finite(error)
  gradient = _zero_non_finite(vjp_fn(cotangent)[0])
  # With `jax_enable_x64`, a model may return wider types than `previous` has.
  linearization = jax.tree.map(
    lambda leaf, old: leaf.astype(old.dtype),
    Linearization(points, value, gradient, error),
    previous,
  )
  squared_norm = (cotangent**2).sum()
  direction = _zero_non_finite(cotangent / squared_norm)
  return LinearSearch(linearization, logits, direction)


def _zero_non_finite(values: Array) -> Array:
  return jnp.where(jnp.isfinite(values), values, 0)
