"""The messages of workflows. They go to `LOGGER`, which the command line prints."""

import logging
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import special

from pcjax.data.dataset import Dataset
from pcjax.evaluation import formatting, up_axis
from pcjax.evaluation.audit import sanity_checks
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier
from pcjax.terminal import escape_control_characters

LOGGER = logging.getLogger("pcjax.workflows")

_MAX_LISTED_FILES = 5
_DISTORTION_TEMPLATES = (  # One mapping per line.
  {
    "points_changed": "{} points",
    "chamfer": "CD {}",
    "hausdorff": "HD {} (squared, two-way)",
    "l2_frobenius": "Frobenius norm {}",
  },
  {
    "l2_mean": "mean move {}",
    "regularity": "GR {}",
    "curvature": "Curv {}",
    "emd": "EMD {}",
  },
)


def log_line(text: str) -> None:
  """Logs `text` as one line, even if a user-supplied name in it has a newline."""
  LOGGER.info(escape_control_characters(text))


def log_data(data: Dataset) -> None:
  """Logs the data set that was recognized, subsampling, and skipped files."""
  if data.source:
    log_line(f"Data: {data.source} (n = {len(data):,})")
  if data.reduced_from:
    sizes = f"{data.reduced_from:,} points are sampled down to {data.clouds.shape[1]:,}"
    log_line(f"Clouds of up to {sizes}.")
  if data.labels is not None and data.is_up_assumed:
    _log_up_axes(data)
  log_skipped_files(data.skipped)


def _log_up_axes(data: Dataset) -> None:
  for up, count in Counter(frame.up for frame in data.frames).items():
    log_line(
      f"Taking {up} as up in {count} of {len(data)} clouds; --up overrides that."
    )


def log_skipped_files(names: Collection[str]) -> None:
  """Logs the unreadable files. A warning has given the cause for each."""
  if count := len(names):
    listing = ", ".join(list(names)[:_MAX_LISTED_FILES])
    listing += ", ..." if count > _MAX_LISTED_FILES else ""
    log_line(f"Skipped {count:,} unreadable file{'s' * (count > 1)}: {listing}")


def log_missing_labels() -> None:
  """Logs that the predictions on the clean clouds serve as labels."""
  log_line(formatting.NO_LABELS_NOTICE)


def log_model(model: Classifier, defense_setting: str | None = None) -> None:
  """Logs the model's name, its defense, and whether the attack saw that defense."""
  log_line(f"Model: {model.name or 'unnamed'}")
  if source := normal_inputs.find_source(model):
    log_line(f"Normals: {source.describe()}")
  if model.defense:
    suffix = formatting.DEFENSE_SETTING_SUFFIXES[defense_setting]
    log_line(f"Defense: {model.defense}{suffix}. Figures are with it in place.")


def log_predictions(
  model: Classifier,
  data: Dataset,
  logits: Float[np.ndarray, "b classes"],
  key: PRNGKeyArray,
) -> None:
  """Logs each prediction, and its label or else its class with the other up axis."""
  predictions, confidences = logits.argmax(-1), special.softmax(logits, -1).max(-1)
  if data.labels is None:
    _log_up_axes(data)
    other_axes = ["z" if frame.up == "y" else "y" for frame in data.frames]
    alternatives = up_axis.predict_with_axes(model, data, other_axes, key)
    suffixes = [f"if {up} is up" for up in other_axes]
  else:
    alternatives, suffixes = data.labels, ["by its label"] * len(data)
  for index, name in enumerate(data.names):
    line = f"{name}: {model.class_name(predictions[index])}"
    line += "" if model.access == "labels" else f" ({confidences[index]:.0%})"
    if alternatives[index] != predictions[index]:
      line += f"; {model.class_name(alternatives[index])} {suffixes[index]}"
    log_line(line)


def log_clean_accuracy(summary: Mapping[str, Any], num_classes: int) -> None:
  """Logs the accuracy, and warns if it is so low that the input is likely wrong."""
  _log_rate(summary, "clean_accuracy")
  if sanity_checks.is_near_chance(summary["clean_accuracy"], num_classes):
    message = "The clean accuracy is low: check the data's class order and --up."
    warnings.warn(message, stacklevel=1)


def log_success(summary: Mapping[str, Any]) -> None:
  """Logs the success rates and the mean distortion."""
  for name in ("success_rate", "success_rate_all", *formatting.RESCAN_RATE_TITLES):
    if name in summary:
      _log_rate(summary, name)
  if (queries := summary.get("queries")) and queries["median"] is not None:
    log_line(
      "Queries when fooled: median {median:,.0f}, mean {mean:,.0f}".format(**queries)
    )
  if distortion := summary["distortion"]:
    lines = (
      ", ".join(
        template.format(format(distortion[name], formatting.METRIC_FORMATS[name].spec))
        for name, template in templates.items()
        if distortion.get(name) is not None
      )
      for templates in _DISTORTION_TEMPLATES
    )
    LOGGER.info("Mean distortion when fooled: %s", ",\n  ".join(filter(None, lines)))


def _log_rate(summary: Mapping[str, Any], name: str) -> None:
  title = (formatting.RATE_TITLES | formatting.RESCAN_RATE_TITLES)[name]
  log_line(f"{title}: {formatting.format_rate(summary, name)}")
