"""A decision-based attack, which follows the boundary towards the clean cloud."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import (
  constraints,
  options,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import select_tree
from pcjax.attacks.options import (
  Budget,
  Count,
  ProbeCount,
  Target,
)
from pcjax.attacks.queries import (
  Proposal,
  Responses,
  Step,
  Strategy,
  define_query_attack,
  run_queries,
)
from pcjax.attacks.random_fields import sample_fields
from pcjax.attacks.result import QueryResult
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import assignment, linalg
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Clouds, Label

_START_FREQUENCIES = 0.5, 10.0
_START_SIZES = 0.03, 1.0  # Root mean square displacements, in radii of the cloud.
_START_GROWTH = 1.3
_FREQUENCIES = 7.0, 45.0
_PROBE_SIZE = 0.2  # This and the next lengths are relative to the perturbation.
_LEARNING_RATE = 0.35
_FINAL_SCALE = 0.2
_MAX_ANCHOR_RATIO = 1.2
_MIN_STEP_SCALE = 1 / 8
_STEP_SCALE_GROWTH = 1.2
_STEP_SCALE_DECAY = 0.97
_RADIAL_RATES = 0.025, 0.3


class _State(NamedTuple):
  moves: Cloud  # A perturbation near the boundary, or zero before the first success.
  radial_rate: Float[Array, ""]  # The signed logarithm of its last change in scale.
  anchor: Cloud  # The smallest adversarial perturbation, or zero.
  step_scale: Float[Array, ""]  # It decays while `moves` is larger than `anchor`.


@define_query_attack(AttackSpec("query", "move_all", "pcjax", access="labels"))
def boundary(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  target: Target = None,
  epsilon: Budget = None,
  guides: options.Clouds = None,
  max_queries: Count = 2500,
  queries_per_step: ProbeCount = 8,
) -> QueryResult:
  """After HopSkipJump (Chen et al., 2020): needs only the predicted class.

  Args:
    epsilon: With None, the attack uses all queries to minimize the Frobenius norm.
      Otherwise it minimizes the largest displacement, and stops at this value.
    guides: Clouds of other classes, or of `target`, to start from. By default the
      attack starts from random deformations, which reach only some classes.
  """
  radius = linalg.compute_radius(points)
  if guides is not None:
    guides = jax.lax.map(lambda x: x[assignment.match_approximately(points, x)], guides)

  def sample_starts(step: Step, fields: Clouds) -> Clouds:
    min_size, max_size = _START_SIZES
    size = jnp.minimum(min_size * _START_GROWTH**step.index, max_size)
    if guides is None:
      return size * radius * fields
    indices = step.index * step.size + jnp.arange(step.size)
    is_guide = (indices < len(guides))[:, None, None]
    return jnp.where(is_guide, guides[indices] - points, size * radius * fields)

  def measure_moves(moves: Cloud) -> Float[Array, ""]:
    lengths = linalg.safe_norm(moves, -1)
    return lengths.max() if epsilon is not None else jnp.sqrt((lengths**2).mean())

  def propose_batch(state: _State, step: Step) -> Proposal:
    has_started, size = state.moves.any(), measure_moves(state.moves)
    scale = state.step_scale * (1 - (1 - _FINAL_SCALE) * step.progress)
    frequencies = select_tree(has_started, _FREQUENCIES, _START_FREQUENCIES)
    fields = sample_fields(points, step.key, step.size, *frequencies)
    max_length = None if epsilon is None else size
    noise = state.step_scale * _PROBE_SIZE * size * fields
    probes = constraints.clip_moves(state.moves + noise, max_length)
    candidates = jnp.where(has_started, probes, sample_starts(step, fields))
    sizes = jax.vmap(measure_moves)(candidates)

    def update_state(responses: Responses) -> _State:
      is_adversarial = responses.is_adversarial
      smallest = candidates[jnp.where(is_adversarial, sizes, jnp.inf).argmin()]
      signs = jnp.where(is_adversarial, 1.0, -1.0)
      ascent = jnp.tensordot(signs - signs.mean(), fields, 1) / step.size**0.5
      moves = state.moves + scale * _LEARNING_RATE * size * ascent
      rate = _adapt_radial_rate(state.radial_rate, signs.mean())
      moves = constraints.clip_moves(moves, max_length)
      moves *= jnp.exp(rate) * size / measure_moves(moves)
      anchor_size = jnp.where(has_started, measure_moves(state.anchor), jnp.inf)
      has_improved = (is_adversarial & (sizes < anchor_size)).any()
      anchor = jnp.where(has_improved, smallest, state.anchor)
      # The region of a target class is bounded, so growth alone may never re-enter it.
      is_near = measure_moves(moves) < _MAX_ANCHOR_RATIO * anchor_size
      is_inside = has_improved | (size < anchor_size)
      factor = jnp.where(is_inside, _STEP_SCALE_GROWTH, _STEP_SCALE_DECAY)
      step_scale = jnp.where(has_started, factor * state.step_scale, 1)
      return _State(
        jnp.where(has_started & is_near, moves, anchor),
        rate,
        anchor,
        jnp.clip(step_scale, _MIN_STEP_SCALE, 1),
      )

    return Proposal(
      points + candidates, update_state, epsilon is None or sizes <= epsilon
    )

  zeros = jnp.zeros_like(points)
  strategy = Strategy(
    lambda *_: _State(zeros, jnp.float32(0), zeros, jnp.float32(1)),
    propose_batch,
    stop_at_success=epsilon is not None,
  )
  goal = Goal(label, target)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)


def _adapt_radial_rate(rate: Array, mean_sign: Array) -> Array:
  """Returns the next rate, which doubles while all probes stay on the same side."""
  min_rate, max_rate = _RADIAL_RATES
  is_accelerated = (abs(mean_sign) == 1) & (rate * mean_sign < 0)
  magnitude = jnp.where(is_accelerated, 2 * abs(rate), abs(rate) / 2)
  return -mean_sign * jnp.clip(magnitude, min_rate, max_rate)
