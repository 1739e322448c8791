"""LowSal: removal of the least salient points."""

from jaxtyping import PRNGKeyArray

from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import Count
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.saliency import run_saliency_attack
from pcjax.attacks.spec import AttackSpec
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


@define_attack(AttackSpec("sparse", "remove", "published"))
def low_sal(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  max_points: Count = 200,
  points_per_step: Count = 5,
) -> FinalCloud:
  """LowSal (Zheng et al., 2019): removes the points of lowest saliency, as a control.

  Args:
    max_points: The number of removed points.
    points_per_step: The number removed before the saliency is recomputed.
  """
  return run_saliency_attack(model, goal, points, key, max_points, points_per_step, -1)
