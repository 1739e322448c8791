"""Added points: the clean cloud stays fixed, and APGD moves new points near it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import (
  auto_pgd,
  constraints,
  losses,
)
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import (
  Count,
  Scalar,
  Steps,
)
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.saliency import compute_removal_gradient
from pcjax.attacks.spec import AttackSpec
from pcjax.errors import InputError
from pcjax.geometry import linalg
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Logits


@define_attack(AttackSpec("sparse", "add", "pcjax"))
def add_points(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  max_points: Count = 64,
  epsilon: Scalar = 0.18,
  norm: constraints.Norm = "l2",
  steps: Steps = 100,
  stop_at_success: bool = True,
) -> FinalCloud:
  """Appends points near those of largest gradient, after Xiang et al. (2019).

  Args:
    max_points: The number of appended points, at most the size of the cloud.
    epsilon: The maximum distance of each from the clean point that it starts at.
    stop_at_success: If false, it takes every step, and returns its last success.
  """
  gradient_key, key, prediction_key = jax.random.split(key, 3)

  def compute_loss(logits: Logits) -> Float[Array, ""]:
    return losses.odds(logits, goal)

  mask, count = jnp.ones(len(points), bool), min(max_points, len(points))
  gradient = compute_removal_gradient(model, compute_loss, points, mask, gradient_key)
  indices = jnp.argsort(-linalg.safe_norm(linalg.normalize(gradient), -1))[:count]
  extended = jnp.concatenate([points, points[indices]])
  try:
    jax.eval_shape(model.exact, extended, key)
  except (TypeError, ValueError) as error:
    raise InputError(
      f"add_points makes {len(extended):,} points of {len(points):,}, which the model "
      "does not accept."
    ) from error
  best = auto_pgd.run_auto_pgd(
    model,
    goal,
    extended,
    key,
    compute_loss=compute_loss,
    moved_count=count,
    epsilon=epsilon,
    norm=norm,
    steps=steps,
    stop_at_success=stop_at_success,
  )
  return FinalCloud(best.points, prediction_key)
