"""RandOcc: removal of random points."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.eot import compute_exact_margin
from pcjax.attacks.options import Count
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry.masking import refill
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud


@define_attack(AttackSpec("sparse", "remove", "published", access="labels"))
def rand_occ(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  max_points: Count = 765,
  points_per_step: Count = 5,
  to_origin: bool = False,
) -> FinalCloud:
  """RandOcc (Wicker and Kwiatkowska, 2019): removes random points until a success.

  Args:
    max_points: The maximum number of removed points. One point always remains.
    points_per_step: The number removed between two evaluations of the model.
    to_origin: Move the points to the origin instead, as the public code does.
  """
  max_count = min(max_points, len(points) - 1)
  order_key, search_key, prediction_key = jax.random.split(key, 3)
  removal_order = jax.random.permutation(order_key, len(points))

  def occlude_points(count: Int[Array, ""]) -> Cloud:
    mask = removal_order >= count
    return jnp.where(mask[:, None], points, 0) if to_origin else refill(points, mask)

  def should_continue(count: Int[Array, ""]) -> Bool[Array, ""]:
    margin = compute_exact_margin(model, goal, occlude_points(count), search_key)
    return (count < max_count) & (margin >= -goal.safety_margin)

  count = jax.lax.while_loop(
    should_continue,
    lambda count: jnp.minimum(count + points_per_step, max_count),
    mark_varying_like(points, jnp.int32(0)),
  )
  if to_origin:
    return FinalCloud(occlude_points(count), prediction_key)
  return FinalCloud(points, prediction_key, removal_order >= count)
