"""CFG: a transferable attack guided by the importance of intermediate features."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Goal
from pcjax.attacks.eot import map_over_keys
from pcjax.attacks.normal_descent import Projection, descend_along_normals
from pcjax.attacks.options import Budget, MaybeScalar, Normals, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.errors import InputError
from pcjax.geometry import local_surface
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

_DROPOUT_DRAWS = 3


@define_attack(AttackSpec("transfer", "move_all", "published", access="features"))
def cfg(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = 0.18,
  steps: Steps = 200,
  learning_rate: Scalar = 0.01,
  loss: losses.LossName = "cross_entropy",
  penalty_weight: Scalar = 10.0,
  feature_weight: Scalar = 0.008,
  dropout_weight: MaybeScalar = None,
  projection: Projection = "own",
  normals: Normals = None,
) -> FinalCloud:
  """CFG (Critical Feature Guidance): suppresses the most important early features.

  The model must expose the features `early` and `embedding`, as pcjax's networks do.

  Args:
    loss: The name of the adversarial loss in `attacks.losses`.
    penalty_weight: The weight of the penalty: two-way CD plus the next two terms.
    feature_weight: The weight in the penalty of the importance-weighted early features.
    dropout_weight: The weight in the penalty of the squared margin under point dropout.
    projection: As for `pf_attack`.
    normals: The clean cloud's normals, of either sign. By default they are estimated.
  """
  importance_key, key = jax.random.split(key)
  importance = compute_feature_importance(model, points, importance_key)

  def compute_dropout_margin(cloud: Cloud, key: PRNGKeyArray) -> Float[Array, ""]:
    rate_key, point_key, key = jax.random.split(key, 3)
    rate = jax.random.uniform(rate_key, maxval=0.5)
    is_dropped = jax.random.bernoulli(point_key, rate, (len(points), 1))
    return goal.margin(model.search(cloud + is_dropped * (points[0] - points), key))

  def compute_terms(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, Array]:
    features = model.inner(cloud, key)
    penalty = feature_weight * jnp.abs(importance * features["early"]).sum()
    if dropout_weight is not None:
      margins = map_over_keys(
        lambda key: compute_dropout_margin(cloud, key), key, _DROPOUT_DRAWS
      )
      penalty += dropout_weight * (margins**2).mean()
    logits = features["logits"] if "logits" in features else model.search(cloud, key)
    return logits, penalty

  return descend_along_normals(
    model,
    goal,
    points,
    key,
    loss=loss,
    compute_terms=compute_terms,
    penalty_weight=penalty_weight,
    projection=projection,
    normals=local_surface.normals(points) if normals is None else normals,
    optimizer=optax.adam(learning_rate),
    steps=steps,
    epsilon=epsilon,
  )


def compute_feature_importance(
  model: Classifier, points: Cloud, key: PRNGKeyArray
) -> Array:
  """Returns the gradient of the embedding's sum with respect to the early features."""
  shapes = model.feature_shapes(points)
  for name in sorted({"early", "embedding"} - shapes.keys()):
    raise InputError(
      f"cfg needs the inner feature {name!r}, which this model does not expose. "
      "pcjax's networks do; for another, use as_classifier(features=...)."
    )
  grad_fn = jax.grad(lambda offset: model.inner(points, key, offset)["embedding"].sum())
  return grad_fn(jnp.zeros_like(points, shape=shapes["early"]))
