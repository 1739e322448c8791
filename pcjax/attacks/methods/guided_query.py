"""A query attack that moves points of large surrogate gradient off the surface."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.attacks import (
  greedy_search,
  surrogates,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  MaybeCount,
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
from pcjax.geometry import distances, linalg
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label

_SUPPRESSION_RADIUS = 0.8  # In units of `epsilon`.
_SUPPRESSION_FACTOR = 0.1


@define_query_attack(
  AttackSpec("query", "move_all", "pcjax", access="scores", assets=("surrogate",))
)
def guided_query(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  surrogate: Surrogate,
  target: Target = None,
  epsilon: Scalar = 0.3,
  max_queries: MaybeCount = None,
  queries_per_step: QueriesPerStep = 4,
) -> QueryResult:
  """Moves one point per query by `epsilon`, away from the surface.

  Args:
    max_queries: By default 2 N + 2, for both signs of each point's move.
  """
  goal = Goal(label, target)
  gradient_key, key = jax.random.split(key)
  descent = surrogates.compute_descent_direction(
    surrogate, model, goal, points, gradient_key
  )
  moves = epsilon * linalg.normalize(descent, -1)
  forward, backward = (
    distances.compute_nearest_distances(points + sign * moves, points)
    for sign in (1, -1)
  )
  moves = jnp.where((forward >= backward)[:, None], moves, -moves)
  scores = linalg.safe_norm(descent, -1) * jnp.maximum(forward, backward)
  indices = rank_destinations(points + moves, scores, _SUPPRESSION_RADIUS * epsilon)
  strategy = greedy_search.build_direction_strategy(
    points,
    jnp.tile(indices, 2),
    jnp.concatenate([moves[indices], -moves[indices]]),
    epsilon,
    try_opposite=False,
  )
  max_queries = greedy_search.resolve_max_queries(max_queries, len(points))
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)


def rank_destinations(
  destinations: Cloud, scores: Float[Array, " n"], radius: ScalarLike
) -> Int[Array, " n"]:
  """Returns the indices by descending score, with soft non-maximum suppression.

  A second point within `radius` of a destination would activate the same features.
  """

  def select_next(scores: Float[Array, " n"], _: None) -> tuple[Array, Array]:
    index = scores.argmax()
    is_near = linalg.safe_norm(destinations - destinations[index], -1) <= radius
    return (scores + is_near * jnp.log(_SUPPRESSION_FACTOR)).at[index].set(
      -jnp.inf
    ), index

  log_scores = jnp.log(jnp.maximum(scores, jnp.finfo(scores.dtype).tiny))
  return jax.lax.scan(select_next, log_scores, length=len(scores))[1]
