"""PGD: projected gradient descent from a random start."""

from jaxtyping import PRNGKeyArray

from pcjax.attacks import constraints, projected_descent
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import Budget, MaybeScalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


@define_attack(AttackSpec("dense", "move_all", "published"))
def pgd(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  norm: constraints.Norm = "l2",
  steps: Steps = 50,
  l2_radius: MaybeScalar = None,
  step_size: MaybeScalar = None,
  loss: projected_descent.Loss = "margin",
) -> FinalCloud:
  """PGD (Madry et al., 2018): `ifgm` from a random start.

  Args:
    norm: As for `ifgm`. With `linf`, the initial noise is uniform in the box.
    l2_radius: As for `ifgm`. The initial noise is uniform in +-`l2_radius` / sqrt(3 N).
    step_size: As for `ifgm`.
    loss: As for `ifgm`.
  """
  options = projected_descent.build_options(
    points, epsilon, norm, l2_radius, step_size, random_start=True
  )
  return projected_descent.run_projected_descent(
    model, goal, points, key, loss, steps=steps, **options
  )
