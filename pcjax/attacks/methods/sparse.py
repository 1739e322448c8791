"""pcjax's own sparse attack, with a dynamic support and an adaptive radius."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.incremental import Search, is_incremental
from pcjax.attacks.optimization import Found, Iterate, descend, select_tree
from pcjax.attacks.options import Budget, Count, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.reuse import Reuse
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry.linalg import compute_radius, normalize, safe_norm
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud

DEFAULT_STEPS, INITIAL_SUPPORT_FACTOR = 250, 16
_PRUNING_FRACTION = 0.25  # The fraction of the steps that prunes the support.
_MOMENTUM_DECAY = 0.5
_IMPORTANCE_DECAY = 0.85
INCREMENTAL, _FULL_PASSES = Reuse(refresh_interval=25), Reuse()

_INITIAL_RADIUS = 0.12  # Relative to the cloud's radius.
_RADIUS_RATES = (0.08, 0.005)  # The radius's first and last relative change per step.
_INITIAL_GROWTH_BONUS = 0.03  # Added to its growth rate until the first success.
# The factor on the growth rate afterwards. Networks that resample neighbors and centers
# have noisy logits, and slow growth leaves time for a rare success at a small radius.
_GROWTH_DAMPING = 0.4
_RADIUS_BOUND_GROWTH = 1.001  # Above 1, since `model.exact` may reject a success.
_SHRINK_MARGIN = 0.02  # The margin, in normalized logits, at which the radius shrinks.
_MEAN_SQUARE_FRACTION = 0.25  # The mean squared displacement over the squared radius.


class _StepSchedule(NamedTuple):
  step_sizes: tuple[float, float]  # The first and the last, relative to the radius.
  damping: (
    float  # A point with this fraction of the largest momentum takes a half step.
  )


_MINIMUM_NORM = _StepSchedule((0.9, 0.02), 1.0)
_FIXED_BUDGET = _StepSchedule((1.0, 0.03), 0.01)


class _Params(NamedTuple):
  perturbation: Cloud
  radius: Float[Array, ""]


class _State(NamedTuple):
  step_count: Int[Array, ""]
  momentum: Cloud
  importance: Float[Array, " n"]
  radius_bound: Float[Array, ""]  # About the smallest radius that has succeeded.


@define_attack(AttackSpec("sparse", "move_some", "pcjax"), normalized_logits=True)
def sparse(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  max_points: Count = 16,
  fewest: bool = False,
  steps: Steps = DEFAULT_STEPS,
) -> FinalCloud:
  """pcjax's own sparse attack: moves at most `max_points` points by a minimum distance.

  Each step moves the points of largest recent gradient, within a radius that shrinks
  while the cloud is adversarial and grows otherwise, as in DDN (Rony et al., 2019) and
  FMN (Pintor et al., 2021).

  Args:
    fewest: First bisect for the minimum point count that succeeds within `epsilon`.
  """
  count_key, search_key, prediction_key = jax.random.split(key, 3)
  count: ScalarLike = min(max_points, len(points))
  options: dict[str, Any] = {
    # Beyond twice the cloud's radius, a point would not be part of the object.
    "max_displacement": 2 * compute_radius(points) if epsilon is None else epsilon,
    "support_factor": INITIAL_SUPPORT_FACTOR,
    "steps": steps,
  }
  if fewest:
    count, fallback = _find_min_count(model, goal, points, count_key, count, **options)
  options |= {"max_points": count, "minimize_distortion": True}
  best = _search_with_retry(model, goal, points, search_key, **options)
  if fewest:
    best = select_tree(best.succeeded | ~fallback.succeeded, best, fallback)
  return FinalCloud(best.points, prediction_key)


def search_sparse_perturbation(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  max_points: ScalarLike,
  max_displacement: ScalarLike,
  steps: int,
  minimize_distortion: bool,
  support_factor: ScalarLike,
  reuse: Reuse = _FULL_PASSES,
) -> Found:
  """Moves at most `max_points` points by `max_displacement`; both may be traced.

  Without `minimize_distortion`, it uses the full budget and stops at its first success.
  Initially `support_factor` times as many points move, and the least important are
  pruned. `model` must come from `normalize_logits`.
  `reuse` is as for `descend`.
  """
  schedule = _MINIMUM_NORM if minimize_distortion else _FIXED_BUDGET

  def compute_loss(
    params: _Params, key: PRNGKeyArray, search: Search
  ) -> tuple[Array, Iterate]:
    cloud = points + params.perturbation
    logits, squared_norms = search(cloud, key), (params.perturbation**2).sum(-1)
    # Upper bounds on HD and CD, in the proportion of SCP's distance.
    distortion = squared_norms.max() + 100 * squared_norms.mean()
    score = jnp.where((squared_norms > 0).sum() <= max_points, distortion, jnp.inf)
    # The radius's gradient tells `update_params` whether the cloud is adversarial.
    indicator = params.radius * (goal.margin(logits) < -_SHRINK_MARGIN)
    return losses.odds(logits, goal) + indicator, Iterate(cloud, logits, score)

  def init_state(params: Any) -> _State:
    zeros = jnp.zeros_like(params.perturbation)
    return _State(jnp.int32(0), zeros, zeros[:, 0], jnp.float32(jnp.inf))

  def update_params(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
    progress = (state.step_count + 1) / max(steps, 1)
    exponent = jnp.maximum(1 - progress / _PRUNING_FRACTION, 0)
    support_size = jnp.floor(max_points * support_factor**exponent).astype(jnp.int32)
    is_adversarial = gradient.radius == 1  # In every draw.
    radius, rate = params.radius, _anneal_value(_RADIUS_RATES, progress)
    is_sparse = params.perturbation.any(-1).sum() <= max_points
    is_feasible = is_adversarial & is_sparse
    bound = jnp.where(is_feasible, radius, _RADIUS_BOUND_GROWTH * state.radius_bound)
    if minimize_distortion:
      has_succeeded, damped_rate = bound < jnp.inf, _GROWTH_DAMPING * rate
      initial_rate = rate + _INITIAL_GROWTH_BONUS * is_sparse
      growth_rate = jnp.where(has_succeeded, damped_rate, initial_rate)
      radius *= 1 + jnp.where(is_adversarial, -rate, growth_rate)
      radius = jnp.minimum(radius, jnp.minimum(bound, max_displacement))

    momentum = _MOMENTUM_DECAY * state.momentum + normalize(gradient.perturbation)
    norms = safe_norm(momentum, -1)
    importance = _IMPORTANCE_DECAY * state.importance + norms
    directions = momentum / (norms + schedule.damping * norms.max() + 1e-30)[:, None]
    step_size = _anneal_value(schedule.step_sizes, progress) * radius
    perturbation = params.perturbation - step_size * directions
    ranks, empty_mask = jnp.arange(len(points)), jnp.zeros(len(points), bool)
    support = empty_mask.at[(-importance).argsort()].set(ranks < support_size)
    perturbation = constraints.clip_moves(perturbation * support[:, None], radius)
    if minimize_distortion:
      max_norm = radius * jnp.sqrt(_MEAN_SQUARE_FRACTION * support_size)
      max_norm = jnp.where(radius < max_displacement, max_norm, jnp.inf)
      perturbation = constraints.clip_norm(perturbation, max_norm)
    updates = _Params(perturbation - params.perturbation, radius - params.radius)
    return updates, _State(state.step_count + 1, momentum, importance, bound)

  radius = max_displacement
  if minimize_distortion:
    radius = jnp.minimum(_INITIAL_RADIUS * compute_radius(points), max_displacement)
  return descend(
    model,
    goal,
    points,
    key,
    start=_Params(jnp.zeros_like(points), jnp.asarray(radius, points.dtype)),
    objective=compute_loss,
    optimizer=optax.GradientTransformation(init_state, update_params),
    steps=steps,
    stop_at_success=not minimize_distortion,
    reuse=reuse,
  )


def _search_with_retry(
  model: Classifier, goal: Goal, points: Cloud, key: PRNGKeyArray, **options: Any
) -> Found:
  """Searches incrementally, and repeats a failed search with full passes.

  A false success of the incremental form can bound the radius too low.
  """
  best = search_sparse_perturbation(
    model, goal, points, key, reuse=INCREMENTAL, **options
  )
  if not is_incremental(model):
    return best

  def retry_search(state: tuple[Array, Found]) -> tuple[Array, Found]:
    # Without the barrier, XLA would hoist the search out of the loop and always run it.
    has_failed, cloud = jax.lax.optimization_barrier((state[0], points))
    return ~has_failed, search_sparse_perturbation(model, goal, cloud, key, **options)

  # Under `vmap`, a `cond` would retry even if every cloud succeeded.
  state = mark_varying_like(points, (~best.succeeded, best))
  return jax.lax.while_loop(lambda state: state[0], retry_search, state)[1]


def _anneal_value(values: tuple[float, float], progress: Float[Array, ""]) -> Array:
  """Interpolates from `values[0]` to `values[1]` on a cosine schedule."""
  return values[1] + (values[0] - values[1]) * jnp.cos(jnp.pi / 2 * progress) ** 2


def _find_min_count(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  max_count: ScalarLike,
  **options: Any,
) -> tuple[Int[Array, ""], Found]:
  """Returns the minimum successful count and its cloud, or else `max_count`."""

  def bisect_counts(state: tuple[Array, Array, Found]) -> tuple[Array, Array, Found]:
    low, high, best = state  # `low` points fail, and `high` points succeed.
    # The geometric mean, since most clouds need few points.
    count = jnp.sqrt(jnp.maximum(low, 0.5) * high).astype(jnp.int32)
    count = jnp.clip(count, low + 1, high - 1)
    budget: dict[str, Any] = {"max_points": count, "minimize_distortion": False}
    trial_key = jax.random.fold_in(key, count)
    trial = search_sparse_perturbation(
      model, goal, points, trial_key, **budget, **options
    )
    return select_tree(trial.succeeded, (low, count, trial), (count, high, best))

  start = jnp.int32(0), jnp.int32(max_count) + 1, Found(points, jnp.float32(jnp.inf))
  start = mark_varying_like(points, start)
  _, high, best = jax.lax.while_loop(lambda s: s[1] - s[0] > 1, bisect_counts, start)
  return jnp.minimum(high, max_count), best
