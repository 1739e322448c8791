"""OPS: operator-perturbation-based stochastic optimization."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.spatial.transform import Rotation

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import minimize
from pcjax.attacks.options import Count, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.errors import InputError
from pcjax.geometry.linalg import normalize
from pcjax.models.classifier import Classifier
from pcjax.models.numerics import exact_matmul
from pcjax.types import Cloud

_NOISE_RADII = np.repeat([0.5, 0.75, 1, 1.25], 5) / 4  # In units of epsilon.
_MAX_CHAIN_LENGTH = 4
_FIRST_POINT_SCALES = (0, 0.3, 0.6, 0.9, 1.2, 1.5)
_SCALES = (0.8, 0.85, 0.9, 0.95, 1.05, 1.1, 1.15)
# One row per axis, and one column per operator.
_ROTATION_DEGREES = (
  (0.5, 0, -1, 1.5, 1.5, 1, -1),
  (-1, 0, 0.5, 0, 0, 1.5, 1.5),
  (0, 0.5, 0, -1, -0.5, -0.5, 1),
)
_TRANSLATIONS = (
  (0.02, 0.04, 0, -0.04, -0.04, 0.03, -0.03),
  (0.05, 0, 0.01, 0.03, 0.03, 0.05, 0),
  (-0.04, 0, -0.05, 0, -0.03, 0.01, 0.05),
)


@define_attack(AttackSpec("transfer", "move_all", "published"))
def ops(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Scalar = 0.18,
  steps: Steps = 10,
  noises: Steps = 5,
  operators: Count = 5,
) -> FinalCloud:
  """OPS (Guo et al., 2025): momentum sign steps on noisy and transformed copies.

  Args:
    epsilon: The maximum displacement. The step size is `epsilon / steps`.
    noises: The noise samples per step, from a pool of 20. With 0, this is MI-FGSM.
    operators: The number of random transformations of each noise sample.
  """
  if noises > len(_NOISE_RADII):
    raise InputError(f"noises must be at most {len(_NOISE_RADII)}, not {noises}.")
  pool_key, descent_key, prediction_key = jax.random.split(key, 3)
  pool = jax.random.uniform(pool_key, (len(_NOISE_RADII), *points.shape), minval=-1)
  pool *= epsilon * _NOISE_RADII[:, None, None].astype(points.dtype)

  def compute_loss(perturbation: Cloud, key: PRNGKeyArray) -> Float[Array, ""]:
    choice_key, key = jax.random.split(key)
    noise_indices = jax.random.permutation(choice_key, len(pool))[:noises]

    def compute_sample_loss(cloud: Cloud, index: Int[Array, ""]) -> Float[Array, ""]:
      operator_key, model_key = jax.random.split(jax.random.fold_in(key, index))
      if noises:  # Sample 0 is the unmodified cloud.
        noisy = cloud + pool[noise_indices[(index - 1) // operators]]
        cloud = jnp.where(index > 0, apply_random_operators(noisy, operator_key), cloud)
      return losses.cross_entropy(model.search(cloud, model_key), goal)

    # Accumulating per sample stores no activations. The result has the sum's gradient.
    cloud = jax.lax.stop_gradient(points + perturbation)
    gradient = jax.lax.fori_loop(
      0,
      1 + noises * operators,
      lambda index, total: total + jax.grad(compute_sample_loss)(cloud, index),
      jnp.zeros_like(cloud),
    )
    return (gradient * perturbation).sum()

  def normalize_l1(gradient: Any, _: Any) -> Cloud:
    direction = normalize(gradient)
    return direction / jnp.maximum(jnp.abs(direction).sum(), 1)

  perturbation = minimize(
    compute_loss,
    descent_key,
    start=jnp.zeros_like(points),
    optimizer=optax.chain(
      optax.stateless(normalize_l1),
      optax.trace(decay=1.0),
      optax.sign_sgd(epsilon / max(steps, 1)),
    ),
    steps=steps,
    project=functools.partial(constraints.clip_moves, epsilon=epsilon),
    draws=model.draws,
  )
  return FinalCloud(points + perturbation, prediction_key)


def apply_random_operators(points: Cloud, key: PRNGKeyArray) -> Cloud:
  """Applies a random chain of one to four operators from `build_basic_operators`."""
  length_key, index_key = jax.random.split(key)
  matrices, shifts, first_scales = map(jnp.asarray, build_basic_operators())
  length = jax.random.randint(length_key, (), 1, _MAX_CHAIN_LENGTH + 1)
  indices = jax.random.randint(index_key, (_MAX_CHAIN_LENGTH,), 0, len(matrices))
  for index in jnp.where(jnp.arange(_MAX_CHAIN_LENGTH) < length, indices, 0):
    points = exact_matmul(points, matrices[index].T) + shifts[index]
    points = points.at[0].multiply(first_scales[index])
  return points


def build_basic_operators() -> list[Float[np.ndarray, "28 ..."]]:
  """Returns the matrices, shifts and first-point scales. Operator 0 is the identity."""
  identity, zeros = np.eye(3), np.zeros(3)
  angles = np.transpose(_ROTATION_DEGREES)
  rotations = Rotation.from_euler("XYZ", angles, degrees=True).as_matrix()
  operators = [
    *((identity, zeros, scale) for scale in (1, *_FIRST_POINT_SCALES)),
    *((scale * identity, zeros, 1) for scale in _SCALES),
    *((rotation, zeros, 1) for rotation in rotations),
    *((identity, shift, 1) for shift in np.transpose(_TRANSLATIONS)),
  ]
  return [np.array(field, np.float32) for field in zip(*operators, strict=True)]
