"""The loop of the attacks without gradients, which sends and counts every query."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcjax.attacks.base import attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.eot import VERIFICATION_DRAW_FACTOR
from pcjax.attacks.optimization import select_tree
from pcjax.attacks.result import QueryResult, conclude
from pcjax.attacks.spec import AttackSpec, attach_spec
from pcjax.geometry.linalg import safe_norm
from pcjax.kernels import chunking
from pcjax.models.classifier import Classifier
from pcjax.runtime import host_functions
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud, Clouds


class Responses(NamedTuple):
  """The model's output for a batch of candidates, averaged over its draws.

  Attributes:
    logits: The exact logits.
    margins: `Goal.margin`; infinite where it is undefined.
    is_adversarial: Whether every draw meets the goal, by the safety margin.
    standard_error: That of a margin; zero for a deterministic model.
  """

  logits: Float[Array, "b classes"]
  margins: Float[Array, " b"]
  is_adversarial: Bool[Array, " b"]
  standard_error: Float[Array, ""]


class Step(NamedTuple):
  """What the loop passes to a strategy.

  Attributes:
    key: A new random key.
    size: The maximum number of candidates.
    index: The number of earlier steps.
    progress: The fraction of `max_queries` that has been used.
  """

  key: PRNGKeyArray
  size: int
  index: Int[Array, ""]  # type: ignore[assignment]
  progress: Float[Array, ""]


class Proposal(NamedTuple):
  """A strategy's next batch.

  Attributes:
    clouds: The candidates.
    update: Returns the strategy's next state, given their responses.
    is_feasible: Which candidates are within the budget. The others are never returned.
  """

  clouds: Clouds
  update: Callable[[Responses], Any]
  is_feasible: Bool[Array, " b"] | bool = True


class Strategy(NamedTuple):
  """A search without access to the model.

  Attributes:
    init: Returns the first state, given the clean cloud's margin and `Step.size`.
    propose: Returns the next batch, given the state.
    stop_at_success: If false, the loop uses all queries, and returns the success of
      smallest Frobenius norm.
  """

  init: Callable[[Float[Array, ""], int], Any]
  propose: Callable[[Any, Step], Proposal]
  stop_at_success: bool = True


class _Best(NamedTuple):
  """The success of smallest norm, or else the lowest margin and an infinite norm."""

  points: Cloud
  margin: Float[Array, ""]
  norm: Float[Array, ""]


class _State(NamedTuple):
  step_count: Int[Array, ""]
  query_count: Int[Array, ""]
  best: _Best
  strategy_state: Any


def define_query_attack(
  spec: AttackSpec,
) -> Callable[[Callable[..., QueryResult]], Callable[..., Any]]:
  """Returns `attack` with `spec`, for a body that returns the result of `run_queries`.

  Unlike `define_attack`, it makes no forward pass of its own.
  """

  def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
    return attach_spec(spec)(attack(body))

  return decorate


def run_queries(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  strategy: Strategy,
  max_queries: int,
  queries_per_step: int,
) -> QueryResult:
  """Runs `strategy` until a success, or until another step would exceed `max_queries`.

  The count includes the first query, on the clean cloud, and the last, on the result.
  On a randomized model, a candidate costs `model.draws` queries, and a success is
  verified with four times as many.
  """
  clean_key, search_key, prediction_key = jax.random.split(key, 3)
  verification_cost = VERIFICATION_DRAW_FACTOR * model.draws * (model.draws > 1)
  search_limit = max_queries - verification_cost - 1
  size = min(queries_per_step, search_limit // model.draws - 1)
  if size < 1:
    return QueryResult(*conclude(model, goal, points, prediction_key), jnp.int32(1))

  clean = _query_model(model, goal, points[None], clean_key)
  margin = clean.margins[0]
  # `create_goal` would spend three queries on the scale of the logits.
  goal = goal._replace(logit_scale=jnp.where(jnp.isfinite(margin), abs(margin), 1))

  def verify_success(cloud: Cloud, key: PRNGKeyArray) -> Bool[Array, ""]:
    copies = jnp.broadcast_to(cloud, (VERIFICATION_DRAW_FACTOR, *cloud.shape))
    return _query_model(model, goal, copies, key).is_adversarial.all()

  def take_step(state: _State) -> _State:
    step_key = jax.random.fold_in(search_key, state.step_count)
    proposal_key, model_key, verification_key = jax.random.split(step_key, 3)
    progress = (state.query_count / max_queries).astype(jnp.float32)
    step = Step(proposal_key, size, state.step_count, progress)
    clouds, update, is_feasible = strategy.propose(state.strategy_state, step)
    clouds = clouds.astype(points.dtype)
    responses = _query_model(model, goal, clouds, model_key)
    query_count = state.query_count + len(clouds) * model.draws

    norms = jax.vmap(safe_norm)(clouds - points).astype(jnp.float32)
    norms = jnp.where(responses.is_adversarial & is_feasible, norms, jnp.inf)
    margins = jnp.where(is_feasible, responses.margins, jnp.inf)
    has_success = norms.min() < state.best.norm
    index = jnp.where(has_success, norms.argmin(), margins.argmin())
    if verification_cost:
      query_count += verification_cost * has_success
      has_success = jax.lax.cond(
        has_success,
        lambda: verify_success(clouds[index], verification_key),
        lambda: has_success,
      )
    norm = jnp.where(has_success, norms[index], jnp.inf)
    is_closer = (state.best.norm == jnp.inf) & (margins[index] < state.best.margin)
    candidate = _Best(clouds[index], margins[index], norm)
    best = select_tree(has_success | is_closer, candidate, state.best)
    # With `jax_enable_x64`, a strategy may return wider types than its state has.
    strategy_state = jax.tree.map(
      lambda new, old: new.astype(old.dtype), update(responses), state.strategy_state
    )
    next_state = _State(state.step_count + 1, query_count, best, strategy_state)
    return mark_varying_like(points, next_state)

  def should_continue(state: _State) -> Bool[Array, ""]:
    norm = state.best.norm
    is_finished = norm < jnp.inf if strategy.stop_at_success else norm == 0
    return ~is_finished & (state.query_count + size * model.draws <= search_limit)

  norm = jnp.where(clean.is_adversarial[0], 0, jnp.inf).astype(jnp.float32)
  best = _Best(points, margin, norm)
  state = _State(
    jnp.int32(0), jnp.int32(model.draws), best, strategy.init(margin, size)
  )
  state = jax.lax.while_loop(
    should_continue, take_step, mark_varying_like(points, state)
  )
  result = conclude(model, goal, state.best.points, prediction_key)
  return QueryResult(*result, state.query_count + 1)


def _query_model(
  model: Classifier, goal: Goal, clouds: Clouds, key: PRNGKeyArray
) -> Responses:
  """Classifies `model.draws` copies of each cloud, as one batch."""
  copies = jnp.repeat(clouds, model.draws, 0)
  keys = jax.random.split(key, len(copies))
  if host_functions.get_batch_size(model):  # Wrapped code receives one call.
    logits = jax.vmap(model.exact)(copies, keys)
  else:
    logits = chunking.map_clouds(model.exact, copies, keys)
  margins = jax.vmap(goal.margin)(logits).astype(jnp.float32)
  is_valid = jnp.isfinite(copies).all((1, 2)) & ~jnp.isnan(margins)
  margins = jnp.where(is_valid, margins, jnp.inf).reshape(len(clouds), model.draws)
  deviation = jnp.nan_to_num(margins.std(1), posinf=0).mean()
  return Responses(
    logits.reshape(*margins.shape, -1).mean(1),
    jnp.nan_to_num(margins.mean(1), nan=jnp.inf, posinf=jnp.inf, neginf=-jnp.inf),
    margins.max(1) < -goal.safety_margin,
    deviation / model.draws**0.5,
  )
