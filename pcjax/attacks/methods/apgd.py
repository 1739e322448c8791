"""APGD: projected gradient descent with momentum and an adaptive step size."""

from typing import Literal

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
from pcjax.attacks.optimization import Found
from pcjax.attacks.options import (
  MaybeCount,
  Scalar,
  Steps,
)
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud, Logits

_TARGET_CLASS_COUNT = 9


@define_attack(AttackSpec("dense", "move_all", "published"))
def apgd(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Scalar = 0.05,
  norm: constraints.Norm = "l2",
  steps: Steps = 100,
  loss: Literal["cross_entropy", "dlr", "targeted_dlr"] = "cross_entropy",
  rounds: MaybeCount = None,
  stop_at_success: bool = True,
) -> FinalCloud:
  """APGD (Croce and Hein, 2020), the gradient attack of AutoAttack.

  Args:
    loss: `dlr` is invariant to the scale of the logits. `targeted_dlr` aims each round
      at the next most likely wrong class, and accepts any misclassification. With a
      `target`, both aim at that class.
    rounds: The maximum number of random starts, which end at the first success. By
      default 1, or 9 for `targeted_dlr` without a `target`, given 10 classes.
    stop_at_success: If false, a round takes every step, and returns its last success.
  """
  ranking_key, key, prediction_key = jax.random.split(key, 3)
  targets = None if goal.target is None else jnp.asarray(goal.target)[None]
  if loss == "targeted_dlr" and targets is None:
    logits = model.search(points, ranking_key)
    is_label = jnp.arange(len(logits)) == goal.label
    targets = jnp.lexsort((-logits, is_label))[:-1]
  if rounds is None:
    rounds = 1 if targets is None else min(len(targets), _TARGET_CLASS_COUNT)

  def run_round(state: tuple[Array, Found]) -> tuple[Array, Found]:
    index = state[0]

    def compute_loss(logits: Logits) -> Float[Array, ""]:
      if loss == "cross_entropy":
        return losses.odds(logits, goal)
      if targets is None:
        return losses.compute_dlr(logits, goal)
      target = targets[index % len(targets)]
      if goal.target is None:
        return losses.compute_targeted_dlr(logits, goal.label, target)
      # Overtaking the label is not enough: the target must exceed every class.
      rival = jnp.where(jnp.arange(len(logits)) == target, -jnp.inf, logits).argmax()
      return losses.compute_targeted_dlr(logits, rival, target)

    return index + 1, auto_pgd.run_auto_pgd(
      model,
      goal,
      points,
      jax.random.fold_in(key, index),
      compute_loss=compute_loss,
      moved_count=len(points),
      epsilon=epsilon,
      norm=norm,
      steps=steps,
      stop_at_success=stop_at_success,
    )

  _, best = jax.lax.while_loop(
    lambda state: (state[0] < rounds) & ~state[1].succeeded,
    run_round,
    mark_varying_like(points, (jnp.int32(0), Found(points, jnp.float32(jnp.inf)))),
  )
  return FinalCloud(best.points, prediction_key)
