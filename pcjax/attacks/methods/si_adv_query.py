"""SI-Adv's query attack: tangent moves, in the order of a surrogate's gradient."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pcjax.attacks import (
  constraints,
  greedy_search,
  surrogates,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Budget,
  MaybeCount,
  Normals,
  QueriesPerStep,
  Scalar,
  Surrogate,
  Target,
)
from pcjax.attacks.queries import (
  define_query_attack,
  run_queries,
)
from pcjax.attacks.result import QueryResult
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import linalg, local_surface
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label

_NORMAL_NEIGHBOR_COUNT = 20


@define_query_attack(
  AttackSpec("query", "move_all", "published", access="scores", assets=("surrogate",))
)
def si_adv_query(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  surrogate: Surrogate,
  target: Target = None,
  epsilon: Budget = None,
  step_size: Scalar = 0.32,
  normals: Normals = None,
  max_queries: MaybeCount = None,
  queries_per_step: QueriesPerStep = 4,
) -> QueryResult:
  """SI-Adv's query attack (Huang et al., 2022): one point per query, along the surface.

  Args:
    step_size: The length of a point's move.
    normals: The cloud's normals, of either sign. By default they are estimated.
    max_queries: By default 2 N + 2, for both signs of each point's move.
  """
  goal = Goal(label, target)
  gradient_key, key = jax.random.split(key)
  descent = surrogates.compute_descent_direction(
    surrogate, model, goal, points, gradient_key
  )
  if normals is None:
    normals = local_surface.normals(points, _NORMAL_NEIGHBOR_COUNT, with_self=True)
  tangents = descent - constraints.along(descent, linalg.normalize(normals, -1))
  indices = jnp.argsort(-linalg.safe_norm(tangents, -1))
  displacements = step_size * linalg.normalize(tangents[indices], -1)
  strategy = greedy_search.build_direction_strategy(
    points, indices, displacements, epsilon
  )
  max_queries = greedy_search.resolve_max_queries(max_queries, len(points))
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)
