"""An attack on both a cloud and its reconstruction, shared by AdvPC and AOF."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from pcjax.attacks import losses
from pcjax.attacks.binary_search import search_constant
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.optimization import Found, Iterate, shift_points
from pcjax.attacks.result import FinalCloud
from pcjax.geometry import linalg
from pcjax.models.classifier import Classifier
from pcjax.options import Scalar
from pcjax.types import Cloud

_NEGLIGIBLE_WEIGHT = 1e-3


def attack_with_reconstruction(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  reconstruct: Callable[[Cloud], Cloud],
  view_weight: Scalar,
  confidence: Scalar,
  rounds: int,
  **options: Any,
) -> FinalCloud:
  """Returns the success of minimum norm whose reconstruction is adversarial too."""

  def compute_loss(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, Iterate]:
    logits = model.search(cloud, key)
    view_logits = model.search(reconstruct(cloud), key)
    loss = (1 - view_weight) * losses.margin(logits, goal, confidence)
    loss += view_weight * losses.margin(view_logits, goal, confidence)
    is_eligible = (goal.margin(view_logits) < 0) | (view_weight < _NEGLIGIBLE_WEIGHT)
    score = jnp.where(is_eligible, linalg.safe_norm(cloud - points), jnp.inf)
    return loss, Iterate(cloud, logits, score)

  def run_round(constant: Array, failure_count: Array, key: PRNGKeyArray) -> Found:
    return shift_points(model, goal, points, key, objective=compute_loss, **options)

  key, prediction_key = jax.random.split(key)
  best = search_constant(model, goal, points, key, attempt=run_round, rounds=rounds)
  return FinalCloud(best.points, prediction_key)
