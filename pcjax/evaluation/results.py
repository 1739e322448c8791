"""`Results`: a scored run, and its files `results.npz` and `summary.json`."""

import dataclasses
import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from pcjax import errors
from pcjax.runtime import hardware
from pcjax.storage import layouts, results_file, versioning
from pcjax.types import HostClouds, HostLabels

_METRIC_PREFIX = "distortion_"


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
  """A run, with a row per cloud in input order.

  Attributes:
    clean: The clouds, in the model's frame.
    adversarial: The model's exact input, also available as `points`.
    adversarial_in_input_frame: The same points in their files' axes and units.
    mask: The remaining points. The other rows are copies of them.
    label: The true classes, or else the model's own predictions.
    clean_prediction: The model's class for `clean`, with its defense if it has one.
    prediction: Its class for `adversarial`.
    success: Whether that meets the attack's goal.
    name: Each cloud's file, and its row where the file has several.
    normalization: `unit_ball` or `none`.
    target: The target classes, if any.
    class_names: The name of each class index, if known.
    up: The files' up axes, if they were recorded.
    distortion: The metrics of `metrics.distortion`, if they were recorded.
    summary: Rates, mean distortion and settings: the contents of `summary.json`.
    clean_normals: The normals of `clean`, if the data has any or the model takes them.
    adversarial_normals: Those of `adversarial`, if the model takes normals.
    query_count: The queries that each cloud took, if the attack counts them.
  """

  clean: HostClouds
  adversarial: Float[np.ndarray, "b m 3"]
  adversarial_in_input_frame: Float[np.ndarray, "b m 3"]
  mask: Bool[np.ndarray, "b m"]
  label: HostLabels
  clean_prediction: HostLabels
  prediction: HostLabels
  success: Bool[np.ndarray, " b"]
  name: tuple[str, ...]
  normalization: str
  target: HostLabels | None = None
  class_names: tuple[str, ...] | None = None
  up: Shaped[np.ndarray, " b"] | None = None
  distortion: Mapping[str, Float[np.ndarray, " b"]] = dataclasses.field(
    default_factory=dict
  )
  summary: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  clean_normals: HostClouds | None = None
  adversarial_normals: Float[np.ndarray, "b m 3"] | None = None
  query_count: Int[np.ndarray, " b"] | None = None

  def __len__(self) -> int:
    return len(self.label)

  def __repr__(self) -> str:
    return (
      f"<Results of {len(self):,} clouds, {self.success.sum():,} of them a success>"
    )

  @property
  def points(self) -> Float[np.ndarray, "b m 3"]:
    return self.adversarial

  def class_name(self, index: int) -> str:
    """Returns the name of a class, or its index if the names are unknown."""
    return self.class_names[index] if self.class_names else f"class {index}"


def load_results(path: str | os.PathLike[str]) -> Results:
  """Opens a run, given the directory that `pcjax attack` wrote or its `results.npz`."""
  path = Path(path).expanduser()
  fields: dict[str, Any] = results_file.load_arrays(path)
  metric_keys = [name for name in fields if name.startswith(_METRIC_PREFIX)]
  distortion = {k.removeprefix(_METRIC_PREFIX): fields.pop(k) for k in metric_keys}
  for name in fields.keys() & {"name", "class_names"}:
    fields[name] = tuple(fields[name].tolist())
  fields["normalization"] = str(fields["normalization"])
  with errors.wrap_read_errors(path):
    return Results(**fields, distortion=distortion, summary=load_summary(path))


def load_summary(path: Path) -> dict[str, Any]:
  """Reads the summary of a run's arrays; it is empty if they were copied without it."""
  arrays_path = results_file.get_arrays_path(path)
  return versioning.read_json(arrays_path.with_name(layouts.SUMMARY_FILE))


def write_results(directory: Path, results: Results) -> None:
  """Writes the arrays and the summary of `results` into `directory`."""
  arrays = {name: value for name, value in vars(results).items() if value is not None}
  versioning.write_json(directory / layouts.SUMMARY_FILE, arrays.pop("summary"))
  distortion = {_METRIC_PREFIX + k: v for k, v in arrays.pop("distortion").items()}
  results_file.save_arrays(directory, arrays | distortion)


def get_environment() -> dict[str, Any]:
  """Returns the library versions and the device, on which results depend."""
  packages = ("pcjax", "jax", "flax", "optax", "numpy")
  versions = {name: importlib.metadata.version(name) for name in packages}
  return {"versions": versions, "device": hardware.describe_hardware()}
