"""Models of known robustness, and an attack with a known result."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import pcjax
from tests.support import toys

# The mean model predicts the sign of the mean x, so an offset is the smallest valid ε.
OFFSETS = np.float32([-0.01, 0.001, 0.003, 0.007, 0.015, 0.03, 0.07, 0.14, 0.25])
_BALL = 0.7 * toys.make_clouds(1)[0]
CLOUDS = _BALL - _BALL.mean(0) + OFFSETS[:, None, None] * np.float32([1, 0, 0])
LABELS = np.zeros(len(CLOUDS), int)


def _compute_mean_logits(parameters, points, key):
  gain, slope, noise, step, branch_gain = parameters
  quantized = jnp.round(points / jnp.where(step > 0, step, 1)) * step
  mean = jnp.where(step > 0, quantized, points)[:, 0].mean()
  mean += (slope - 1) * (mean - jax.lax.stop_gradient(mean))
  logit = gain * mean + branch_gain * points[:, 1].mean()
  return jnp.stack([logit + noise * jax.random.normal(key), 0])


def make_mean_model(gain=100, slope=1, noise=0, step=0, branch_gain=0):
  """Returns the mean model. The parameters are traced, so variants share programs.

  Args:
    gain: The factor from the mean x to the logit.
    slope: A factor on the gradient only.
    noise: The standard deviation of the logit.
    step: If positive, the quantization step of x.
    branch_gain: The factor of the mean y, which is not quantized.
  """
  parameters = jnp.float32([gain, slope, noise, step, branch_gain])
  apply_fn = Partial(_compute_mean_logits, parameters)
  return pcjax.Classifier(apply_fn, num_points=toys.POINTS)


def audit_model(model, **settings):
  settings = {"surrogate": make_mean_model(), "progress": False} | settings
  return pcjax.evaluate(model, CLOUDS, LABELS, **settings)


def make_width_model():
  """Predicts `wide` once a point is beyond x = 1.3. Two names look like formulas."""

  def compute_logits(points):
    return jnp.stack([1.3, points[:, 0].max(), 0.0])

  class_names = "=1+1", "wide", "@c"
  return pcjax.as_classifier(compute_logits, class_names=class_names, num_points=64)


def perturb_two_points(model, points, label, key, *, target=None, keep=64):
  """Moves the first two points, and removes those from index `keep` on."""
  goal, mask = pcjax.attacks.Goal(label, target), jnp.arange(len(points)) < keep
  moved = points.at[0, 0].set(1.5).at[1, 1].add(0.25)
  return pcjax.attacks.conclude(model, goal, moved, key, mask)
