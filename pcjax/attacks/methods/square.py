"""Square Attack for point clouds: random search over displaced patches."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pcjax.attacks import (
  constraints,
  greedy_search,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Count,
  QueriesPerStep,
  Scalar,
  Target,
)
from pcjax.attacks.queries import (
  Step,
  define_query_attack,
  run_queries,
)
from pcjax.attacks.result import QueryResult
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import local_surface
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Clouds, Label

_INITIAL_PATCH_FRACTION = 1 / 8
_MIN_PATCH_FRACTION = 1 / 256
_HALVING_QUERIES = (
  100  # The patch size is inversely proportional to 1 + queries / this.
)


@define_query_attack(AttackSpec("query", "move_all", "pcjax", access="scores"))
def square(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  target: Target = None,
  epsilon: Scalar = 0.05,
  norm: constraints.Norm = "l2",
  max_queries: Count = 5000,
  queries_per_step: QueriesPerStep = 8,
) -> QueryResult:
  """After Square Attack (Andriushchenko et al., 2020): moves patches by `epsilon`."""
  normals = local_surface.normals(points, approximate=True)

  def displace_patch(moves: Cloud, key: PRNGKeyArray, fraction: Array) -> Cloud:
    center_key, direction_key = jax.random.split(key)
    center = points[jax.random.randint(center_key, (), 0, len(points))]
    squared_distances = ((points - center) ** 2).sum(-1)
    size = jnp.maximum(jnp.round(fraction * len(points)), 1).astype(int)
    is_inside = squared_distances <= jnp.sort(squared_distances)[size - 1]
    direction, (switch, *_) = jax.random.normal(direction_key, (2, 3), points.dtype)
    # Half of the patches are translated, and half move along their normals.
    field = jnp.where(switch > 0, direction, constraints.along(direction, normals))
    displacements = epsilon * constraints.compute_unit_steps(field, norm)
    return jnp.where(is_inside[:, None], displacements, moves)

  def mutate_patches(moves: Cloud, _: Array, step: Step) -> Clouds:
    decay = 1 + step.index * step.size / _HALVING_QUERIES
    fraction = jnp.maximum(_INITIAL_PATCH_FRACTION / decay, _MIN_PATCH_FRACTION)
    keys = jax.random.split(step.key, step.size)
    return jax.vmap(lambda key: displace_patch(moves, key, fraction))(keys)

  strategy = greedy_search.build_greedy_strategy(points, mutate_patches)
  goal = Goal(label, target)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)
