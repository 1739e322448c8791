"""Worst-case rotation: a quasi-random grid, and then a local search."""

from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcjax.attacks import (
  constraints,
)
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import select_tree
from pcjax.attacks.options import (
  Budget,
  Count,
  QueriesPerStep,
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
from pcjax.geometry import linalg
from pcjax.models.classifier import Classifier
from pcjax.options import NumberRule
from pcjax.types import Cloud, Label

Degrees = Annotated[
  float | jax.Array, NumberRule("an angle from 0 to 180", maximum=180)
]

_GRID_FRACTION = 0.5  # Of the queries.
_LOCAL_SCALES = 0.4, 0.05  # The first and last, relative to the maximum angle.
# Roberts's additive recurrence, of which every prefix covers the unit cube evenly.
_INCREMENTS = np.float32(1.2207440846 ** -np.arange(1, 4))


class _State(NamedTuple):
  vector: Float[
    Array, " 3"
  ]  # The best axis, times its angle as a fraction of the limit.
  margin: Float[Array, ""]


@define_query_attack(AttackSpec("query", "rotate", "pcjax", access="labels"))
def rotation(
  model: Classifier,
  points: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  target: Target = None,
  max_angle: Degrees = 30.0,
  axis: Literal["any", "up"] = "any",
  epsilon: Budget = None,
  max_queries: Count = 258,
  queries_per_step: QueriesPerStep = 8,
) -> QueryResult:
  """Rotates the cloud about its centroid, until it is misclassified.

  Args:
    max_angle: The maximum angle, in degrees. `epsilon` may reduce it.
    axis: `up` restricts the rotation to the vertical axis.
  """
  offsets = points - points.mean(0)
  is_free_axis = np.array([axis == "any", True, axis == "any"])

  def rotate_cloud(vector: Float[Array, " 3"]) -> Cloud:
    unit_axis, angle = linalg.normalize(vector), jnp.deg2rad(max_angle)
    radial = offsets - constraints.along(offsets, unit_axis)
    if epsilon is not None:  # A point at the distance r moves by 2 r sin(angle / 2).
      sine = epsilon / (2 * linalg.safe_norm(radial, -1).max())
      angle = jnp.minimum(angle, 2 * jnp.arcsin(jnp.where(sine < 1, sine, 1)))
    angle *= linalg.safe_norm(vector)
    tangential = jnp.cross(unit_axis, offsets)
    return points + jnp.sin(angle) * tangential - 2 * jnp.sin(angle / 2) ** 2 * radial

  def propose_batch(state: _State, step: Step) -> Proposal:
    grid = _compute_grid(step.index * step.size + jnp.arange(step.size), axis)
    first, last = _LOCAL_SCALES
    progress = (step.progress - _GRID_FRACTION) / (1 - _GRID_FRACTION)
    noise = jax.random.normal(step.key, (step.size, 3)) * is_free_axis
    local = state.vector + first * (last / first) ** progress * noise
    # Labels alone do not rank the failures, so then the grid takes all queries.
    is_local = (progress >= 0) & state.vector.any()
    vectors = jnp.where(is_local, constraints.clip_moves(local, 1), grid)

    def update_state(responses: Responses) -> _State:
      best = _State(vectors[responses.margins.argmin()], responses.margins.min())
      return select_tree(best.margin < state.margin, best, state)

    return Proposal(jax.vmap(rotate_cloud)(vectors), update_state)

  strategy = Strategy(
    lambda margin, _: _State(jnp.zeros(3, points.dtype), margin), propose_batch
  )
  goal = Goal(label, target)
  return run_queries(model, goal, points, key, strategy, max_queries, queries_per_step)


def _compute_grid(indices: Int[Array, " b"], axis: str) -> Float[Array, "b 3"]:
  """Returns vectors in the unit ball. Half are on its surface, like most optima."""
  first, second, third = ((0.5 + indices[:, None] * _INCREMENTS) % 1).T
  heights, longitudes = 2 * first - 1, 2 * jnp.pi * second
  if axis == "up":
    signs = jnp.where(indices % 2, -1, 1)
    lengths = 1 - (indices // 2 * (5**0.5 - 1) / 2) % 1
    return (signs * lengths)[:, None] * jnp.array([0, 1, 0])
  widths = jnp.sqrt(1 - heights**2)
  axes = [widths * jnp.cos(longitudes), heights, widths * jnp.sin(longitudes)]
  return jnp.stack(axes, -1) * jnp.cbrt(jnp.minimum(2 * third, 1))[:, None]
