"""Natural evolution strategies over smooth deformations."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Count,
  ProbeCount,
  Scalar,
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
from pcjax.geometry import linalg
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label

# Lengths are in units of `epsilon`.
_FREQUENCIES = 5.0, 30.0
_PROBE_SIZE = 0.5
_LEARNING_RATE = 0.35
_MAX_MEAN = (
  3.0  # Beyond the budget, so that noise does not pull points off its boundary.
)
_FINAL_SCALE = 0.2
_DEVIATION_DECAY = 0.9


class _State(NamedTuple):
  mean: Cloud
  deviation: Float[Array, ""]  # Of the margins within a batch, as a moving average.


@define_query_attack(AttackSpec("query", "move_all", "pcjax", access="scores"))
def nes(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  target: Target = None,
  epsilon: Scalar = 0.05,
  norm: constraints.Norm = "l2",
  max_queries: Count = 10_000,
  queries_per_step: ProbeCount = 8,
) -> QueryResult:
  """After NES (Ilyas et al., 2018): estimates the gradient from smooth deformations."""

  def init_state(*_: Any) -> _State:
    return _State(jnp.zeros_like(points), jnp.float32(0))

  def propose_batch(state: _State, step: Step) -> Proposal:
    scale = 1 - (1 - _FINAL_SCALE) * step.progress
    fields = sample_fields(points, step.key, step.size, *_FREQUENCIES)
    moves = constraints.project_moves(
      state.mean + scale * _PROBE_SIZE * fields, 1, norm
    )

    def update_state(responses: Responses) -> _State:
      is_finite = jnp.isfinite(responses.margins)
      differences = responses.margins - responses.margins.mean(where=is_finite)
      differences = jnp.where(is_finite, differences, 0)
      decay = jnp.minimum(_DEVIATION_DECAY, step.index / (step.index + 1))
      deviation = decay * state.deviation + (1 - decay) * linalg.safe_norm(differences)
      weights = differences / jnp.where(deviation > 0, deviation, 1)
      mean = state.mean - scale * _LEARNING_RATE * jnp.tensordot(weights, fields, 1)
      return _State(constraints.project_moves(mean, _MAX_MEAN, norm), deviation)

    return Proposal(points + epsilon * moves, update_state)

  goal, strategy = Goal(label, target), Strategy(init_state, propose_batch)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)
