"""GeoA3: a geometry-aware attack that preserves the surface's curvature."""

from collections.abc import Callable

import jax
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.binary_search import search_constant
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import Found, Iterate, shift_points
from pcjax.attacks.options import Budget, Count, Normals, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import linalg, local_surface
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


@define_attack(AttackSpec("dense", "move_all", "published"))
def geoa3(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  rounds: Count = 10,
  steps: Steps = 500,
  learning_rate: Scalar = 0.01,
  loss: losses.LossName = "cross_entropy",
  hausdorff_weight: Scalar = 0.1,
  curvature_weight: Scalar = 1.0,
  normals: Normals = None,
) -> FinalCloud:
  """GeoA3 (Wen et al., 2020): the perturbation of minimum CD, HD and curvature change.

  Args:
    rounds: The number of rounds of the doubling search on the regularizer's weight.
    loss: The name of the adversarial loss in `attacks.losses`.
    hausdorff_weight: The weight of HD to the clean cloud, relative to two-way CD.
    curvature_weight: The weight of the curvature error, relative to two-way CD.
    normals: The clean cloud's normals, of either sign. By default they are estimated.
  """
  regularizer = build_regularizer(points, normals, hausdorff_weight, curvature_weight)

  def run_round(constant: Array, failure_count: Array, key: PRNGKeyArray) -> Found:
    def compute_loss(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, Iterate]:
      logits, distance = model.search(cloud, key), regularizer(cloud)
      value = losses.compute_loss_by_name(loss, logits, goal) + constant * distance
      return value, Iterate(cloud, logits, distance)

    return shift_points(
      model,
      goal,
      points,
      key,
      objective=compute_loss,
      optimizer=optax.adam(learning_rate),
      steps=steps,
      epsilon=epsilon,
      noise=1e-3,
    )

  key, prediction_key = jax.random.split(key)
  best = search_constant(
    model, goal, points, key, attempt=run_round, rounds=rounds, limit=None
  )
  return FinalCloud(best.points, prediction_key)


def build_regularizer(
  clean: Cloud, normals: Normals, hausdorff_weight: Scalar, curvature_weight: Scalar
) -> Callable[[Cloud], Float[Array, ""]]:
  """Returns the function that computes GeoA3's distance of a cloud from `clean`."""
  normals = (
    local_surface.normals(clean) if normals is None else linalg.normalize(normals, -1)
  )
  curvatures = local_surface.compute_curvatures(clean, normals, approximate=True)

  def compute_distance(cloud: Cloud) -> Float[Array, ""]:
    curvature_errors = local_surface.compute_curvature_errors(
      cloud, clean, normals, curvatures, approximate=True
    )
    distance = losses.chamfer_sum(cloud, clean, hausdorff_weight)
    return distance + curvature_weight * curvature_errors.mean()

  return compute_distance
