"""An approximation of MAT-Adv, with fitted spheres for its learned medial axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.optimization import minimize
from pcjax.attacks.options import Budget, Count, Fraction, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import linalg, neighbors, sampling
from pcjax.kernels import gather, pairwise
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_SEED_NEIGHBOR_COUNT = 32
_FIT_STEPS = 200
_MAX_RADIUS = 0.5
_SPHERES_PER_POINT = 4
_BINDING_TEMPERATURE = 0.02


class Spheres(NamedTuple):
  """Spheres that are tangent to the cloud's surface, or an update of them."""

  centers: Float[Array, "s 3"]
  radii: Float[Array, " s"]


class Binding(NamedTuple):
  """Each point's skinning weights for the spheres whose surfaces are nearest to it."""

  sphere_indices: Int[Array, "k n"]
  weights: Float[Array, "k n 1"]
  directions: Float[Array, "k n 3"]

  def compute_perturbation(self, update: Spheres) -> Cloud:
    """Returns the displacements of the points that `update` causes."""
    shifts = gather.take_rows(update.centers, self.sphere_indices)
    radius_changes = gather.take_rows(update.radii, self.sphere_indices)[..., None]
    return (self.weights * (shifts + radius_changes * self.directions)).sum(0)


@define_attack(AttackSpec("transfer", "move_all", "approximation"))
def mat_adv(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.18,
  steps: Steps = 200,
  learning_rate: Scalar = 0.01,
  confidence: Scalar = 30.0,
  spheres: Count = 128,
  dropout: Fraction = 0.3,
) -> FinalCloud:
  """An approximation of MAT-Adv (arXiv 2507.18870): moves and resizes medial spheres.

  Args:
    confidence: The margin, in logits, at which the hinge loss reaches zero.
    spheres: The number of fitted spheres, up to one per point.
    dropout: The probability that a step omits a sphere's update.
  """
  fit_key, descent_key, prediction_key = jax.random.split(key, 3)
  fitted_spheres = fit_spheres(points, min(spheres, len(points)), fit_key)
  binding = bind_points(points, fitted_spheres)

  def apply_update(update: Spheres) -> Cloud:
    perturbation = binding.compute_perturbation(update)
    return points + constraints.clip_moves(perturbation, epsilon)

  def compute_loss(update: Spheres, key: PRNGKeyArray) -> Float[Array, ""]:
    dropout_key, key = jax.random.split(key)
    is_kept = jax.random.bernoulli(dropout_key, 1 - dropout, update.radii.shape)
    scale = jnp.where(is_kept, jnp.reciprocal(1.0 - dropout), 0)
    cloud = apply_update(Spheres(scale[:, None] * update.centers, scale * update.radii))
    adversarial_loss = losses.margin(model.search(cloud, key), goal, confidence)
    return adversarial_loss + losses.chamfer_sum(cloud, points, hausdorff_weight=0.1)

  update = minimize(
    compute_loss,
    descent_key,
    start=jax.tree.map(jnp.zeros_like, fitted_spheres),
    optimizer=optax.adam(learning_rate),
    steps=steps,
    draws=model.draws,
  )
  return FinalCloud(apply_update(update), prediction_key)


def fit_spheres(points: Cloud, count: int, key: PRNGKeyArray) -> Spheres:
  """Fits large spheres, such that each point is on one and each touches a point."""
  seeds = points[sampling.farthest_points(points, count)]
  patches = points[neighbors.knn(seeds, points, _SEED_NEIGHBOR_COUNT)]
  centers = patches.mean(1)
  radii = linalg.safe_norm(patches - centers[:, None], -1).mean(1)

  def compute_fit_error(spheres: Spheres, key: PRNGKeyArray) -> Float[Array, ""]:
    indices = _measure_distances(points, jax.lax.stop_gradient(spheres)).argmin(0)
    center_distances = linalg.safe_norm(points - spheres.centers[indices], -1)
    offsets = points[neighbors.nearest(spheres.centers, points)] - spheres.centers
    return (
      ((center_distances - spheres.radii[indices]) ** 2).mean()
      + ((linalg.safe_norm(offsets, -1) - spheres.radii) ** 2).mean()
      - 0.01 * spheres.radii.mean()
    )

  return minimize(
    compute_fit_error,
    key,
    start=Spheres(centers, radii),
    optimizer=optax.adam(0.01),
    steps=_FIT_STEPS,
    project=lambda fit: fit._replace(radii=jnp.clip(fit.radii, 0, _MAX_RADIUS)),
  )


def bind_points(points: Cloud, spheres: Spheres) -> Binding:
  """Binds each point to its nearest spheres, weighted by a softmin of the distance."""
  count = min(_SPHERES_PER_POINT, len(spheres.radii))
  scores, indices = jax.lax.top_k(-_measure_distances(points, spheres).T, count)
  weights = jax.nn.softmax(scores.T / _BINDING_TEMPERATURE, axis=0)[..., None]
  directions = linalg.normalize(points - spheres.centers[indices.T], -1)
  return Binding(indices.T, weights, directions)


def _measure_distances(points: Cloud, spheres: Spheres) -> Float[Array, "s n"]:
  """Returns the distance from each sphere's surface to each point."""
  squared_distances = pairwise.compute_squared_distances(spheres.centers, points)
  return jnp.abs(jnp.sqrt(squared_distances) - spheres.radii[:, None])
