"""APGD's optimizer (Croce and Hein, 2020), shared by `apgd` and `add_points`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.attacks import constraints
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import Found, Iterate, descend, select_tree
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Logits

_STEP_WEIGHT = 0.75  # The previous displacement has the remaining weight.
_MIN_DECREASE_RATE = 0.75

Moves = Float[Array, "m 3"]


class _Position(NamedTuple):
  moves: Moves
  gradient: Moves
  loss: Float[Array, ""]


class _State(NamedTuple):
  step_count: Int[Array, ""]
  step_size: Float[Array, ""]
  previous_moves: Moves
  previous_loss: Float[Array, ""]
  best: _Position
  checkpoint: Int[Array, ""]  # The step of the last one.
  decrease_count: Int[Array, ""]  # Since that step.
  loss_to_beat: Float[Array, ""]  # The best loss then; infinite if it halved the step.


def list_checkpoints(steps: int) -> list[int]:
  """Returns the steps at which the step size may be halved."""
  interval, decrement, min_interval = (max(p * steps // 100, 1) for p in (22, 3, 6))
  checkpoints = [interval]
  while checkpoints[-1] <= steps:
    interval = max(interval - decrement, min_interval)
    checkpoints.append(checkpoints[-1] + interval)
  return checkpoints[:-1]


def build_optimizer(
  epsilon: ScalarLike, norm: constraints.Norm, steps: int
) -> optax.GradientTransformation:
  """Returns APGD for `(moves, weight)`, where the gradient of `weight` is the loss."""
  checkpoints = jnp.array(list_checkpoints(steps), jnp.int32)

  def init_state(params: Any) -> _State:
    moves, zero, infinity = params[0], jnp.int32(0), jnp.float32(jnp.inf)
    step_size, best = 2 * jnp.float32(epsilon), _Position(moves, 0 * moves, infinity)
    return _State(zero, step_size, moves, -infinity, best, zero, zero, infinity)

  def apply_checkpoint(state: _State) -> tuple[_State, Bool[Array, ""]]:
    interval = state.step_count - state.checkpoint
    is_halved = state.decrease_count <= _MIN_DECREASE_RATE * interval
    is_halved |= state.best.loss >= state.loss_to_beat
    next_state = state._replace(
      step_size=jnp.where(is_halved, state.step_size / 2, state.step_size),
      checkpoint=state.step_count,
      decrease_count=jnp.int32(0),
      loss_to_beat=jnp.where(is_halved, jnp.inf, state.best.loss),
    )
    is_checkpoint = (checkpoints == state.step_count).any()
    return select_tree(is_checkpoint, next_state, state), is_checkpoint & is_halved

  def compute_update(gradients: Any, state: Any, params: Any = None) -> Any:
    position = _Position(params[0], *gradients)
    state = state._replace(
      best=select_tree(position.loss < state.best.loss, position, state.best),
      decrease_count=state.decrease_count + (position.loss < state.previous_loss),
      previous_loss=position.loss,
    )
    state, is_restarted = apply_checkpoint(state)
    moves, gradient, _ = select_tree(is_restarted, state.best, position)
    target = moves - state.step_size * constraints.compute_unit_steps(gradient, norm)
    step = constraints.project_moves(target, epsilon, norm) - moves
    weight = jnp.where(state.step_count == 0, 1, _STEP_WEIGHT).astype(moves.dtype)
    next_moves = moves + weight * step + (1 - weight) * (moves - state.previous_moves)
    state = state._replace(step_count=state.step_count + 1, previous_moves=moves)
    return (next_moves - params[0], jnp.float32(0)), state

  return optax.GradientTransformation(init_state, compute_update)


def run_auto_pgd(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  compute_loss: Callable[[Logits], Float[Array, ""]],
  moved_count: int,
  epsilon: ScalarLike,
  norm: constraints.Norm,
  steps: int,
  stop_at_success: bool,
) -> Found:
  """Minimizes `compute_loss` by moving the last `moved_count` rows of `points`."""
  start_key, key = jax.random.split(key)

  def compute_objective(params: Any, key: PRNGKeyArray) -> tuple[Array, Iterate]:
    moves, weight = params
    cloud = points.at[-moved_count:].add(moves)
    logits = model.search(cloud, key)
    # `descend` passes only gradients to an optimizer. `weight` stays 1, so its gradient
    # is the loss, averaged over the draws of a randomized model.
    return weight * compute_loss(logits), Iterate(cloud, logits)

  start = jax.random.uniform(start_key, (moved_count, 3), points.dtype, minval=-1)
  return descend(
    model,
    goal,
    points,
    key,
    start=(epsilon * start, jnp.float32(1)),
    objective=compute_objective,
    optimizer=build_optimizer(epsilon, norm, steps),
    steps=steps,
    project=lambda p: (constraints.project_moves(p[0], epsilon, norm), p[1]),
    stop_at_success=stop_at_success,
  )
