"""IFGM: the iterative fast gradient method."""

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
def ifgm(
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
  """IFGM (Dong et al., 2020): normalized gradient steps within a Frobenius norm.

  Args:
    norm: With `linf`, `epsilon` bounds each coordinate, and the steps follow the sign
      of the gradient.
    l2_radius: The perturbation's maximum Frobenius norm; by default 0.08 sqrt(3 N), or
      no limit with `linf`.
    step_size: The Frobenius norm of a step; by default `l2_radius` / 50. With `linf`,
      the change of each coordinate; by default `epsilon` / 10.
    loss: With `margin`, the attack stops at its first success. With `cross_entropy`,
      it takes every step and returns its last success. So it does with a function
      `loss(logits, goal)`, which it minimizes.
  """
  options = projected_descent.build_options(
    points, epsilon, norm, l2_radius, step_size, random_start=False
  )
  return projected_descent.run_projected_descent(
    model, goal, points, key, loss, steps=steps, **options
  )
