"""SCP as a printable patch that is attached to the object."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.eot import map_over_keys
from pcjax.attacks.methods.scp_selection import choose_points
from pcjax.attacks.optimization import minimize
from pcjax.attacks.options import Budget, Count, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import convex_hull, neighbors, scan_simulation
from pcjax.geometry.linalg import normalize, safe_norm
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_MAX_MOVED_POINTS = 32  # The hull's cost grows with the fourth power.
_INITIAL_HEIGHT = 0.1
_SITE_SPACING = 0.7
_VALIDATION_SCANS = 16


@define_attack(AttackSpec("physical", "add_solid", "published"), normalized_logits=True)
def scp_physical(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.5,
  max_points: Count = 10,
  candidates: Count = 32,
  tolerance: Scalar = 0.05,
  rounds: Count = 4,
  steps: Steps = 100,
  learning_rate: Scalar = 0.04,
  confidence: Scalar = 3.0,
  rescan_weight: Scalar = 3.0,
  size_weight: Scalar = 20.0,
  noise: Scalar = scan_simulation.NOISE,
) -> FinalCloud:
  """The physical variant of `scp`: a solid patch that makes new scans adversarial.

  The patch is the convex hull of a few neighboring points before and after they move.
  Each step simulates a new scan. `pcjax.patches` builds the solid and evaluates it.

  Args:
    max_points: The number of moved points, at most 32.
    candidates: The number of points nearest to a site that take SCP's Schur test.
    tolerance: The Schur test's tolerance.
    rounds: The number of sites to try. The one with the lowest loss is returned.
    confidence: The margin, in normalized logits, at which the hinge loss reaches zero.
    rescan_weight: The weight of a new scan's loss, relative to the perturbed cloud's.
    size_weight: The weight of the mean displacement.
    noise: The standard deviation of the scanner's error.
  """
  surface_key, site_key, search_key, prediction_key = jax.random.split(key, 4)
  surface = scan_simulation.Surface.from_cloud(points, surface_key)
  candidates = min(candidates, len(points))
  count = min(max_points, candidates, _MAX_MOVED_POINTS)
  initial_offsets = _INITIAL_HEIGHT * normalize(points - points.mean(0), -1)

  def compute_loss(indices: Array, offsets: Array, key: PRNGKeyArray) -> Array:
    jitter_key, scan_key, model_key = jax.random.split(key, 3)
    repeats = 2 if count == 1 else 1  # A hull needs four vertices.
    vertices = jnp.concatenate([points[indices], points[indices] + offsets] * repeats)
    jitter = normalize(jax.random.normal(jitter_key, vertices.shape, points.dtype), -1)
    scan = scan_simulation.simulate_scan(
      surface,
      convex_hull.compute_convex_hull(vertices + scan_simulation.THICKNESS * jitter),
      scan_key,
      count=len(points),
      noise=noise,
      normalized=model.normalization == "unit_ball",
    )
    cloud_loss, scan_loss = (
      losses.margin(model.search(cloud, model_key), goal, confidence)
      for cloud in (points.at[indices].add(offsets), scan)
    )
    adversarial_loss = cloud_loss + rescan_weight * scan_loss
    return adversarial_loss + size_weight * safe_norm(offsets, -1).mean()

  def optimize_site(inputs: tuple[Int[Array, ""], PRNGKeyArray]) -> tuple[Array, Cloud]:
    site, key = inputs
    selection_key, descent_key, validation_key = jax.random.split(key, 3)
    ranking, _ = choose_points(
      model,
      goal,
      points,
      selection_key,
      candidates=candidates,
      limit=count,
      selection="hessian",
      tolerance=tolerance,
      among=neighbors.knn(points[site][None], points, candidates)[0],
    )
    indices = ranking[:count]
    offsets = minimize(
      lambda offsets, key: compute_loss(indices, offsets, key),
      descent_key,
      start=initial_offsets[indices],
      optimizer=optax.adam(lambda step: learning_rate * (1 - step / (steps + 1))),
      steps=steps,
      project=lambda offsets: constraints.clip_moves(offsets, epsilon),
      draws=model.draws,
    )
    validation_losses = map_over_keys(
      lambda key: compute_loss(indices, offsets, key), validation_key, _VALIDATION_SCANS
    )
    return validation_losses.mean(), points.at[indices].add(offsets)

  gradient = jax.grad(lambda p: losses.odds(model.search(p, site_key), goal))(points)
  is_visible = surface.in_view(points + initial_offsets)
  site_scores = jnp.where(is_visible, safe_norm(gradient, -1), 0)
  sites = _select_sites(points, site_scores, min(rounds, len(points)))
  site_keys = jax.random.split(search_key, len(sites))
  site_losses, clouds = jax.lax.map(optimize_site, (sites, site_keys))
  return FinalCloud(clouds[site_losses.argmin()], prediction_key)


def _select_sites(
  points: Cloud, scores: Float[Array, " n"], count: int
) -> Int[Array, " count"]:
  """Returns the indices of highest score, with soft non-maximum suppression."""

  def select_site(scores: Float[Array, " n"], _: None) -> tuple[Array, Array]:
    site = scores.argmax()
    relative_distances = safe_norm(points - points[site], -1) / _SITE_SPACING
    return scores * jnp.minimum(relative_distances, 1) ** 4, site

  return jax.lax.scan(select_site, scores, length=count)[1]
