"""Gradient descent loops: plain, or keeping the best adversarial iterate."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.attacks import constraints
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.eot import compute_exact_margin
from pcjax.attacks.incremental import Search, prepare_search
from pcjax.attacks.linearization import Linearization, linearize_objective
from pcjax.attacks.reuse import Reuse
from pcjax.attacks.stepping import Position, Stepper
from pcjax.geometry.linalg import compute_radius, normalize
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud, Logits

START_NOISE = 1e-7  # Keeps a norm's gradient finite, and counts as no displacement.
_FIRST_REFRESH_STEP = 12
_MIN_IMPROVEMENT = 1e-2


class Iterate(NamedTuple):
  """The auxiliary output of an objective.

  Attributes:
    points: The cloud.
    logits: Its logits, from `Classifier.search`.
    score: The success with the lowest finite score is kept. With None, the latest is.
  """

  points: Cloud
  logits: Logits
  score: Float[Array, ""] | None = None


class Found(NamedTuple):
  """A search's best cloud and score; after a failure, its last cloud and infinity."""

  points: Cloud
  score: Float[Array, ""]

  @property
  def succeeded(self) -> Bool[Array, ""]:
    return self.score < jnp.inf


# It takes parameters and a key and, with `reuse`, a `Search`.
Objective = Callable[..., tuple[Float[Array, ""], Iterate]]


class _Progress(NamedTuple):
  """The loss and the best score at their last 1% decrease, and the latest such step."""

  minima: Float[Array, " 2"]
  last_step: Int[Array, ""]

  def record_values(self, values: Float[Array, " 2"], step: Int[Array, ""]) -> Self:
    has_improved = values + _MIN_IMPROVEMENT * jnp.abs(values) < self.minima
    return self._replace(
      minima=jnp.where(has_improved, values, self.minima),
      last_step=jnp.where(has_improved.any(), step, self.last_step),
    )


class _State(NamedTuple):
  step_count: Int[Array, ""]
  position: Position
  latest_cloud: Cloud
  candidate: Found  # The best according to `model.search` since the last check.
  candidate_margin: Float[Array, ""]
  best: Found  # The best that `model.exact` has verified.
  margin_offset: Float[Array, ""]  # The estimated bias of `model.search`'s margin.
  progress: _Progress
  linearization: Linearization | None


_Transition = Callable[[_State], _State]


def select_tree(condition: Bool[Array, ""], if_true: Any, if_false: Any) -> Any:
  """`jnp.where` over two pytrees."""
  return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def minimize(
  loss: Callable[[Any, PRNGKeyArray], Float[Array, ""]],
  key: PRNGKeyArray,
  *,
  start: Any,
  optimizer: optax.GradientTransformation,
  steps: int,
  project: Callable[[Any], Any] = lambda params: params,
  draws: int = 1,
) -> Any:
  """Returns the parameters after the last step. The arguments are as for `descend`.

  Pass `draws=model.draws` if `loss` calls a model.
  """
  stepper = Stepper(lambda *args: (loss(*args), None), optimizer, project, draws)

  def take_step(index: Int[Array, ""], position: Position) -> Position:
    return stepper.take_step(position, jax.random.fold_in(key, index))[0]

  position = mark_varying_like((key, start), stepper.init_position(start))
  return jax.lax.fori_loop(0, steps, take_step, position)[0]


def descend(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  start: Any,
  objective: Objective,
  optimizer: optax.GradientTransformation,
  steps: int,
  project: Callable[[Any], Any] = lambda params: params,
  stop_at_success: bool = False,
  patience: int | None = None,
  max_score: ScalarLike = jnp.inf,
  reuse: Reuse | None = None,
) -> Found:
  """Minimizes `objective`, and returns the best iterate that meets `goal`.

  Iterates are ranked by the logits of `model.search`, which the gradient computes
  anyway. Every 25 steps, `model.exact` verifies the best one. With a randomized model,
  a step averages the gradients of several draws, and a success must hold in all draws.

  Args:
    model: The attacked model.
    goal: The success criterion.
    points: The clean cloud.
    key: A random key, from which each step's key for `objective` is derived.
    start: The initial parameters, a pytree.
    objective: Maps parameters and a key to the loss and an `Iterate`.
    optimizer: Any Optax optimizer.
    steps: The number of updates.
    project: Applied to the parameters initially and after each update.
    stop_at_success: Whether to stop at the first iterate that `model.exact` verifies.
    patience: Stop if neither the loss nor the best score has decreased by 1% in this
      many steps.
    max_score: Only iterates with a lower score count as successes.
    reuse: Which results of the model are reused between steps. If set, `objective`
      takes a third argument, to call once instead of `model.search`.
  """
  step_key, check_key = jax.random.split(key)
  if reuse is None:
    objective = functools.partial(_ignore_search, objective)
  reuse = (reuse or Reuse()).restrict_to(model)
  stepper = Stepper(objective, optimizer, project, model.draws)
  total_steps = steps + 1  # So that the last update is evaluated too.
  max_drift = reuse.max_drift * compute_radius(points)

  def take_step(search: Search, state: _State) -> _State:
    key = jax.random.fold_in(step_key, state.step_count)
    position, outputs = stepper.take_step(state.position, key, search)
    return record_step(state, position, *outputs)

  def take_linearized_steps(search: Search, state: _State) -> _State:
    """Takes one step on the model, and more on its linearization at that step."""
    assert state.linearization is not None
    compute_value = reuse.compute_value or goal.margin
    linearized = linearize_objective(objective, compute_value, state.linearization)
    key = jax.random.fold_in(step_key, state.step_count)
    position, (loss, (iterate, linear_searches)) = stepper._replace(
      objective=linearized
    ).take_step(state.position, key, search)
    linear_search = jax.tree.map(lambda leaf: leaf[0], linear_searches)
    linearization = linear_search.linearization
    end = jnp.minimum(
      state.step_count + reuse.evaluation_interval, steps - reuse.final_steps
    )
    state = record_step(state, position, loss, iterate)

    def extrapolate(
      carry: tuple[Array, Position, Array],
    ) -> tuple[Array, Position, Array]:
      step_count, position, _ = carry
      key = jax.random.fold_in(step_key, step_count)
      next_position, (_, iterate) = stepper.take_step(position, key, linear_search)
      needs_model = linearization.exceeds_drift(iterate.points[0], max_drift)
      if iterate.score is not None:  # The model evaluates what may be a new best.
        may_succeed = goal.margin(iterate.logits[0]) < linearization.error
        needs_model |= may_succeed & (iterate.score[0] < get_score_bound(state))
      position = select_tree(needs_model, position, next_position)
      return step_count + ~needs_model, position, needs_model

    step_count, position, _ = jax.lax.while_loop(
      lambda carry: (carry[0] < end) & ~carry[2],
      extrapolate,
      mark_varying_like(points, (state.step_count, position, jnp.array(False))),
    )
    return state._replace(
      step_count=step_count, position=position, linearization=linearization
    )

  def get_score_bound(state: _State) -> Float[Array, ""]:
    return jnp.minimum(state.candidate.score, max_score)

  def record_step(
    state: _State, position: Position, loss: Array, iterate: Iterate
  ) -> _State:
    score = -state.step_count.astype(jnp.float32)
    # With `jax_enable_x64`, an objective may return wider types than the state has.
    cloud = iterate.points[0].astype(state.latest_cloud.dtype)
    if iterate.score is not None:
      score = iterate.score.mean().astype(jnp.float32)
    margin = jax.vmap(goal.margin)(iterate.logits).max().astype(jnp.float32)
    is_finite = jnp.isfinite(cloud).all()
    is_adversarial = is_finite & (margin < -goal.safety_margin - state.margin_offset)
    is_better = is_adversarial & (score < get_score_bound(state))
    monitored = jnp.stack([loss.mean(), state.best.score], dtype=jnp.float32)
    return state._replace(
      step_count=state.step_count + 1,
      progress=state.progress.record_values(monitored, state.step_count),
      position=position,
      latest_cloud=jnp.where(is_finite, cloud, state.latest_cloud),
      candidate=select_tree(is_better, Found(cloud, score), state.candidate),
      candidate_margin=jnp.where(is_better, margin, state.candidate_margin),
    )

  def has_candidate(state: _State) -> Bool[Array, ""]:
    return state.candidate.score < state.best.score

  def verify_candidate(state: _State) -> _State:
    key = jax.random.fold_in(check_key, state.step_count)
    margin = compute_exact_margin(model, goal, state.candidate.points, key)
    margin = margin.astype(jnp.float32)
    is_verified = margin < -goal.safety_margin
    best = select_tree(is_verified, state.candidate, state.best)
    bias = jnp.nan_to_num(margin - state.candidate_margin)
    offset = jnp.where(is_verified, state.margin_offset, 2 * bias)
    return state._replace(best=best, candidate=best, margin_offset=offset)

  def run_steps(count: ScalarLike, advance: _Transition, state: _State) -> _State:
    end = jnp.minimum(state.step_count + count, total_steps)

    def is_in_interval(state: _State) -> Bool[Array, ""]:
      has_steps = state.step_count < end
      return has_steps & ~has_candidate(state) if stop_at_success else has_steps

    return jax.lax.while_loop(is_in_interval, advance, state)

  def bind_search(search: Search) -> _Transition:
    return functools.partial(
      take_linearized_steps if reuse.is_linearized else take_step, search
    )

  def run_refresh_interval(state: _State) -> _State:
    search = prepare_search(model, state.latest_cloud)
    assert reuse.refresh_interval is not None
    # The first steps are the longest, and outdate the cache soonest.
    count = jnp.minimum(reuse.refresh_interval, _FIRST_REFRESH_STEP + state.step_count)
    return run_steps(count, bind_search(search), state)

  def run_check_interval(state: _State) -> _State:
    is_cached = reuse.refresh_interval is not None
    advance = run_refresh_interval if is_cached else bind_search(model.search)
    state = run_steps(reuse.check_interval, advance, state)
    state = state._replace(margin_offset=0.8 * state.margin_offset)
    verified = jax.lax.cond(has_candidate(state), verify_candidate, lambda s: s, state)
    return verified._replace(step_count=state.step_count)  # Unbatched under `vmap`.

  def should_continue(state: _State) -> Bool[Array, ""]:
    is_running = state.step_count < total_steps
    if stop_at_success:
      is_running &= ~state.best.succeeded
    if patience is not None:
      is_running &= state.step_count - state.progress.last_step <= patience
    return is_running

  failure, zero = Found(points, jnp.float32(jnp.inf)), jnp.float32(0)
  progress = _Progress(jnp.full(2, jnp.inf, jnp.float32), jnp.int32(0))
  position = stepper.init_position(start)
  linearization = Linearization.create_empty(points) if reuse.is_linearized else None
  state = _State(
    jnp.int32(0),
    position,
    points,
    failure,
    zero,
    failure,
    zero,
    progress,
    linearization,
  )
  state = mark_varying_like(points, state)
  state = jax.lax.while_loop(should_continue, run_check_interval, state)
  failure = failure._replace(points=state.latest_cloud)
  return select_tree(state.best.succeeded, state.best, failure)


def shift_points(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  objective: Objective,
  optimizer: optax.GradientTransformation,
  steps: int,
  epsilon: ScalarLike | None,
  noise: ScalarLike = START_NOISE,
  draw: Callable[..., Cloud] = jax.random.normal,
  constrain: Callable[[Cloud], Cloud] = lambda perturbation: perturbation,
  stop_at_success: bool = False,
) -> Found:
  """Runs `descend` on a displacement per point, with an `objective` of the cloud.

  The perturbation starts as `noise * draw(key, shape, dtype)`. After each step it is
  passed through `constrain`, and then each displacement is clipped to `epsilon`.
  """
  noise_key, key = jax.random.split(key)
  return descend(
    model,
    goal,
    points,
    key,
    start=noise * draw(noise_key, points.shape, points.dtype),
    objective=lambda perturbation, key: objective(points + perturbation, key),
    optimizer=optimizer,
    steps=steps,
    project=lambda params: constraints.clip_moves(constrain(params), epsilon),
    stop_at_success=stop_at_success,
  )


def scale_to_norm(
  length: ScalarLike, axis: int | None = None
) -> optax.GradientTransformation:
  """Returns an optimizer whose steps have norm `length`; per point with `axis=-1`."""
  return optax.stateless(
    lambda gradient, _: -normalize(jnp.asarray(gradient), axis) * length
  )


def _ignore_search(
  objective: Objective, params: Any, key: PRNGKeyArray, search: Search
) -> tuple[Float[Array, ""], Iterate]:
  return objective(params, key)
