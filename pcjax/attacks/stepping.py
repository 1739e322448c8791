"""One projected optimizer step, with the gradient averaged over a model's draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from pcjax.attacks.eot import map_over_keys

_MAX_MAGNITUDE = 1e15  # Sums of its square still fit in float32.

Position = tuple[Any, optax.OptState]  # The parameters and the optimizer's state.


class Stepper(NamedTuple):
  """An objective with an auxiliary output, and how its parameters are updated."""

  objective: Callable[..., tuple[Array, Any]]
  optimizer: optax.GradientTransformation
  project: Callable[[Any], Any]
  draws: int

  def init_position(self, params: Any) -> Position:
    """Returns the projected `params`, and the optimizer's initial state."""
    params = self.project(_sanitize_values(params))
    return params, self.optimizer.init(params)

  def take_step(
    self, position: Position, key: PRNGKeyArray, *args: Any
  ) -> tuple[Position, Any]:
    """Returns the next position, and the objective's outputs for each draw."""
    params, optimizer_state = position
    value_and_grad = jax.value_and_grad(self.objective, has_aux=True)
    outputs, gradients = map_over_keys(
      lambda key: value_and_grad(params, key, *args), key, self.draws
    )
    gradient = jax.tree.map(lambda leaf: leaf.mean(0), _sanitize_values(gradients))
    updates, optimizer_state = self.optimizer.update(gradient, optimizer_state, params)
    params = self.project(_sanitize_values(optax.apply_updates(params, updates)))
    return (params, optimizer_state), outputs


def _sanitize_values(tree: Any) -> Any:
  """Removes NaN and overflow, either of which would persist in every later step."""

  def sanitize_leaf(leaf: Array) -> Array:
    return jnp.where(
      jnp.isnan(leaf), 0, jnp.clip(leaf, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    )

  return jax.tree.map(sanitize_leaf, tree)
