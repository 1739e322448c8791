"""Carlini and Wagner's attack on point positions, shared by 3D-Adv and SCP."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.attacks import constraints, losses
from pcjax.attacks.binary_search import SearchState, bisect_constant
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.incremental import Search
from pcjax.attacks.optimization import START_NOISE, Found, Iterate, descend
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.reuse import Reuse
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

# The factors on the refresh interval per failed round, before and after a success.
# Before it, a false failure would enlarge the subset.
_REFRESH_FACTORS = (0.2, 0.5)


def run_carlini_wagner(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  indices: Int[Array, " m"] | None = None,
  count_active: Callable[[Int[Array, ""]], ScalarLike] | None = None,
  compute_distance: Callable[[Cloud], Float[Array, ""]],
  optimizer: optax.GradientTransformation,
  rounds: int,
  steps: int,
  confidence: ScalarLike,
  epsilon: ScalarLike | None,
  reuse: Reuse,
  patience: int | None = None,
) -> FinalCloud:
  """Finds the adversarial cloud of minimum distance, with a search on its weight.

  With `indices`, only the first `count_active(failure_count)` of those points move,
  where `failure_count` is the number of rounds that failed before the first success.
  """
  point_count = len(points if indices is None else indices)

  def run_round(state: SearchState, key: PRNGKeyArray) -> Found:
    is_active = jnp.arange(point_count)[:, None] < (
      point_count if count_active is None else count_active(state.failure_count)
    )

    def compute_loss(
      perturbation: Array, key: PRNGKeyArray, search: Search
    ) -> tuple[Array, Iterate]:
      if indices is None:
        cloud = points + perturbation
      else:
        cloud = points.at[indices].add(perturbation, unique_indices=True)
      logits, distance = search(cloud, key), compute_distance(cloud)
      loss = losses.margin(logits, goal, confidence) + state.constant * distance
      return loss, Iterate(cloud, logits, distance)

    def project_perturbation(perturbation: Array) -> Array:
      return constraints.clip_moves(jnp.where(is_active, perturbation, 0), epsilon)

    noise_key, key = jax.random.split(key)
    return descend(
      model,
      goal,
      points,
      key,
      start=START_NOISE * jax.random.normal(noise_key, (point_count, 3), points.dtype),
      objective=compute_loss,
      optimizer=optimizer,
      steps=steps,
      patience=patience,
      max_score=state.best.score,  # A worse success has the effect of a failure.
      reuse=_shorten_refresh_interval(reuse, state),
      project=project_perturbation,
    )

  key, prediction_key = jax.random.split(key)
  best = bisect_constant(model, goal, points, key, run_round, rounds)
  return FinalCloud(best.points, prediction_key)


def _shorten_refresh_interval(reuse: Reuse, state: SearchState) -> Reuse:
  """Refreshes more often after a failure, when more points move than are recomputed."""
  if reuse.refresh_interval is None:
    return reuse
  before, after = _REFRESH_FACTORS
  factor = jnp.where(state.best.succeeded, after, before)
  interval = reuse.refresh_interval * factor**state.failure_count
  return reuse._replace(refresh_interval=jnp.ceil(interval).astype(jnp.int32))
