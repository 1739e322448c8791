"""`Audit`: a finished audit, and the reader of its directory."""

import dataclasses
import os
from pathlib import Path

from pcjax.errors import InputError
from pcjax.evaluation import formatting
from pcjax.evaluation.audit import sanity_checks
from pcjax.evaluation.audit import summary as summaries
from pcjax.evaluation.results import Results, load_results
from pcjax.evaluation.statistics import Summary
from pcjax.storage import layouts, transaction, versioning
from pcjax.terminal import escape_control_characters

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
  """The result of `evaluate`.

  Attributes:
    summary: Accuracies, checks and settings: the contents of `audit.json`.
    by_epsilon: Each adversarial cloud of the smallest successful ε, or else clean.
    by_points: The same with the fewest points changed.
    reused_cloud_count: For how many clouds `evaluate` read stored results of the same
      computation instead of attacking them.
  """

  summary: Summary
  by_epsilon: Results
  by_points: Results
  reused_cloud_count: int = 0

  def accuracy(
    self, *, epsilon: float | None = None, points: int | None = None
  ) -> float:
    """Returns the accuracy under attack at a suite budget; by default ε = 0.02."""
    curve, index = summaries.get_budget_index(epsilon, points)
    return self.summary[curve][index]["accuracy"]

  def check_accuracy(
    self,
    min_accuracy: float,
    *,
    epsilon: float | None = None,
    points: int | None = None,
  ) -> sanity_checks.ThresholdResult:
    """Applies `--fail_below`. The result is truthy if `passed`, and has a `reason`."""
    return sanity_checks.check_accuracy(
      self.summary, min_accuracy, epsilon=epsilon, points=points
    )

  def __repr__(self) -> str:
    lines = [f"{'Clean':12}{formatting.format_rate(self.summary, 'clean_accuracy')}"]
    for curve in summaries.CURVES:
      for entry in self.summary[curve]:
        budget = summaries.format_budget(curve, entry["budget"])
        lines.append(f"{budget:12}{formatting.format_rate(entry, 'accuracy')}")
    checks = (f"Check: {text}" for text in sanity_checks.list_warnings(self.summary))
    reuse_notice = (
      f"Reused the stored results of {self.reused_cloud_count:,} of "
      f"{len(self.by_epsilon):,} clouds: the model, data and settings are unchanged."
    )
    notices = [reuse_notice] if self.reused_cloud_count else []
    model = formatting.describe_model(self.summary)
    heading = f"Accuracy of {model} under suite {self.summary['suite']}:"
    surrogate = f"Surrogate: {self.summary['surrogate'] or 'none'}"
    all_lines = [*notices, heading, *lines, surrogate, *checks]
    return "\n".join(map(escape_control_characters, all_lines))


def load_audit(path: str | os.PathLike[str]) -> Audit:
  """Opens the directory that `pcjax evaluate` wrote."""
  directory = Path(path).expanduser()
  transaction.recover_output(directory)
  file = directory / layouts.AUDIT_FILE
  if not (summary := versioning.read_versioned_json(file, FORMAT_VERSION)):
    raise InputError(f"{directory} has no {file.name} that `pcjax evaluate` wrote.")
  by_epsilon, by_points = (load_results(directory / c) for c in summaries.CURVES)
  return Audit(summary, by_epsilon, by_points)
