"""3D-Adv: Carlini and Wagner's attack on point positions."""

import optax
from jaxtyping import PRNGKeyArray

from pcjax.attacks.base import define_attack
from pcjax.attacks.carlini_wagner import run_carlini_wagner
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.options import Budget, Count, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.reuse import Reuse
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry.linalg import safe_norm
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

# Without the final steps, the norm would be 2% larger.
_REUSE = Reuse(max_drift=0.03, final_steps=60)


@define_attack(AttackSpec("dense", "move_all", "published"))
def adv3d(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  rounds: Count = 10,
  steps: Steps = 500,
  learning_rate: Scalar = 0.01,
  confidence: Scalar = 0.0,
  evaluation_interval: Count = 4,
) -> FinalCloud:
  """3D-Adv (Xiang et al., 2019): the perturbation of minimum Frobenius norm.

  Args:
    rounds: The number of rounds of the binary search on the norm's weight.
    confidence: The margin, in logits, at which the hinge loss reaches zero.
    evaluation_interval: The maximum number of steps per evaluation of the model, which
      is linearized in between, except in a round's last 60. The paper has 1.
  """
  return run_carlini_wagner(
    model,
    goal,
    points,
    key,
    compute_distance=lambda cloud: safe_norm(cloud - points),
    optimizer=optax.adam(learning_rate),
    rounds=rounds,
    steps=steps,
    confidence=confidence,
    epsilon=epsilon,
    reuse=_REUSE._replace(evaluation_interval=evaluation_interval),
  )
