"""SI-Adv: a shape-invariant attack, whose steps are tangent to the surface."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from pcjax.attacks import constraints
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import scale_to_norm
from pcjax.attacks.options import Budget, Normals, Scalar, Steps
from pcjax.attacks.projected_descent import run_projected_descent
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import linalg, local_surface
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_NORMAL_NEIGHBOR_COUNT = 20


@define_attack(AttackSpec("dense", "move_all", "published"))
def si_adv(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.16,
  steps: Steps = 50,
  step_size: Scalar = 0.007,
  normals: Normals = None,
) -> FinalCloud:
  """SI-Adv (Huang et al., 2022): moves points in their tangent planes until a success.

  Args:
    step_size: The root mean square of a step's coordinates.
    normals: The normals for the first step, of either sign. All others are estimated.
  """

  def project_gradient(gradient: Any, perturbation: Any) -> Cloud:
    estimates = local_surface.normals(
      points + perturbation, _NORMAL_NEIGHBOR_COUNT, with_self=True, approximate=True
    )
    if normals is not None:
      has_moved = perturbation.any()
      estimates = jnp.where(has_moved, estimates, linalg.normalize(normals, -1))
    return gradient - constraints.along(gradient, estimates)

  optimizer = optax.chain(
    optax.stateless(project_gradient), scale_to_norm(step_size * points.size**0.5)
  )
  options = {"epsilon": epsilon, "steps": steps, "optimizer": optimizer, "noise": 0.0}
  return run_projected_descent(model, goal, points, key, "margin", **options)
