"""PF-Attack: a transferable attack by random factorization of the perturbation."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from pcjax.attacks import losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.normal_descent import Projection, descend_along_normals
from pcjax.attacks.options import Budget, Normals, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import local_surface
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_NORMAL_NEIGHBOR_COUNT = 50


@define_attack(AttackSpec("transfer", "move_all", "published"))
def pf_attack(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.18,
  steps: Steps = 200,
  learning_rate: Scalar = 0.01,
  loss: losses.LossName = "cross_entropy",
  penalty_weight: Scalar = 10.0,
  boundary_weight: Scalar = 0.5,
  projection: Projection = "own",
  normals: Normals = None,
) -> FinalCloud:
  """PF-Attack (He et al., 2023): optimizes a perturbation and two random halves of it.

  Args:
    loss: The name of the adversarial loss in `attacks.losses`.
    penalty_weight: The weight of the penalty: two-way CD plus the boundary term.
    boundary_weight: The weight in the penalty of the three clouds' squared margins.
    projection: A point moves along its `own` normal, or freely with `none`. The public
      code, `reference`, uses the normal of the point nearest to the displacement.
    normals: The clean cloud's normals, of either sign. By default they are estimated.
  """

  def compute_terms(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, Array]:
    mask_key, key = jax.random.split(key)
    logits = model.search(cloud, key)
    halves = split_perturbation(points, cloud, mask_key)
    half_logits = [model.search(half, key) for half in halves]
    # All three margins compare the same two classes.
    weights = jax.grad(goal.margin)(jax.lax.stop_gradient(logits))
    compared = jnp.where(weights != 0, jnp.stack([logits, *half_logits]), 0)
    return logits, boundary_weight * ((compared * weights).sum(-1) ** 2).sum()

  if normals is None:
    normals = local_surface.normals(points, _NORMAL_NEIGHBOR_COUNT)
  return descend_along_normals(
    model,
    goal,
    points,
    key,
    loss=loss,
    compute_terms=compute_terms,
    penalty_weight=penalty_weight,
    projection=projection,
    normals=normals,
    optimizer=optax.adam(learning_rate),
    steps=steps,
    epsilon=epsilon,
  )


def split_perturbation(
  clean: Cloud, perturbed: Cloud, key: PRNGKeyArray
) -> tuple[Cloud, Cloud]:
  """Returns two clouds. Each coordinate is perturbed in one, chosen at random."""
  is_first = jax.random.bernoulli(key, shape=clean.shape)
  return jnp.where(is_first, perturbed, clean), jnp.where(is_first, clean, perturbed)
