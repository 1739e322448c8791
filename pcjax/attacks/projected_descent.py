"""Gradient descent with steps of a fixed norm, shared by IFGM, PGD and SI-Adv."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.criteria import Goal
from pcjax.attacks.optimization import Iterate, scale_to_norm, shift_points
from pcjax.attacks.result import FinalCloud
from pcjax.errors import InputError
from pcjax.models.classifier import Classifier
from pcjax.options import MaybeScalar, validate_value
from pcjax.types import Cloud, Logits

LossName = Literal["margin", "cross_entropy"]
LossFunction = Callable[[Logits, Goal], Float[Array, ""]]

_RADIUS_PER_COORDINATE = 0.08
_STEPS_PER_RADIUS = 50
_STEPS_PER_BOX_RADIUS = 10


class _LossRule:
  """A `LossName` or a `LossFunction`."""

  is_static = True

  def validate_option(self, name: str, value: Any) -> Any:
    return value if callable(value) else validate_value(name, value, LossName)


Loss = Annotated[LossName | LossFunction, _LossRule()]


def build_options(
  points: Cloud,
  epsilon: MaybeScalar,
  norm: constraints.Norm,
  l2_radius: MaybeScalar,
  step_size: MaybeScalar,
  *,
  random_start: bool,
) -> dict[str, Any]:
  """Returns the options of `shift_points` for the budget and steps of IFGM or PGD."""
  if norm == "l2":
    if l2_radius is None:
      l2_radius = _RADIUS_PER_COORDINATE * points.size**0.5
    step_size = l2_radius / _STEPS_PER_RADIUS if step_size is None else step_size
    optimizer, noise = scale_to_norm(step_size), l2_radius / points.size**0.5
  elif epsilon is None:
    raise InputError("norm=linf needs a finite epsilon, not None.")
  else:
    step_size = epsilon / _STEPS_PER_BOX_RADIUS if step_size is None else step_size
    optimizer, noise = optax.sign_sgd(step_size), epsilon

  def constrain_moves(moves: Cloud) -> Cloud:
    if epsilon is not None and norm == "linf":
      moves = constraints.project_moves(moves, epsilon, norm)
    return moves if l2_radius is None else constraints.clip_norm(moves, l2_radius)

  options: dict[str, Any] = {"optimizer": optimizer, "constrain": constrain_moves}
  if random_start:
    options |= {
      "noise": noise,
      "draw": functools.partial(jax.random.uniform, minval=-1),
    }
  return options | {"epsilon": epsilon if norm == "l2" else None}


def run_projected_descent(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  loss: Loss,
  **options: Any,
) -> FinalCloud:
  """Runs `shift_points` with `options`; with the margin loss, until a success."""

  def compute_loss(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, Iterate]:
    # A hinge would be zero where `model.search` is wrong but `model.exact` is not yet.
    logits = model.search(cloud, key)
    if not callable(loss):
      value = goal.margin(logits) if loss == "margin" else losses.odds(logits, goal)
    elif jnp.shape(value := loss(logits, goal)):
      raise InputError(f"loss must return a scalar, not shape {list(value.shape)}.")
    return value, Iterate(cloud, logits)

  key, prediction_key = jax.random.split(key)
  options["stop_at_success"] = loss == "margin"
  best = shift_points(model, goal, points, key, objective=compute_loss, **options)
  return FinalCloud(best.points, prediction_key)
