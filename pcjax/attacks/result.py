"""The result of an attack, and the final classification that produces it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcjax.attacks.criteria import Criterion
from pcjax.geometry.masking import refill
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Mask


class AttackResult(NamedTuple):
  """One attacked cloud; from `pcjax.run`, each field has a leading batch axis.

  Attributes:
    points: Exactly the array that was classified.
    mask: False for each removed point, whose row of `points` repeats a remaining one.
    prediction: The exact model's class for `points`.
    success: Whether that class meets the goal.
  """

  points: Float[Array, "*b n 3"]
  mask: Bool[Array, "*b n"]
  prediction: Int[Array, "*b"]
  success: Bool[Array, "*b"]


class QueryResult(NamedTuple):
  """The result of an attack of the family `query`: an `AttackResult`, and its cost.

  Attributes:
    points: Exactly the array that was classified.
    mask: All true, since no point is removed.
    prediction: The exact model's class for `points`.
    success: Whether that class meets the goal.
    query_count: The number of clouds that the model classified, including the clean
      cloud and `points`.
  """

  points: Float[Array, "*b n 3"]
  mask: Bool[Array, "*b n"]
  prediction: Int[Array, "*b"]
  success: Bool[Array, "*b"]
  query_count: Int[Array, "*b"]


class FinalCloud(NamedTuple):
  """What a search returns to `define_attack`, which passes it to `conclude`.

  Attributes:
    points: The cloud to classify.
    key: The key for a randomized model's prediction, which the search has not used.
    mask: The remaining points, if the attack removes any.
  """

  points: Cloud
  key: PRNGKeyArray
  mask: Mask | None = None


def conclude(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  mask: Mask | None = None,
) -> AttackResult:
  """Classifies a final cloud with `model.exact`, without the points outside `mask`."""
  points = points.astype(jnp.float32)  # Results are stored in float32.
  points = points if mask is None else refill(points, mask)
  # The barrier makes the classified array identical to the returned one.
  points = jax.lax.optimization_barrier(jax.lax.stop_gradient(points))
  logits = model.exact(points, key)
  mask = jnp.ones(len(points), bool) if mask is None else mask
  return AttackResult(points, mask, logits.argmax(), goal.met(points, logits))
