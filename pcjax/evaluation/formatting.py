"""Formats summaries as text, for the command line, plots and reports."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from pcjax.evaluation.statistics import Rate

NO_LABELS_NOTICE = "The clouds have no labels, so the model's own predictions stand in."
DEFENSE_SETTING_SUFFIXES = {
  None: "",
  "blind": ", to which the attack is blind",
  "through": ", which the attack goes through",
  "unknown": ", which the attack may or may not have seen",
}
RATE_TITLES = {
  "clean_accuracy": "Clean accuracy",
  "success_rate": "Success on clouds correct when clean",
  "success_rate_all": "Success on all clouds",
}
RESCAN_RATE_TITLES = {
  "rescan_accuracy": "Accuracy on new scans without the patch",
  "rescan_success_rate": "Success on those scans with the patch",
}


class MetricFormat(NamedTuple):
  """A metric's title, and the format specification of its values."""

  title: str
  spec: str


METRIC_FORMATS = {
  "points_changed": MetricFormat("Points changed", ".1f"),
  "chamfer": MetricFormat("Chamfer distance (CD)", ".2e"),
  "hausdorff": MetricFormat("Hausdorff distance (HD)", ".2e"),
  "longest_move": MetricFormat("Longest move", ".3f"),
  "l2_frobenius": MetricFormat("Frobenius norm", ".3f"),
  "l2_mean": MetricFormat("Mean move", ".2e"),
  "regularity": MetricFormat("Regularity (GR)", ".3f"),
  "curvature": MetricFormat("Curvature (Curv)", ".2e"),
  "emd": MetricFormat("Earth mover's distance (EMD)", ".2e"),
}


def shorten_name(name_or_path: str) -> str:
  """Returns a path's basename, so that shared reports omit directories."""
  return PurePath(name_or_path).name or name_or_path


def get_model_name(summary: Mapping[str, Any]) -> str:
  """Returns the name of a summary's model, or else the basename of its --model flag."""
  flag_value = summary.get("settings", {}).get("model", "an unnamed model")
  return summary.get("model") or shorten_name(flag_value)


def describe_model(summary: Mapping[str, Any]) -> str:
  """Returns the name of a summary's model, followed by its defense if it has one."""
  name = get_model_name(summary)
  return f"{name}, behind {summary['defense']}" if summary.get("defense") else name


def format_title(summary: Mapping[str, Any]) -> str:
  """Returns the names of the attack, the model and any defense."""
  return f"{summary['attack']} on {describe_model(summary)}"


def format_rate(summary: Mapping[str, Any], name: str) -> str:
  """Returns the rate `name` of `summary`, with its counts and interval."""
  rate = Rate.from_summary(summary, name)
  if rate.interval is None:
    return "undefined (no such clouds)"
  counts, (low, high) = f"{rate.count}/{rate.total}", rate.interval
  return f"{rate.fraction:.1%} ({counts}; 95% interval {low:.1%} to {high:.1%})"
