"""Adversarial sticks: line segments of points that protrude from the surface."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import minimize, scale_to_norm
from pcjax.attacks.options import Budget, Count, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import assignment, linalg, neighbors
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_POINTS_PER_STICK = 5
_THICKNESS = 0.003


@define_attack(AttackSpec("sparse", "move_some", "published"))
def adv_stick(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  max_points: Count = 500,
  steps: Steps = 100,
  step_size: Scalar = 0.02,
) -> FinalCloud:
  """AdvStick (Liu et al., 2020): joins the most displaced points to the surface.

  After a gradient attack, the least displaced points form the sticks. With `epsilon`,
  the points nearest to the sticks do, since the others cannot reach them.

  Args:
    max_points: The maximum number of changed points. A fifth of them are tips.
    step_size: The Frobenius norm of a step.
  """
  descent_key, sample_key, prediction_key = jax.random.split(key, 3)
  clip_to_budget = functools.partial(constraints.clip_moves, epsilon=epsilon)
  perturbation = minimize(
    lambda params, key: losses.odds(model.search(points + params, key), goal),
    descent_key,
    start=jnp.zeros_like(points),
    optimizer=scale_to_norm(step_size),
    steps=steps,
    project=clip_to_budget,
    draws=model.draws,
  )
  changed_count = min(max_points, len(points))
  tip_count = -(-changed_count // _POINTS_PER_STICK)
  ranking = jnp.argsort(-linalg.safe_norm(perturbation, -1))
  tip_indices, other_indices = jnp.split(ranking, [tip_count])
  tips = (points + perturbation)[tip_indices]
  cloud = points.at[tip_indices].set(tips)
  if sample_count := changed_count - tip_count:
    bases = points[neighbors.nearest(tips, points)]
    samples = sample_sticks(bases, tips, sample_count, sample_key)
    if epsilon is None:
      indices = other_indices[-sample_count:]
    else:
      indices = other_indices[assignment.match(samples, points[other_indices])]
    cloud = cloud.at[indices].add(clip_to_budget(samples - points[indices]))
  return FinalCloud(cloud, prediction_key)


def sample_sticks(
  bases: Float[Array, "t 3"], tips: Float[Array, "t 3"], count: int, key: PRNGKeyArray
) -> Float[Array, "count 3"]:
  """Assigns `count` points to the sticks by length, evenly spaced from each base."""
  stick_key, noise_key = jax.random.split(key)
  lengths = linalg.safe_norm(tips - bases, -1) + 1e-30  # All may be zero.
  sticks = jax.random.categorical(stick_key, jnp.log(lengths), shape=(count,)).sort()
  start, end = (jnp.searchsorted(sticks, sticks, side) for side in ("left", "right"))
  fractions = ((jnp.arange(count) - start) / (end - start))[:, None].astype(tips.dtype)
  noise = _THICKNESS * jax.random.normal(noise_key, (count, 3), tips.dtype)
  return bases[sticks] + fractions * (tips - bases)[sticks] + noise
