"""pcjax's own transferable attack: random transformations, within CD and HD budgets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.incremental import is_incremental
from pcjax.attacks.optimization import minimize, select_tree
from pcjax.attacks.options import Budget, MaybeCount, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import distances, linalg
from pcjax.models.classifier import Classifier
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud

_RELATIVE_LEARNING_RATE = 0.15  # Adam's initial rate over the maximum displacement.
_MAX_STEP_SCALE = 0.18  # The cap on that displacement, relative to the cloud's radius.
_WARP_FREQUENCY_STD = 3.0
# The augmented Lagrangian's parameters.
_INITIAL_MULTIPLIER, _MULTIPLIER_RATE, _PENALTY_COEFFICIENT = 0.25, 0.15, 3.0
_BUDGET_SAFETY_FACTOR = 1 - 1e-5  # So that the budgets hold under other rounding too.
_BISECTION_STEPS = 10


class _Params(NamedTuple):
  perturbation: Cloud
  multipliers: Float[Array, " 2"]  # For CD in each direction.


@define_attack(AttackSpec("transfer", "move_all", "pcjax"), normalized_logits=True)
def transfer(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  max_chamfer: Budget = 1.75e-3,
  max_hausdorff: Budget = 1.07e-2,
  steps: Steps = 400,
  loss: losses.LossName = "odds",
  shift: Scalar = 0.1,
  stretch: Scalar = 0.1,
  rotation: Scalar = 0.05,
  warp: Scalar = 0.03,
  sample_size: MaybeCount = 512,
) -> FinalCloud:
  """pcjax's own transferable attack: maximizes transfer within CD and HD budgets.

  Each step attacks a random transformation of the cloud. `model` may be a list.

  Args:
    max_chamfer: The maximum CD, which holds in both directions, or None.
    max_hausdorff: The maximum HD, which holds in both directions, or None.
    loss: The name of the loss in `attacks.losses`. Only `odds` never saturates.
    shift: The maximum translation along an axis, relative to the cloud's radius.
    stretch: The maximum logarithm of an axis's scale.
    rotation: The standard deviation of the angle about each axis, in radians.
    warp: The amplitude of a sinusoidal deformation, relative to the cloud's radius.
    sample_size: The number of random points that a model with an incremental form,
      such as PointNet, classifies at each step. With None, or another model, all are.
  """
  search_key, prediction_key = jax.random.split(key)
  radius = jnp.maximum(linalg.compute_radius(points), 1e-12)
  max_displacement = jnp.minimum(
    _get_bound(epsilon), jnp.sqrt(_BUDGET_SAFETY_FACTOR * _get_bound(max_hausdorff))
  )

  def transform_cloud(cloud: Cloud, key: PRNGKeyArray) -> Cloud:
    uniform_key, normal_key = jax.random.split(key)
    offset, scales, phases = jax.random.uniform(uniform_key, (3, 3), cloud.dtype, -1)
    angles, *frequencies = jax.random.normal(normal_key, (4, 3), cloud.dtype)
    skew = jnp.cross(jnp.eye(3, dtype=cloud.dtype), rotation * angles)
    cloud = cloud @ (jnp.eye(3, dtype=cloud.dtype) + skew + skew @ skew / 2)
    cloud *= jnp.exp(stretch * scales)
    phases = _WARP_FREQUENCY_STD * cloud @ jnp.stack(frequencies) + jnp.pi * phases
    return cloud + warp * jnp.sin(phases) + shift * offset

  def compute_loss(params: _Params, key: PRNGKeyArray) -> Float[Array, ""]:
    cloud = points + params.perturbation
    transform_key, model_key = jax.random.split(key)
    sample = _normalize_cotangent(cloud) / radius
    if is_incremental(model) and sample_size and sample_size < len(points):
      sample_key = jax.random.fold_in(transform_key, 2)
      sample = _sample_points(sample, sample_size, sample_key)
    transformed = transform_cloud(sample, transform_key)
    logits = model.search(radius * transformed, model_key)
    value = losses.compute_loss_by_name(loss, logits, goal)
    if max_chamfer is None:
      return value
    return value + _compute_lagrangian(cloud, points, params.multipliers, max_chamfer)

  def project_params(params: _Params) -> _Params:
    perturbation = constraints.clip_moves(params.perturbation, max_displacement)
    return _Params(perturbation, jax.nn.relu(params.multipliers))

  step_scale = jnp.minimum(max_displacement, _MAX_STEP_SCALE * radius)
  rate = _RELATIVE_LEARNING_RATE * step_scale
  optimizers = {
    "descent": optax.adam(lambda step: rate * (1 - step / max(steps, 1)), b2=0.99),
    "dual_ascent": optax.sgd(-_MULTIPLIER_RATE),
  }
  zeros = jnp.zeros_like(points)
  perturbation = minimize(
    compute_loss,
    search_key,
    start=_Params(zeros, jnp.full(2, _INITIAL_MULTIPLIER, points.dtype)),
    optimizer=optax.partition(optimizers, _Params(*optimizers)),  # type: ignore[arg-type]
    steps=steps,
    project=project_params,
    draws=model.draws,
  ).perturbation
  if max_chamfer is None and max_hausdorff is None:
    return FinalCloud(points + perturbation, prediction_key)
  bounds = _get_bound(max_chamfer), _get_bound(max_hausdorff)
  return FinalCloud(_scale_to_budgets(points, perturbation, *bounds), prediction_key)


def _sample_points(cloud: Cloud, count: int, key: PRNGKeyArray) -> Float[Array, "m 3"]:
  """Returns a random point from each of `count` equal ranges of rows."""
  bounds = np.arange(count + 1) * len(cloud) // count
  return cloud[jax.random.randint(key, (count,), bounds[:-1], bounds[1:])]


def _get_bound(budget: Budget) -> Float[Array, ""]:
  return jnp.float32(jnp.inf if budget is None else budget)


@jax.custom_vjp
def _normalize_cotangent(cloud: Cloud) -> Cloud:
  """The identity, whose per-point gradients have a mean norm of 1 for any model."""
  return cloud


def _normalize_cotangent_backward(_: None, cotangent: Cloud) -> tuple[Cloud]:
  cotangent = linalg.normalize(cotangent)
  return (cotangent / (linalg.safe_norm(cotangent, -1).mean() + 1e-30),)


_normalize_cotangent.defvjp(lambda cloud: (cloud, None), _normalize_cotangent_backward)


def _compute_lagrangian(
  cloud: Cloud, clean: Cloud, multipliers: Float[Array, " 2"], max_chamfer: ScalarLike
) -> Float[Array, ""]:
  """Returns the CD penalty, whose gradient in `multipliers` is the budget violation."""
  max_chamfer = jnp.maximum(max_chamfer, 1e-20)
  directions = distances.compute_bidirectional_distances(cloud, clean)
  ratios = jnp.stack([direction.mean() for direction in directions]) / max_chamfer
  excess = jax.lax.stop_gradient(jnp.minimum(ratios - 1, 1))
  weights = jax.nn.relu(multipliers + _PENALTY_COEFFICIENT * excess)
  weights = jax.lax.stop_gradient(weights)
  # At a weight of 1, the two gradients cancel for a point at the mean distance.
  scale = len(cloud) * jnp.sqrt(max_chamfer) / 2
  return scale * (weights @ ratios) + multipliers @ excess


def _scale_to_budgets(
  points: Cloud, perturbation: Cloud, max_chamfer: Array, max_hausdorff: Array
) -> Cloud:
  """Adds the largest fraction of `perturbation` at which both budgets hold."""

  def bisect_scale(step: Array, state: tuple[Array, Array, Cloud]) -> tuple[Array, ...]:
    low, high, best = state
    scale = jnp.where(step == 0, high, (low + high) / 2)
    cloud = jax.lax.optimization_barrier(points + scale * perturbation)
    cd, hd = distances.chamfer_and_hausdorff(cloud, points)
    is_feasible = cd <= _BUDGET_SAFETY_FACTOR * max_chamfer
    is_feasible &= hd <= (1 + _BUDGET_SAFETY_FACTOR) / 2 * max_hausdorff
    return select_tree(is_feasible, (scale, high, cloud), (low, scale, best))

  start = mark_varying_like(points, (*jnp.array([0, 1], points.dtype), points))
  return jax.lax.fori_loop(0, _BISECTION_STEPS, bisect_scale, start)[2]
