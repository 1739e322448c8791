"""AdvPC: a transferable attack through an autoencoder."""

import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.options import Autoencoder, Budget, Count, Fraction, Scalar, Steps
from pcjax.attacks.reconstruction_loss import attack_with_reconstruction
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.models.classifier import Classifier
from pcjax.models.network import to_fast_inference
from pcjax.types import Cloud


@define_attack(AttackSpec("transfer", "move_all", "published", assets=("autoencoder",)))
def advpc(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  autoencoder: Autoencoder = None,
  epsilon: Budget = 0.18,
  rounds: Count = 2,
  steps: Steps = 200,
  learning_rate: Scalar = 0.01,
  confidence: Scalar = 30.0,
  view_weight: Fraction = 0.25,
) -> FinalCloud:
  """AdvPC (Hamdi et al., 2020): makes a cloud and its reconstruction adversarial.

  Args:
    autoencoder: From `pcjax.load_autoencoder`; by default the bundled `advpc`.
    rounds: The number of restarts. The success of minimum Frobenius norm is returned.
    confidence: The margin, in logits, at which each hinge loss reaches zero.
    view_weight: The reconstruction's fraction of the loss; the paper's gamma.
  """
  network = to_fast_inference(autoencoder)

  def reconstruct_cloud(cloud: Cloud) -> Cloud:
    return jnp.resize(network.decode(*network.encode(cloud)), cloud.shape)

  return attack_with_reconstruction(
    model,
    goal,
    points,
    key,
    reconstruct=reconstruct_cloud,
    view_weight=view_weight,
    confidence=confidence,
    rounds=rounds,
    optimizer=optax.adam(learning_rate),
    steps=steps,
    epsilon=epsilon,
  )
