"""Penalized descent along the surface normals, shared by PF-Attack and CFG."""

from collections.abc import Callable
from typing import Any, Literal

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import Iterate, shift_points
from pcjax.attacks.result import FinalCloud
from pcjax.geometry import linalg, neighbors
from pcjax.kernels import gather
from pcjax.models.classifier import Classifier
from pcjax.options import Scalar
from pcjax.types import Cloud, Logits

Projection = Literal["own", "reference", "none"]


def descend_along_normals(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  loss: losses.LossName,
  compute_terms: Callable[[Cloud, PRNGKeyArray], tuple[Logits, Float[Array, ""]]],
  penalty_weight: Scalar,
  projection: Projection,
  normals: Cloud,
  **descent_options: Any,
) -> FinalCloud:
  """`compute_terms` returns a cloud's logits, and the penalty that is added to CD."""
  normals = linalg.normalize(normals, -1)

  def compute_loss(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, Iterate]:
    logits, penalty = compute_terms(cloud, key)
    score = losses.chamfer_sum(cloud, points) + penalty
    value = losses.compute_loss_by_name(loss, logits, goal) + penalty_weight * score
    return value, Iterate(cloud, logits, score)

  def project_perturbation(perturbation: Cloud) -> Cloud:
    if projection == "none":
      return perturbation
    if projection == "own":
      return constraints.along(perturbation, normals)
    indices = neighbors.nearest(perturbation, points, approximate=True)
    return constraints.along(perturbation, gather.take_rows(normals, indices))

  key, prediction_key = jax.random.split(key)
  descent_options |= {"noise": 1e-3, "constrain": project_perturbation}
  best = shift_points(
    model, goal, points, key, objective=compute_loss, **descent_options
  )
  return FinalCloud(best.points, prediction_key)
