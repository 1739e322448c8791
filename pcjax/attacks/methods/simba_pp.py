"""SimBA++: SimBA on coordinates that are sampled by a surrogate's gradient."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pcjax.attacks import (
  greedy_search,
  surrogates,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Budget,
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
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label

_MIN_WEIGHT = 1e-12  # Without a gradient, the coordinates are sampled uniformly.


@define_query_attack(
  AttackSpec("query", "move_all", "published", access="scores", assets=("surrogate",))
)
def simba_pp(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  surrogate: Surrogate,
  target: Target = None,
  epsilon: Budget = None,
  step_size: Scalar = 0.32,
  step_noise: Scalar = 0.1,
  max_queries: MaybeCount = None,
  queries_per_step: QueriesPerStep = 4,
) -> QueryResult:
  """SimBA++ (Yang et al., 2020), in the form that SI-Adv compares with.

  Args:
    step_size: The mean change of a coordinate.
    step_noise: Its standard deviation.
    max_queries: By default 6 N + 2.
  """
  goal = Goal(label, target)
  gradient_key, order_key, noise_key, key = jax.random.split(key, 4)
  descent = surrogates.compute_descent_direction(
    surrogate, model, goal, points, gradient_key
  )
  weights = abs(descent).ravel() + _MIN_WEIGHT
  coordinates = jax.random.choice(order_key, points.size, (points.size,), p=weights)
  indices, axes = jnp.divmod(coordinates, 3)
  lengths = step_size + step_noise * jax.random.normal(noise_key, (points.size, 1))
  strategy = greedy_search.build_direction_strategy(
    points, indices, lengths * jax.nn.one_hot(axes, 3), epsilon
  )
  max_queries = greedy_search.resolve_max_queries(max_queries, points.size)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)
