"""Point removal guided by gradients, shared by HighSal, LowSal and CritOcc."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from pcjax.attacks import losses
from pcjax.attacks.criteria import Goal
from pcjax.attacks.eot import map_over_keys
from pcjax.attacks.result import FinalCloud
from pcjax.errors import InputError
from pcjax.geometry import linalg
from pcjax.geometry.masking import refill
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Logits, Mask


def compute_removal_gradient(
  model: Classifier,
  loss: Callable[[Logits], Float[Array, ""]],
  points: Cloud,
  mask: Mask,
  key: PRNGKeyArray,
) -> Cloud:
  """Returns the gradient of `loss` on the logits of the points in `mask`."""
  grad_fn = jax.grad(lambda points, key: loss(model.search(refill(points, mask), key)))
  gradients = map_over_keys(lambda key: grad_fn(points, key), key, model.draws)
  return jnp.nan_to_num(gradients).mean(0)


def run_saliency_attack(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  count: int,
  per_step: int,
  sign: int,
) -> FinalCloud:
  """Validates `count`, and removes points with `drop_salient_points`."""
  if count >= len(points):
    raise InputError(f"Cannot remove max_points={count} of {len(points)} points.")
  key, prediction_key = jax.random.split(key)
  per_step = min(per_step, count)
  mask = drop_salient_points(model, goal, points, key, count, per_step, sign)
  return FinalCloud(points, prediction_key, mask)


def drop_salient_points(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  count: int | Int[Array, ""],
  per_step: int,
  sign: int = 1,
) -> Mask:
  """Returns the mask without the `count` points of largest saliency times `sign`."""

  def drop_points(step: Int[Array, ""], mask: Mask) -> Mask:
    step_key = jax.random.fold_in(key, step)
    gradient = compute_removal_gradient(
      model, lambda logits: losses.odds(logits, goal), points, mask, step_key
    )
    offsets = points - jnp.nanmedian(jnp.where(mask[:, None], points, jnp.nan), 0)
    saliency = linalg.safe_norm(offsets, -1) * (offsets * gradient).sum(-1)
    # Unlike `top_k`, a sort treats zeros of either sign as equal.
    ranking = jnp.argsort(jnp.where(mask, -sign * jnp.nan_to_num(saliency), jnp.inf))
    exceeds_count = step * per_step + jnp.arange(per_step) >= count
    return mask.at[ranking[:per_step]].min(exceeds_count)

  full_mask = jnp.ones_like(points[:, 0], bool)
  return jax.lax.fori_loop(0, -(-count // per_step), drop_points, full_mask)
