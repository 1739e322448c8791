"""Loss terms that attacks minimize."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, ScalarLike

from pcjax.attacks.criteria import Criterion, Goal
from pcjax.errors import InputError
from pcjax.geometry import distances, local_surface
from pcjax.types import Cloud, Logits

LossName = Literal["cross_entropy", "odds", "margin"]

_MIN_DLR_DENOMINATOR = 1e-12


def margin(
  logits: Logits, goal: Criterion, confidence: ScalarLike = 0.0
) -> Float[Array, ""]:
  """Carlini and Wagner's hinge loss, zero once `goal` is met by `confidence`."""
  return jax.nn.relu(goal.margin(logits) + confidence + 2 * goal.safety_margin)


def compute_steep_hinge(logits: Logits, goal: Criterion) -> Float[Array, ""]:
  """Returns twice the hinge loss, which prioritizes success over a small distortion."""
  return 2 * margin(logits, goal)


def compute_label_logit_loss(logits: Logits, goal: Goal) -> Float[Array, ""]:
  """Adds the label's centered logit, which favors no other class, to the hinge."""
  mean_logit = logits.mean(where=logits > -jnp.inf)
  return logits[goal.label] - mean_logit + compute_steep_hinge(logits, goal)


def cross_entropy(logits: Logits, goal: Goal) -> Float[Array, ""]:
  """The negative cross-entropy of the label, or the cross-entropy of the target."""
  # Through a softmax, a probability that rounds to 1 would lose its own gradient.
  if goal.target is None:
    return -jax.nn.softplus(-odds(logits, goal))
  return jax.nn.softplus(odds(logits, goal))


def odds(logits: Logits, goal: Goal) -> Float[Array, ""]:
  """The log-odds against `goal`.

  Its gradient is parallel to `cross_entropy`'s, but does not vanish at high confidence.
  """
  log_odds = compute_log_odds(logits, goal.class_index)
  return -log_odds if goal.target is None else log_odds


def compute_dlr(logits: Logits, goal: Goal) -> Float[Array, ""]:
  """Returns the margin over the gap between the first and third largest logits."""
  first, _, third = _get_largest_logits(logits, 3)
  return goal.margin(logits) / (first - third + _MIN_DLR_DENOMINATOR)


def compute_targeted_dlr(
  logits: Logits, label: Int[ArrayLike, ""], target: Int[ArrayLike, ""]
) -> Float[Array, ""]:
  """Returns the logit of `label` minus that of `target`, scaled as in targeted APGD."""
  first, _, third, fourth = _get_largest_logits(logits, 4)
  denominator = first - (third + fourth) / 2 + _MIN_DLR_DENOMINATOR
  return (logits[label] - logits[target]) / denominator


def _get_largest_logits(logits: Logits, count: int) -> Float[Array, " count"]:
  """Returns them in descending order; the smallest finite one replaces a masked one."""
  if len(logits) < count:
    raise InputError(
      f"This DLR loss needs {count} classes, but the model has {len(logits)}. Use "
      "loss=cross_entropy."
    )
  lowest = jnp.where(logits > -jnp.inf, logits, jnp.inf).argmin()
  largest = jax.lax.top_k(logits, count)[0]
  return jnp.where(largest > -jnp.inf, largest, logits[lowest])


def compute_loss_by_name(name: LossName, logits: Logits, goal: Goal) -> Array:
  """Returns `cross_entropy`, `odds`, or `margin` with a confidence of zero."""
  functions = {"cross_entropy": cross_entropy, "odds": odds, "margin": margin}
  return functions[name](logits, goal)  # type: ignore[operator]


def compute_log_odds(logits: Logits, class_index: Int[ArrayLike, ""]) -> Array:
  """Returns the log-odds against a class; its cross-entropy is their softplus."""
  is_other_class = jnp.arange(len(logits)) != class_index
  return jax.nn.logsumexp(logits, where=is_other_class) - logits[class_index]


def chamfer_sum(
  a: Cloud, b: Float[Array, "m 3"], hausdorff_weight: ScalarLike | None = None
) -> Float[Array, ""]:
  """The mean squared nearest-neighbor distance from `a` to `b`, plus the reverse.

  `hausdorff_weight` adds that multiple of the largest squared distance from `a` to `b`.
  """
  a_to_b, b_to_a = distances.compute_bidirectional_distances(a, b)
  total = a_to_b.mean() + b_to_a.mean()
  return total if hausdorff_weight is None else total + hausdorff_weight * a_to_b.max()


def outlier_spacing(points: Cloud) -> Float[Array, ""]:
  """The mean, over all points, of the outliers' squared distance to 5 neighbors."""
  is_outlier, spacings = local_surface.find_outliers(points, 5, 1.05, approximate=True)
  return (is_outlier * spacings).mean()
