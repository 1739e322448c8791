"""AOF: a transferable attack on the low graph frequencies of a cloud."""

import jax
import optax
from jaxtyping import PRNGKeyArray

from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.options import Budget, Count, Fraction, Scalar, Steps
from pcjax.attacks.reconstruction_loss import attack_with_reconstruction
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import graph_laplacian
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


@define_attack(AttackSpec("transfer", "move_all", "published"))
def aof(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.18,
  rounds: Count = 2,
  steps: Steps = 200,
  learning_rate: Scalar = 0.01,
  confidence: Scalar = 30.0,
  view_weight: Fraction = 0.25,
  modes: Count = 100,
) -> FinalCloud:
  """AOF (Liu et al., 2022): makes a cloud and its low-frequency part adversarial.

  Args:
    rounds: The number of restarts. The success of minimum Frobenius norm is returned.
    confidence: The margin, in logits, at which each hinge loss reaches zero.
    view_weight: The low-frequency part's fraction of the loss; the paper's gamma.
    modes: The number of the clean cloud's Laplacian eigenvectors that span that part.
  """
  basis = graph_laplacian.compute_laplacian_eigenvectors(points, modes)

  def filter_cloud(cloud: Cloud) -> Cloud:
    # The low-frequency part is a free variable, so its gradient is not projected.
    difference = graph_laplacian.apply_low_pass(cloud, basis) - cloud
    return cloud + jax.lax.stop_gradient(difference)

  return attack_with_reconstruction(
    model,
    goal,
    points,
    key,
    reconstruct=filter_cloud,
    view_weight=view_weight,
    confidence=confidence,
    rounds=rounds,
    optimizer=optax.adam(learning_rate),
    steps=steps,
    epsilon=epsilon,
  )
