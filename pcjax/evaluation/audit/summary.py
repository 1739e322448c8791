"""An audit's accuracy curves, from the suite's result for each cloud."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.evaluation.audit import suite
from pcjax.evaluation.audit.suite import SuiteResult
from pcjax.evaluation.statistics import Summary, summarize_rate
from pcjax.models.classifier import Classifier

DEFAULT_EPSILON = 0.02
CURVES = {
  "by_epsilon": (suite.BY_EPSILON, suite.EPSILONS),
  "by_points": (suite.BY_POINTS, suite.POINT_COUNTS),
}


def summarize_accuracies(
  model: Classifier, data: Dataset, result: SuiteResult
) -> Summary:
  """Returns the accuracies overall and by class, and each cloud's minimum budgets."""
  labels, (clean, accuracy) = data.require_labels(), map(np.asarray, result[:2])
  attack_indices = np.asarray(result.attack)
  default_accuracy = accuracy[:, suite.EPSILONS.index(DEFAULT_EPSILON)]
  return {
    "suite_revision": suite.REVISION,
    **_summarize_curves(clean, accuracy),
    **summarize_rate("robust_accuracy", default_accuracy),
    "classes": {
      model.class_name(c): _summarize_curves(clean[labels == c], accuracy[labels == c])
      for c in np.unique(labels)
    },
    "rows": [
      {
        "name": name,
        "label": model.class_name(labels[index]),
        "clean_accuracy": float(clean[index]),
        **{
          curve: _find_min_successful_budget(
            budgets, accuracy[index, columns], attack_indices[index, columns]
          )
          for curve, (columns, budgets) in CURVES.items()
        },
      }
      for index, name in enumerate(data.names)
    ],
  }


def get_budget_index(epsilon: float | None, points: int | None) -> tuple[str, int]:
  """Returns a budget's curve and its index there; by default of `DEFAULT_EPSILON`."""
  if epsilon is not None and points is not None:
    raise InputError("A budget is either an epsilon or a number of points, not both.")
  curve = "by_epsilon" if points is None else "by_points"
  requested = next(b for b in (points, epsilon, DEFAULT_EPSILON) if b is not None)
  budgets: Sequence[float] = CURVES[curve][1]
  if requested not in budgets:
    choices = ", ".join(map(str, budgets))
    raise InputError(f"The suite has no budget {requested}. It has {choices}.")
  return curve, budgets.index(requested)


def format_budget(curve: str, budget: float) -> str:
  """Returns a budget with its unit."""
  return (
    f"ε = {budget}" if curve == "by_epsilon" else f"{budget} point{'s' * (budget > 1)}"
  )


def _summarize_curves(
  clean: Float[np.ndarray, " b"], accuracy: Float[np.ndarray, "b budgets"]
) -> Summary:
  curves = {
    curve: [
      {"budget": budget, **summarize_rate("accuracy", values)}
      for budget, values in zip(budgets, accuracy[:, columns].T, strict=True)
    ]
    for curve, (columns, budgets) in CURVES.items()
  }
  return {"clouds": len(clean), **summarize_rate("clean_accuracy", clean), **curves}


def _find_min_successful_budget(
  budgets: Sequence[float], accuracy: np.ndarray, attack: np.ndarray
) -> dict[str, Any] | None:
  """Returns the smallest budget at which an attack leaves an accuracy below 0.5."""
  for index in np.flatnonzero((accuracy < 0.5) & (attack >= 0)).tolist():
    return {"budget": budgets[index], "attack": suite.ATTACKS[attack[index]]}
  return None
