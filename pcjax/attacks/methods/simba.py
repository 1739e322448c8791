"""SimBA: a search along the coordinate axes, in random order."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pcjax.attacks import (
  greedy_search,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Budget,
  MaybeCount,
  QueriesPerStep,
  Scalar,
  Target,
)
from pcjax.attacks.queries import (
  define_query_attack,
  run_queries,
)
from pcjax.attacks.result import QueryResult
from pcjax.attacks.spec import AttackSpec
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label


@define_query_attack(AttackSpec("query", "move_all", "published", access="scores"))
def simba(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  target: Target = None,
  epsilon: Budget = None,
  step_size: Scalar = 0.32,
  max_queries: MaybeCount = None,
  queries_per_step: QueriesPerStep = 8,
) -> QueryResult:
  """SimBA (Guo et al., 2019): changes one coordinate per query.

  Args:
    step_size: The change of a coordinate.
    max_queries: By default 6 N + 2, for both signs of each coordinate.
  """
  order_key, key = jax.random.split(key)
  indices, axes = jnp.divmod(jax.random.permutation(order_key, points.size), 3)
  displacements = step_size * jax.nn.one_hot(axes, 3)
  strategy = greedy_search.build_direction_strategy(
    points, indices, displacements, epsilon
  )
  max_queries = greedy_search.resolve_max_queries(max_queries, points.size)
  goal = Goal(label, target)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)
