"""SPSA: PGD on a gradient that is estimated from pairs of queries."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import (
  constraints,
  losses,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Count,
  MaybeScalar,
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
from pcjax.attacks.result import QueryResult
from pcjax.attacks.spec import AttackSpec
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Clouds, Label

_STEPS_PER_EPSILON = 10


@define_query_attack(AttackSpec("query", "move_all", "published", access="scores"))
def spsa(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  target: Target = None,
  epsilon: Scalar = 0.05,
  norm: constraints.Norm = "l2",
  step_size: MaybeScalar = None,
  max_queries: Count = 25_802,
  queries_per_step: ProbeCount = 129,
) -> QueryResult:
  """SPSA (Uesato et al., 2018), with 200 steps of 64 pairs as in Sun et al. (2021).

  Args:
    step_size: The length of each point's step; by default `epsilon` / 10.
    queries_per_step: The iterate, and pairs of probes at +-`epsilon` from it in each
      coordinate. Probes may exceed the budget, and are never returned.
  """
  goal = Goal(label, target)
  start_key, key = jax.random.split(key)
  length = epsilon / _STEPS_PER_EPSILON if step_size is None else step_size

  def init_moves(*_: Any) -> Cloud:
    noise = jax.random.uniform(start_key, points.shape, points.dtype, minval=-1)
    return constraints.project_moves(epsilon * noise, epsilon, norm)

  def propose_batch(moves: Cloud, step: Step) -> Proposal:
    shape = (step.size - 1) // 2, *points.shape
    signs = jax.random.rademacher(step.key, shape, points.dtype)
    offsets = jnp.concatenate([jnp.zeros_like(moves)[None], signs, -signs])

    def update_moves(responses: Responses) -> Cloud:
      values = jax.vmap(lambda logits: losses.odds(logits, goal))(responses.logits)
      gradient = estimate_gradient(values[1:], signs)
      unit_steps = constraints.compute_unit_steps(gradient, norm)
      return constraints.project_moves(moves - length * unit_steps, epsilon, norm)

    is_iterate = jnp.arange(len(offsets)) == 0
    return Proposal(points + moves + epsilon * offsets, update_moves, is_iterate)

  strategy = Strategy(init_moves, propose_batch)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)


def estimate_gradient(values: Float[Array, " 2*b"], signs: Clouds) -> Cloud:
  """Returns a multiple of the gradient, given values at `signs`, then `-signs`."""
  differences = values[: len(signs)] - values[len(signs) :]
  return jnp.tensordot(jnp.where(jnp.isfinite(differences), differences, 0), signs, 1)
