"""Sanity checks of an audit, and the accuracy threshold of `--fail_below`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.evaluation.audit import suite
from pcjax.evaluation.audit import summary as summaries
from pcjax.evaluation.audit.constant_model import is_constant_model
from pcjax.evaluation.audit.suite import SuiteResult
from pcjax.evaluation.statistics import Rate, Summary
from pcjax.models.classifier import Classifier

# The checks after which the accuracy under attack is no evidence of robustness.
GRADIENT_MASKING_CHECKS = (
  *("single_class", "ineffective_attacks", "vanishing_gradients", "transfer_wins"),
)

_CHANCE_MARGIN = 0.2
_MIN_MARGIN_RATIO = 0.01
_TOLERATED_FRACTION = (
  0.05  # Of the clouds, since attacks and random models vary by chance.
)
_MAX_ROBUST_FRACTION = 0.5
_MIN_CLOUD_COUNT = 30  # With fewer, a 95% interval can be over 33 points wide.


class ThresholdResult(NamedTuple):
  """Whether an audit meets an accuracy threshold, and a sentence that says why."""

  passed: bool
  reason: str

  def __bool__(self) -> bool:
    return self.passed

  def __str__(self) -> str:
    return f"{'Passed' if self.passed else 'Failed'}: {self.reason}"


def check_accuracy(
  summary: Summary,
  min_accuracy: float,
  *,
  epsilon: float | None = None,
  points: int | None = None,
) -> ThresholdResult:
  """Passes if the accuracy at a budget is at least `min_accuracy`, and is valid."""
  if not 0 <= min_accuracy <= 1:
    raise InputError(
      f"min_accuracy must be a fraction from 0 to 1, not {min_accuracy}."
    )
  curve, index = summaries.get_budget_index(epsilon, points)
  budget, accuracy = (summary[curve][index][name] for name in ("budget", "accuracy"))
  measured = (
    f"the accuracy at {summaries.format_budget(curve, budget)} is {accuracy:.1%}"
  )
  if accuracy < min_accuracy:
    return ThresholdResult(False, f"{measured}, below {min_accuracy:.1%}.")
  # An audit of suite revision 1 has the accuracies for this check, but did not run it.
  failed = summary["checks"] | _check_largest_budget(
    Rate.from_summary(summary, "clean_accuracy").count,
    Rate.from_summary(summary["by_epsilon"][-1], "accuracy").count,
  )
  if reason := _get_invalid_reason(failed):
    return ThresholdResult(False, f"{measured}, but a check puts it in doubt. {reason}")
  return ThresholdResult(True, f"{measured}.")


def list_warnings(summary: Summary) -> list[str]:
  """Returns the messages of the failed checks, and the limits of a small sample."""
  messages, cloud_count = list(summary["checks"].values()), summary["clouds"]
  if cloud_count < _MIN_CLOUD_COUNT:
    low, high = Rate(cloud_count / 2, cloud_count).interval or (0, 1)
    messages.append(
      f"With only {cloud_count} cloud{'s' * (cloud_count > 1)}, an accuracy of 50% has "
      f"a 95% interval from {low:.0%} to {high:.0%}. So small a sample can show that "
      "the model is vulnerable, but not that it is robust."
    )
  return messages


def run_checks(
  model: Classifier,
  data: Dataset,
  logits: Float[np.ndarray, "b classes"],
  result: SuiteResult,
  key: PRNGKeyArray,
  no_surrogate_reason: str | None,
) -> Summary:
  """Returns the entries `checks`, `valid` and `invalid_reason` of an audit's summary.

  Args:
    model: The audited model.
    data: The clean clouds, with labels.
    logits: The model's logits on them.
    result: The suite's results on them.
    key: A JAX random key, for a random model.
    no_surrogate_reason: The reason why there is no surrogate, if there is none.
  """
  failed, predictions = {}, logits.argmax(-1)
  if is_constant_model(model, data, predictions, key):
    failed["single_class"] = (
      f"The model predicts one class, {model.class_name(predictions[0])}, for clouds "
      "of different shapes, so its accuracy says nothing about robustness."
    )
  failed |= find_failed_checks(
    result, logits.shape[-1], model.draws, no_surrogate_reason
  )
  reason = _get_invalid_reason(failed)
  return {"checks": failed, "valid": reason is None, "invalid_reason": reason}


def is_near_chance(accuracy: float, num_classes: int) -> bool:
  """Whether `accuracy` is so low that the input, not the model, is likely at fault."""
  return accuracy < 1 / num_classes + _CHANCE_MARGIN


def find_failed_checks(
  result: SuiteResult, num_classes: int, draws: int, no_surrogate_reason: str | None
) -> dict[str, str]:
  """Returns a message for each failed check, by the check's name."""
  failed, correct = {}, result.clean > 0
  if is_near_chance(accuracy := float(result.clean.mean()), num_classes):
    failed["near_chance"] = (
      f"Clean accuracy is {accuracy:.0%}, near chance ({1 / num_classes:.0%}), so the "
      "other figures mean little. Check the class order and the up axis."
    )
  robust_count = result.accuracy[:, suite.BY_EPSILON][:, -1].sum()
  failed |= _check_largest_budget(float(result.clean.sum()), float(robust_count))
  vanishing_count = (result.reach < _MIN_MARGIN_RATIO)[correct].sum()
  if vanishing_count > _TOLERATED_FRACTION * correct.sum():
    failed["vanishing_gradients"] = (
      f"Gradients vanish on {vanishing_count} of {correct.sum()} clouds, so the model "
      "is likely less robust than it seems. Give logits, not probabilities, and pass "
      "gradients through any rounding."
    )
  if draws > 1:
    failed["random"] = (
      f"The model is random. Each step of an attack averages {draws} draws, and each "
      "accuracy is a mean over further ones."
    )
  gains = np.sum(result.direct - result.accuracy, 0)[suite.BY_EPSILON]
  if gains.max() > _TOLERATED_FRACTION * correct.sum():
    failed["transfer_wins"] = (
      f"At ε = {suite.EPSILONS[gains.argmax()]}, a transferred attack beats the direct "
      f"one on {gains.max():.3g} of {correct.sum()} clouds. The gradients mislead, so "
      "the model may be less robust than it seems."
    )
  if no_surrogate_reason:
    failed["no_transfer"] = f"Transfer is left out: {no_surrogate_reason}."
  return failed


def _check_largest_budget(correct_count: float, robust_count: float) -> dict[str, str]:
  """Fails if most correct clouds stay correct at the largest ε."""
  # Rounds as `Rate` does, so that a stored summary gives the same result.
  correct_count, robust_count = round(correct_count, 2), round(robust_count, 2)
  if robust_count <= _MAX_ROBUST_FRACTION * correct_count:
    return {}
  return {
    "ineffective_attacks": (
      f"{robust_count:g} of {correct_count:g} correct clouds stay correct at ε = "
      f"{suite.EPSILONS[-1]}, which is enough to change a shape. The attacks likely "
      "fail on this model, so its accuracy is overstated. Pass gradients through any "
      "rounding, or give a surrogate."
    )
  }


def _get_invalid_reason(failed: dict[str, str]) -> str | None:
  return next(
    (failed[name] for name in GRADIENT_MASKING_CHECKS if name in failed), None
  )
