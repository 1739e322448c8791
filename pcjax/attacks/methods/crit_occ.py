"""CritOcc: iterative removal of the points that determine the global max pooling."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcjax.attacks import losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion, Goal
from pcjax.attacks.eot import compute_exact_margin, sample_logits
from pcjax.attacks.incremental import is_incremental, prepare_removal_search
from pcjax.attacks.optimization import select_tree
from pcjax.attacks.options import Count
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.saliency import compute_removal_gradient
from pcjax.attacks.spec import AttackSpec
from pcjax.errors import InputError
from pcjax.geometry import linalg, local_surface
from pcjax.geometry.masking import refill
from pcjax.kernels import argmax
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud, Mask

_FALLBACK_POINT_COUNT = 256
_REFRESH_INTERVAL = 8  # In removed points, which deplete the cache's shortlists.


class _Occlusion(NamedTuple):
  removal_order: Int[Array, " n"]  # From 1; 0 for a point that remains.
  odds: Float[Array, ""]
  is_adversarial: Bool[Array, ""]

  @property
  def mask(self) -> Mask:
    return self.removal_order == 0

  @property
  def removed_count(self) -> Int[Array, ""]:
    return self.removal_order.max()


_Evaluation = Callable[[Int[Array, " n"]], _Occlusion]


@define_attack(AttackSpec("sparse", "remove", "published"))
def crit_occ(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  max_points: Count = 200,
  restore: bool = True,
) -> FinalCloud:
  """CritOcc (Wicker and Kwiatkowska, 2019): removes critical points until a success.

  The most isolated are tried first, and one is removed if that lowers the confidence.

  Args:
    max_points: The maximum number of removed points. One point always remains.
    restore: After a success, restore each point whose removal is not needed.
  """
  max_count = min(max_points, len(points) - 1)
  key, prediction_key = jax.random.split(key)
  spacings = local_surface.find_outliers(points, 1, 0)[1]

  def verify_state(state: _Occlusion) -> _Occlusion:
    margin = compute_exact_margin(model, goal, refill(points, state.mask), key)
    return state._replace(is_adversarial=margin < -goal.safety_margin)

  def prepare_evaluation(reference: _Occlusion) -> _Evaluation:
    search = prepare_removal_search(model, points, reference.mask)

    def evaluate_removal(order: Int[Array, " n"]) -> _Occlusion:
      if model.draws > 1:  # A search would select removals for its own draws.
        logits = sample_logits(model, refill(points, order == 0), key)
      else:
        logits = search(order == 0, key)[None]
      odds = jax.vmap(losses.odds, (0, None))(logits, goal).mean(dtype=jnp.float32)
      is_adversarial = jax.vmap(goal.margin)(logits).max() < -goal.safety_margin
      return _Occlusion(order, odds, is_adversarial)

    return evaluate_removal

  def confirm_success(trial: _Occlusion) -> _Occlusion:
    return jax.lax.cond(trial.is_adversarial, verify_state, lambda state: state, trial)

  def can_continue(state: _Occlusion) -> Bool[Array, ""]:
    return ~state.is_adversarial & (state.removed_count < max_count)

  def has_candidates(carry: tuple[_Occlusion, Mask]) -> Bool[Array, ""]:
    return can_continue(carry[0]) & carry[1].any()

  def run_refresh_interval(carry: tuple[_Occlusion, Mask]) -> tuple[_Occlusion, Mask]:
    state, is_pending = carry
    evaluate_removal = prepare_evaluation(state)
    end = state.removed_count + (
      _REFRESH_INTERVAL if is_incremental(model) else max_count
    )

    def try_removal(carry: tuple[_Occlusion, Mask]) -> tuple[_Occlusion, Mask]:
      state, is_pending = carry
      index = jnp.where(is_pending, spacings, -1).argmax()
      order = state.removal_order.at[index].set(state.removed_count + 1)
      trial = confirm_success(evaluate_removal(order))
      is_better = trial.is_adversarial | (trial.odds <= state.odds)
      return select_tree(is_better, trial, state), is_pending.at[index].set(False)

    state = state._replace(odds=evaluate_removal(state.removal_order).odds)
    return jax.lax.while_loop(
      lambda carry: has_candidates(carry) & (carry[0].removed_count < end),
      try_removal,
      (state, is_pending),
    )

  def run_sweep(carry: tuple[_Occlusion, Array]) -> tuple[_Occlusion, Array]:
    previous = carry[0]
    is_pending = find_critical_points(model, goal, points, previous.mask, key)
    state, _ = jax.lax.while_loop(
      has_candidates, run_refresh_interval, (previous, is_pending)
    )
    return state, state.removed_count > previous.removed_count

  def try_restoring(rank: Int[Array, ""], state: _Occlusion) -> _Occlusion:
    order = jnp.where(state.removal_order == rank, 0, state.removal_order)
    trial = verify_state(state._replace(removal_order=order))
    return select_tree(trial.is_adversarial, trial, state)

  clean = _Occlusion(
    jnp.zeros(len(points), jnp.int32), jnp.float32(0), jnp.array(False)
  )
  start = mark_varying_like(points, (verify_state(clean), jnp.array(True)))
  state, _ = jax.lax.while_loop(
    lambda carry: can_continue(carry[0]) & carry[1], run_sweep, start
  )
  if restore:
    stop = jnp.where(state.is_adversarial, state.removed_count, 0)
    state = jax.lax.fori_loop(jnp.ones_like(stop), stop, try_restoring, state)
  return FinalCloud(points, prediction_key, state.mask)


def find_critical_points(
  model: Classifier, goal: Criterion, points: Cloud, mask: Mask, key: PRNGKeyArray
) -> Mask:
  """Returns the points in `mask` that attain a channel's global maximum.

  A network that pools patches has none, so the 256 of largest gradient are used.
  """
  if "pointwise" in model.feature_shapes(points):
    channels = model.inner(refill(points, mask), key)["pointwise"]
    if channels.ndim != 2 or len(channels) != len(points):
      shape = list(channels.shape)
      raise InputError(f"The feature 'pointwise' must be [N, C], not {shape}.")
    channels = jnp.where(mask[:, None], channels, -jnp.inf)
    indices = argmax.argmax_rows(channels, approximate=False)
  else:
    if model.features is None:
      warnings.warn(
        "This model exposes no inner features, so crit_occ uses the points of largest "
        "gradient as critical points; see as_classifier(features=...).",
        stacklevel=1,
      )
    gradient = compute_removal_gradient(model, goal.margin, points, mask, key)
    norms = jnp.where(mask, linalg.safe_norm(gradient, -1), -1)
    indices = jax.lax.top_k(norms, min(_FALLBACK_POINT_COUNT, len(points)))[1]
  return mask & jnp.zeros_like(mask).at[indices].set(True)
