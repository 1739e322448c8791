"""The binary search on the constant that weights distance against adversarial loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcjax.attacks.criteria import Criterion
from pcjax.attacks.eot import compute_exact_margin
from pcjax.attacks.optimization import Found, select_tree
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud

_INITIAL_CONSTANT, _MAX_CONSTANT = 10.0, 80.0


class SearchState(NamedTuple):
  """The state of the binary search before a round."""

  round_index: Int[Array, ""]
  constant: Float[Array, ""]
  low: Float[Array, ""]
  high: Float[Array, ""]
  failure_count: Int[Array, ""]
  best: Found


def search_constant(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  attempt: Callable[[Float[Array, ""], Int[Array, ""], PRNGKeyArray], Found],
  rounds: int,
  start: float = _INITIAL_CONSTANT,
  limit: float | None = _MAX_CONSTANT,
) -> Found:
  """Bisects the weight of the distance, as 3D-Adv does (Xiang et al., 2019).

  A success whose score is the lowest so far increases the constant, and any other
  round decreases it. A clean cloud that already meets `goal` is returned unchanged.

  Args:
    model: The attacked model.
    goal: The success criterion.
    points: The clean cloud.
    key: A random key, from which each round's key is derived.
    attempt: Runs one round, given the constant, the number of rounds that failed
      before the first success, and a key. The score of its result is a distance.
    rounds: The number of rounds.
    start: The initial constant.
    limit: The constant's upper bound. With None, as in GeoA3, every success increases
      the constant, and doubles it until a round has failed.
  """

  def run_round(state: SearchState, key: PRNGKeyArray) -> Found:
    return attempt(state.constant, state.failure_count, key)

  return bisect_constant(model, goal, points, key, run_round, rounds, start, limit)


def bisect_constant(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  attempt: Callable[[SearchState, PRNGKeyArray], Found],
  rounds: int,
  start: float = _INITIAL_CONSTANT,
  limit: float | None = _MAX_CONSTANT,
) -> Found:
  """`search_constant`, with an `attempt` that receives the whole state."""

  def should_continue(state: SearchState) -> Bool[Array, ""]:
    return (state.round_index < rounds) & (state.best.score > 0)

  def run_round(state: SearchState) -> SearchState:
    round_key = jax.random.fold_in(key, state.round_index)
    result = attempt(state, round_key)
    is_best = result.score <= state.best.score
    should_increase = result.succeeded & (is_best | (limit is None))
    low = jnp.where(should_increase, state.constant, state.low)
    high = jnp.where(should_increase, state.high, state.constant)
    best = select_tree(is_best, result, state.best)
    failure_count = state.failure_count + ~best.succeeded
    constant = jnp.where(high < jnp.inf, (low + high) / 2, 2 * low)
    return SearchState(state.round_index + 1, constant, low, high, failure_count, best)

  clean_key = jax.random.fold_in(key, rounds)
  is_met = compute_exact_margin(model, goal, points, clean_key) < -goal.safety_margin
  clean = Found(points, jnp.where(is_met, 0, jnp.inf).astype(jnp.float32))
  bounds = jnp.array([start, 0, jnp.inf if limit is None else limit], jnp.float32)
  constant, low, high = bounds
  state = SearchState(jnp.int32(0), constant, low, high, jnp.int32(0), clean)
  state = mark_varying_like(points, state)
  return jax.lax.while_loop(should_continue, run_round, state).best
