"""The gradient of a surrogate model, which orders the queries of an attack."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pcjax.attacks.criteria import Goal
from pcjax.attacks.saliency import compute_removal_gradient
from pcjax.geometry import linalg
from pcjax.models import ensembles
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


def compute_descent_direction(
  surrogate: Classifier, model: Classifier, goal: Goal, points: Cloud, key: PRNGKeyArray
) -> Cloud:
  """Returns the negative gradient of the surrogate's margin, with a norm of 1 or 0.

  `model` is not called: it only defines the classes that `goal` refers to.
  """
  surrogate = ensembles.align_classes(surrogate, model, "surrogate")
  mask = jnp.ones(len(points), bool)
  gradient = compute_removal_gradient(surrogate, goal.margin, points, mask, key)
  return -linalg.normalize(gradient)
