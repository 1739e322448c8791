"""Success criteria: what makes a cloud adversarial."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pcjax.types import Cloud, Logits

_SAFETY_MARGIN = 1e-3


class Criterion(Protocol):
  """The `goal` of `descend`, `search_constant`, `losses.margin` and `conclude`."""

  @property
  def safety_margin(self) -> Float[Array, ""] | float:
    """How far below zero `margin` must be for a search to record a success.

    It keeps the prediction stable under the rounding of another batch size or machine.
    """

  def margin(self, logits: Logits) -> Float[Array, ""]:
    """Returns a differentiable value that is negative if the criterion is met."""

  def met(self, points: Cloud, logits: Logits) -> Bool[Array, ""]:
    """Returns whether the cloud `points`, which has these `logits`, is a success."""


class Goal(NamedTuple):
  """The `Criterion` that the prediction is `target` or, without one, is not `label`.

  `logit_scale` is the unit of the safety margin, by default 1. `create_goal` sets it.
  """

  label: Int[ArrayLike, ""]
  target: Int[ArrayLike, ""] | None = None
  logit_scale: Float[Array, ""] | None = None

  @property
  def safety_margin(self) -> Float[Array, ""] | float:
    """0.001 times `logit_scale`."""
    return _SAFETY_MARGIN * (1 if self.logit_scale is None else self.logit_scale)

  @property
  def class_index(self) -> Int[ArrayLike, ""]:
    """The class whose logit is compared with the others: `target`, or else `label`."""
    return self.label if self.target is None else self.target

  def margin(self, logits: Logits) -> Float[Array, ""]:
    """Returns the label's logit minus the largest other; for a target, the reverse."""
    is_excluded = jnp.arange(len(logits)) == self.class_index
    # If XLA recomputed these with other rounding, the gradient of `max` would be NaN.
    others = jax.lax.optimization_barrier(jnp.where(is_excluded, -jnp.inf, logits))
    margin = logits[self.class_index] - others.max()
    return margin if self.target is None else -margin

  def met(self, points: Cloud, logits: Logits) -> Bool[Array, ""]:
    """Whether this is a success. Non-finite points, NaN or an invalid label fail."""
    prediction = logits.argmax()
    is_met = (
      prediction != self.label if self.target is None else prediction == self.target
    )
    label_exists = (jnp.arange(len(logits)) == self.label).any()
    return is_met & label_exists & jnp.isfinite(points).all() & ~jnp.isnan(logits).any()
