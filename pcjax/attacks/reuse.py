"""The settings of the shortcuts by which `descend` avoids full passes of a model."""

import math
from typing import NamedTuple, Self

from jaxtyping import ScalarLike

from pcjax.attacks.incremental import is_incremental
from pcjax.attacks.linearization import LogitFunction
from pcjax.models.classifier import Classifier


class Reuse(NamedTuple):
  """Which results of a model `descend` reuses between steps. By default, none.

  Attributes:
    refresh_interval: If set, steps call the model's incremental form if it has
      one, and its cache is rebuilt after at most this many steps. It may be traced.
    evaluation_interval: The model is evaluated at least once in this many steps, and
      at each iterate that may be a new best. The other steps use its linearization.
      A randomized model is evaluated at every step.
    max_drift: It is also evaluated once a point has moved this far, relative to the
      cloud's radius.
    final_steps: It is also evaluated at this many steps before the end.
    compute_value: The scalar function of the logits that is linearized, and through
      which the loss depends on them. By default, the goal's margin.
    check_interval: The minimum number of steps between verifications by `model.exact`.
  """

  refresh_interval: ScalarLike | None = None
  evaluation_interval: int = 1
  max_drift: float = math.inf
  final_steps: int = 0
  compute_value: LogitFunction | None = None
  check_interval: int = 25

  @property
  def is_linearized(self) -> bool:
    """Whether any step may use the linearization."""
    return self.evaluation_interval > 1

  def restrict_to(self, model: Classifier) -> Self:
    """Returns the settings without the shortcuts that `model` does not support."""
    return self._replace(
      refresh_interval=self.refresh_interval if is_incremental(model) else None,
      evaluation_interval=self.evaluation_interval if model.draws == 1 else 1,
    )
