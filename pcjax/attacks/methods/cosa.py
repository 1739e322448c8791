"""CoSA: a transferable attack in a low-rank subspace of an autoencoder's latents."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.incremental import Search
from pcjax.attacks.methods import cosa_subspace
from pcjax.attacks.optimization import Iterate, descend
from pcjax.attacks.options import Budget, Count, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.reuse import Reuse
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import assignment, distances
from pcjax.kernels import gather
from pcjax.models.classifier import Classifier
from pcjax.models.prior import Prior
from pcjax.types import Cloud, Logits

Loss = Literal["logit", "margin", "cross_entropy"]
_SPEC = AttackSpec("transfer", "move_all", "published", assets=("prior",))
# Stale gradients widen the iterates' oscillation, which the final steps undo.
_REUSE = Reuse(final_steps=200, check_interval=100)


class _LowRankUpdate(NamedTuple):
  """The update of the dictionary, U @ Gamma."""

  basis: Float[Array, "d r"]
  weights: Float[Array, "r m"]


@define_attack(_SPEC, normalized_logits=True)
def cosa(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  prior: Prior,
  epsilon: Budget = 0.18,
  steps: Steps = 1000,
  evaluation_interval: Count = 4,
  learning_rate: Scalar = 0.01,
  loss: Loss = "logit",
  confidence: Scalar = 30.0,
  perceptual_weight: Scalar = 2500.0,
  hausdorff_weight: Scalar = 0.02,
  rank_weight: Scalar = 1e-4,
  orthogonality_weight: Scalar = 1e-3,
  sparsity_weight: Scalar = 0.1,
  rank: Count = 3,
  base_subspace: bool = True,
  perturbation_subspace: bool = True,
  residual: bool = True,
  bounded_latent: bool = True,
  raw_logits: bool = False,
) -> FinalCloud:
  """CoSA: deforms a cloud through an autoencoder's latent, so that it transfers.

  From "Rethinking Transferable Adversarial Attacks on Point Clouds from a Compact
  Subspace Perspective". The latent is (D + U Gamma) alpha: D holds the class's
  prototypes, alpha is the cloud's sparse code, and U and Gamma are optimized. The
  result is the last adversarial iterate, since the least distorted transfers poorly.

  Args:
    prior: From `pcjax.load_prior`.
    evaluation_interval: The number of steps per evaluation of the model, which is
      linearized in between, except in the last 200. The paper has 1, with 2,000 steps.
    loss: `logit` lowers the label's logit relative to the mean (with a `target`, it is
      `margin`), `margin` is a hinge loss, and `cross_entropy` is the paper's.
    confidence: The margin, in normalized logits, at which the hinge loss reaches zero.
    perceptual_weight: The weight of CD + `hausdorff_weight` HD. The paper's is 1.
    hausdorff_weight: The weight of HD in the perceptual loss. The paper's is 0.1.
    rank_weight: The weight of Gamma's nuclear norm.
    orthogonality_weight: The weight of U's distance from orthonormality.
    sparsity_weight: The weight of the lasso's penalty on alpha.
    rank: The number of columns of U.
    base_subspace: If false, the cloud's own latent replaces the prototypes.
    perturbation_subspace: If false, the update of D is unconstrained, not U Gamma.
    residual: Add the change in the decoder's output to the clean cloud. If false, the
      output itself is used.
    bounded_latent: Clip the latent to the norm of the cloud's own, since the decoder
      was not trained on larger ones.
    raw_logits: Do not normalize the logits, as in the paper. The result then depends
      on the model's temperature.
  """
  basis_key, descent_key, prediction_key = jax.random.split(key, 3)
  latent, context = prior.autoencoder.encode(points)
  if base_subspace:
    num_classes = model.count_classes(len(points))
    dictionary = prior.get_dictionary(goal.label, model.class_names, num_classes)
    code = cosa_subspace.solve_lasso(dictionary, latent, sparsity_weight)
  else:
    dictionary, code = latent[:, None], jnp.ones(1, latent.dtype)

  def decode_cloud(dictionary: Float[Array, "d m"]) -> Float[Array, "decoded 3"]:
    max_norm = jnp.linalg.norm(latent) if bounded_latent else None
    clipped_latent = constraints.clip_moves(dictionary @ code, max_norm)
    return prior.autoencoder.decode(clipped_latent, context)

  # Decoded points are unordered, so each clean point is matched to one of them.
  decoded = decode_cloud(dictionary)
  matches = assignment.match_approximately(points, decoded)
  origin = decoded[matches] if residual else points

  def compute_adversarial_loss(logits: Logits) -> Float[Array, ""]:
    return _compute_adversarial_loss(loss, logits, goal, confidence)

  def compute_loss(
    update: Any, key: PRNGKeyArray, search: Search
  ) -> tuple[Array, Iterate]:
    penalty: Array | float = 0.0
    if perturbation_subspace:
      basis, weights = update
      penalty = rank_weight * cosa_subspace.compute_nuclear_norm(weights)
      penalty += orthogonality_weight * cosa_subspace.compute_orthogonality_error(basis)
      update = basis @ weights
    perturbation = gather.take_rows(decode_cloud(dictionary + update), matches) - origin
    cloud = points + constraints.clip_moves(perturbation, epsilon)
    logits = search(cloud, key)
    adversarial_loss = compute_adversarial_loss(logits)
    cd, hd = distances.chamfer_and_hausdorff(cloud, points, approximate=True)
    perceptual_loss = perceptual_weight * (cd + hausdorff_weight * hd)
    return adversarial_loss + perceptual_loss + penalty, Iterate(cloud, logits)

  start: Any = jnp.zeros_like(dictionary)
  if perturbation_subspace:
    init_basis = jax.nn.initializers.orthogonal()
    basis = init_basis(basis_key, (len(latent), rank), latent.dtype)
    start = _LowRankUpdate(basis, jnp.zeros((rank, len(code)), latent.dtype))
  best = descend(
    model,
    goal,
    points,
    descent_key,
    start=start,
    objective=compute_loss,
    optimizer=optax.adam(learning_rate),
    steps=steps,
    reuse=_REUSE._replace(
      evaluation_interval=evaluation_interval, compute_value=compute_adversarial_loss
    ),
  )
  return FinalCloud(best.points, prediction_key)


def _compute_adversarial_loss(
  loss: Loss, logits: Logits, goal: Goal, confidence: Scalar
) -> Float[Array, ""]:
  if loss == "cross_entropy":
    return losses.cross_entropy(logits, goal)
  if loss == "logit" and goal.target is None:
    return losses.compute_label_logit_loss(logits, goal)
  steep_hinge = losses.compute_steep_hinge(logits, goal)
  return steep_hinge + losses.margin(logits, goal, confidence)
