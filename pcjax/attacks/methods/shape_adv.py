"""An approximation of ShapeAdv, which has no public code."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.binary_search import search_constant
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.optimization import Found, Iterate, descend
from pcjax.attacks.options import Autoencoder, Budget, Clouds, Count, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import assignment
from pcjax.kernels import gather
from pcjax.models import numerics
from pcjax.models.classifier import Classifier
from pcjax.models.network import to_fast_inference
from pcjax.types import Cloud

_GUIDE_COUNT = 5
_SPEC = AttackSpec("transfer", "move_all", "approximation", assets=("autoencoder",))


@define_attack(_SPEC)
def shape_adv(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  autoencoder: Autoencoder = None,
  epsilon: Budget = 0.18,
  rounds: Count = 10,
  steps: Steps = 500,
  learning_rate: Scalar = 0.01,
  distance: Literal["chamfer", "latent"] = "chamfer",
  guides: Clouds = None,
) -> FinalCloud:
  """An approximation of ShapeAdv (Lee et al., 2020): a minimum shift of a latent.

  Each clean point is matched to a decoded one, once, and moves towards it.

  Args:
    autoencoder: From `pcjax.load_autoencoder`; by default the bundled `advpc`.
    rounds: The number of rounds of the doubling search on the distance's weight.
    distance: Two-way CD to the clean cloud, or the squared norm of the latent's shift.
    guides: Other clouds of the class. The mean CD to the five nearest to the clean
      cloud is added to the distance, so that the result resembles an interpolation.
  """
  network = to_fast_inference(autoencoder, numerics.Numerics())
  latent, context = network.encode(points)
  matches = assignment.match_approximately(points, network.decode(latent, context))

  def compute_distances(cloud: Cloud, others: Float[Array, "g m 3"]) -> Array:
    return jax.lax.map(lambda other: losses.chamfer_sum(cloud, other), others)

  if guides is not None:
    guides = guides[jnp.argsort(compute_distances(points, guides))[:_GUIDE_COUNT]]

  def run_round(constant: Array, failure_count: Array, key: PRNGKeyArray) -> Found:
    def compute_loss(shift: Array, key: PRNGKeyArray) -> tuple[Array, Iterate]:
      decoded = gather.take_rows(network.decode(latent + shift, context), matches)
      cloud = points + constraints.clip_moves(decoded - points, epsilon)
      is_latent = distance == "latent"
      score = (shift**2).sum() if is_latent else losses.chamfer_sum(cloud, points)
      if guides is not None:
        score += compute_distances(cloud, guides).mean()
      logits = model.search(cloud, key)
      loss = losses.margin(logits, goal) + constant * score
      return loss, Iterate(cloud, logits, score)

    return descend(
      model,
      goal,
      points,
      key,
      start=jnp.zeros_like(latent),
      objective=compute_loss,
      optimizer=optax.adam(learning_rate),
      steps=steps,
    )

  key, prediction_key = jax.random.split(key)
  best = search_constant(
    model, goal, points, key, attempt=run_round, rounds=rounds, limit=None
  )
  return FinalCloud(best.points, prediction_key)
