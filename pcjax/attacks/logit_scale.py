"""The scale of a model's logits, which makes attacks independent of its temperature.

Constants in logit units are calibrated for a scale of 1, about the bundled PointNet's.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from pcjax.attacks.criteria import Goal
from pcjax.attacks.options import Target
from pcjax.geometry.linalg import compute_radius
from pcjax.models.classifier import Classifier
from pcjax.models.incremental import wrap_logits
from pcjax.types import Cloud, Label, Logits

_PROBE_SEMI_AXES = ((1.0, 0.15, 0.6), (0.25, 1.0, 0.25))  # A disk and a rod.
_REFERENCE_RANGE = 28.0


def estimate_logit_scale(model: Classifier, points: Cloud) -> Float[Array, ""]:
  """Returns a positive scale that is proportional to the model's logits.

  It measures the largest change in a difference of two logits when an ellipsoid of
  the same size replaces `points`. Unlike the spread of the clean logits, this neither
  vanishes on a two-class boundary nor grows with a masked class. It needs no gradient.
  """
  directions = np.random.default_rng(0).normal(size=points.shape)
  directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
  ellipsoids = (directions * np.array(_PROBE_SEMI_AXES)[:, None]).astype(points.dtype)
  probes = points.mean(0) + compute_radius(points) * ellipsoids
  # With one key for all clouds, a randomized model's noise mostly cancels.
  logits = jax.lax.map(
    lambda cloud: model.search(cloud, jax.random.key(0)),
    jnp.concatenate([points[None], probes]),
  ).astype(jnp.float32)
  changes = logits[1:] - logits[0]
  is_finite = jnp.isfinite(changes)
  ranges = changes.max(-1, initial=-jnp.inf, where=is_finite) - changes.min(
    -1, initial=jnp.inf, where=is_finite
  )
  # The clean margin is a lower bound, for a model that the probes do not affect.
  first, second = jax.lax.top_k(logits[0], 2)[0]
  scale = jnp.maximum(jax.nn.relu(ranges).mean(), first - second) / _REFERENCE_RANGE
  return jax.lax.stop_gradient(jnp.where((scale > 0) & (scale < jnp.inf), scale, 1))


def normalize_logits(model: Classifier, points: Cloud) -> Classifier:
  """Returns `model` with its logits divided by their scale at the cloud `points`."""
  scale = estimate_logit_scale(model, points)
  return dataclasses.replace(
    model,
    exact=Partial(_divide_logits, model.exact, scale),
    fast=model.fast and wrap_logits(model.fast, _divide_logits, scale),
    features=None,
  )


def create_goal(
  model: Classifier, points: Cloud, label: Label, target: Target = None
) -> Goal:
  """Returns a `Goal` whose safety margin follows the scale of the model's logits."""
  return Goal(label, target, estimate_logit_scale(model, points))


def _divide_logits(compute_logits: Partial, scale: Array, *inputs: Any) -> Logits:
  return compute_logits(*inputs) / scale
