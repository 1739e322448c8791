"""The kNN attack, which penalizes the outliers that a defense would remove."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.optimization import START_NOISE, minimize
from pcjax.attacks.options import Budget, Normals, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import distances, linalg
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


@define_attack(AttackSpec("transfer", "move_all", "published"))
def knn(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.18,
  steps: Steps = 2500,
  learning_rate: Scalar = 1e-3,
  confidence: Scalar = 15.0,
  chamfer_weight: Scalar = 5.0,
  outlier_weight: Scalar = 3.0,
  normals: Normals = None,
) -> FinalCloud:
  """The kNN attack (Tsai et al., 2020): keeps points near the surface and each other.

  Args:
    confidence: The margin, in logits, at which the hinge loss reaches zero.
    chamfer_weight: The weight, per point, of CD to the clean cloud.
    outlier_weight: The weight, per point, of `losses.outlier_spacing`.
    normals: Outward normals. If they are provided, no point moves inwards.
  """
  noise_key, descent_key, prediction_key = jax.random.split(key, 3)

  def compute_loss(perturbation: Cloud, key: PRNGKeyArray) -> Float[Array, ""]:
    cloud = points + perturbation
    cd = distances.compute_nearest_distances(cloud, points, approximate=True).mean()
    penalty = chamfer_weight * cd + outlier_weight * losses.outlier_spacing(cloud)
    adversarial_loss = losses.margin(model.search(cloud, key), goal, confidence)
    return adversarial_loss + len(points) * penalty

  def project_perturbation(perturbation: Cloud) -> Cloud:
    if normals is not None:
      is_inward = (perturbation * normals).sum(-1, keepdims=True) < 0
      normal_part = constraints.along(perturbation, linalg.normalize(normals, -1))
      perturbation -= jnp.where(is_inward, normal_part, 0)
    return constraints.clip_moves(perturbation, epsilon)

  perturbation = minimize(
    compute_loss,
    descent_key,
    start=START_NOISE * jax.random.normal(noise_key, points.shape, points.dtype),
    optimizer=optax.adam(learning_rate),
    steps=steps,
    project=project_perturbation,
    draws=model.draws,
  )
  return FinalCloud(points + perturbation, prediction_key)
