"""Loads a workflow's clouds, matches them to its model, and classifies them."""

import contextlib
import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from pcjax import validation
from pcjax.data import discovery, loading, scan_preparation, subsets
from pcjax.data.coordinate_frame import require_normalization
from pcjax.data.dataset import Dataset
from pcjax.data.formats.columns import ColumnsSpec, parse_selection
from pcjax.data.preprocessing import LoadOptions
from pcjax.errors import InputError
from pcjax.evaluation import prediction, statistics, up_axis
from pcjax.models.classifier import Classifier
from pcjax.storage import layouts, redaction, results_file
from pcjax.types import HostClouds, HostLabels
from pcjax.workflows import log


@dataclasses.dataclass(frozen=True)
class DataSource:
  """The clean clouds of a workflow.

  Attributes:
    data: A path for `load_clouds`, whose arguments the other attributes are; a loaded
      `Dataset`; or None for the sample shapes.
  """

  data: Dataset | str | os.PathLike[str] | None
  variant: str | None = None
  split: str = "test"
  limit: int | None = None
  up: str | None = None
  seed: int = 0
  columns: ColumnsSpec | None = None
  prepare: bool = True
  remove_ground: bool = False

  @property
  def path(self) -> Path | None:
    if self.data is None or isinstance(self.data, Dataset):
      return None
    return expand_path(self.data, "data")

  def load_for_model(
    self, model: Classifier, *, is_logged: bool = True, keep_size: bool = True
  ) -> Dataset:
    """Returns the clouds with the size, normalization and classes of `model`.

    With `keep_size`, a data set's clouds are whole if `model` takes their size.
    """
    if path := self.path:
      options = LoadOptions(
        model.num_points,
        self.up,
        model.normalization,
        self.seed,
        parse_selection(self.columns),
        self.prepare,
        self.remove_ground,
        keep_size,
      )
      data = loading.load_path(path, self.split, self.variant, self.limit, options)
      if not accepts_size(model, size := data.clouds.shape[1]):
        if size > model.num_points and keep_size:
          return self.load_for_model(model, is_logged=is_logged, keep_size=False)
        if size < model.num_points:
          data = _repeat_points(data, model.num_points)
      if is_logged:
        log.log_data(data)
        scan_preparation.warn_of_findings(
          data.names, data.preparations, self.remove_ground
        )
    elif isinstance(self.data, Dataset):
      data = subsets.apply_limit(self.data, self.limit)
    else:
      from pcjax.data import synthetic  # Its mesh library is slow to import.

      data = synthetic.sample_shapes(num_points=model.num_points, seed=self.seed)
      data = dataclasses.replace(data, normalization=model.normalization)  # No units.
      if not set(data.names) <= set(model.class_names or ()):
        data = dataclasses.replace(data, labels=None, class_names=None)
    return match_classes(data.take(slice(self.limit)), model)

  def list_input_files(self, output_directory: Path) -> list[Path]:
    """Returns the files of the data, which an output must not replace."""
    if isinstance(self.data, Dataset):
      return find_source_runs(self.data.clouds, output_directory)
    return [path, *discovery.list_shape_files(path)] if (path := self.path) else []

  def get_settings(self) -> dict[str, Any]:
    """Returns the attributes for a summary, with the path reduced to its name."""
    name = redaction.redact_path(str(self.data)) if self.path else None
    selection = parse_selection(self.columns)
    return vars(self) | {"data": name, "columns": selection and ",".join(selection)}


class CleanPredictions(NamedTuple):
  """The undefended model on the clean clouds.

  Attributes:
    labels: The labels of the data, or else the predictions.
    logits: The logits.
    defended_predictions: The predictions with the defense, if there is one.
    summary: The source of `labels`, and with a defense the accuracy without it.
  """

  labels: HostLabels
  logits: Float[np.ndarray, "b classes"]
  defended_predictions: HostLabels
  summary: statistics.Summary


def expand_path(path: str | os.PathLike[str] | None, flag_name: str) -> Path:
  """Returns a required path. A shell leaves the `~` of `--flag=~/x` unexpanded."""
  if not path:
    raise InputError(f"--{flag_name} needs a path.")
  return Path(path).expanduser()


def accepts_size(model: Classifier, point_count: int) -> bool:
  """Returns whether `model` can classify clouds of `point_count` points."""
  try:
    return point_count == model.num_points or bool(model.count_classes(point_count))
  except Exception:  # A model of a fixed size may raise any type.
    return False


def _repeat_points(data: Dataset, point_count: int) -> Dataset:
  size = data.clouds.shape[1]
  message = (
    f"The model does not take {size:,} points; they repeat to make {point_count:,}."
  )
  warnings.warn(message, stacklevel=1)
  rows = np.arange(point_count) % size
  normals = None if data.normals is None else data.normals[:, rows]
  return dataclasses.replace(data, clouds=data.clouds[:, rows], normals=normals)


def match_classes(data: Dataset, model: Classifier) -> Dataset:
  """Returns `data` with labels that index the classes of `model`."""
  require_normalization(data.normalization, model.normalization, "The data")
  num_classes = model.count_classes(data.clouds.shape[1])
  if data.class_names and not model.class_names and data.num_classes != num_classes:
    raise InputError(
      f"The data has {data.num_classes} classes and the model {num_classes}, unnamed."
    )
  data = data.with_classes(model.class_names)
  if data.labels is not None:
    validation.validate_labels(data.labels, (len(data),), num_classes)
  return data


def classify_clean_clouds(
  model: Classifier, defended_model: Classifier, data: Dataset, key: PRNGKeyArray
) -> CleanPredictions:
  """Classifies `data` with `model`, and logs the accuracy of `defended_model`."""
  logits = prediction.predict_logits(model, data.clouds, key)
  predictions = logits.argmax(-1).astype(np.int32)
  up_axis.require_plausible_axis(model, data, predictions, key)
  labels = predictions if data.labels is None else data.labels
  summary: statistics.Summary = {"labels": get_label_source(data)}
  if data.labels is None:
    log.log_missing_labels()
    log.log_predictions(model, data, logits, key)
  if has_defense := defended_model is not model:
    is_correct = predictions == labels
    summary |= statistics.summarize_rate("undefended_clean_accuracy", is_correct)
    predictions = prediction.predict_logits(defended_model, data.clouds, key).argmax(-1)
  if data.labels is not None or has_defense:
    accuracy = statistics.summarize_rate("clean_accuracy", predictions == labels)
    log.log_clean_accuracy(accuracy, logits.shape[-1])
  return CleanPredictions(labels, logits, predictions, summary)


def summarize_preparations(data: Dataset) -> dict[str, dict[str, Any]]:
  """Returns the value of `preparation` in a summary: the findings by cloud name."""
  pairs = zip(data.names, data.preparations, strict=True)
  return {name: dataclasses.asdict(found) for name, found in pairs if found}


def get_label_source(data: Dataset) -> str:
  """Returns the value of `labels` in a summary."""
  return "the model's predictions" if data.labels is None else "data"


def find_source_runs(clouds: HostClouds, output_directory: Path) -> list[Path]:
  """Returns each `results.npz` in `output_directory` that `clouds` were loaded from.

  Clouds in memory have no path, so they are recognized by value. An adversarial cloud
  that equals its clean cloud is no evidence: the original data has it too.
  """
  cloud_bytes = {cloud.tobytes() for cloud in np.asarray(clouds, np.float32)}
  files = []
  for name in ("", *layouts.AUDIT_RUN_DIRECTORIES):
    with contextlib.suppress(InputError, KeyError):  # It is not a readable run.
      file = output_directory / name / layouts.RESULTS_FILE
      arrays = results_file.load_arrays(file)
      clean, adversarial = (
        {cloud.tobytes() for cloud in arrays[key].astype(np.float32)}
        for key in ("clean", "adversarial")
      )
      if cloud_bytes & (adversarial - clean):
        files.append(file)
  return files
