"""Decides how a file's clouds are preprocessed: as raw scans or as a data set's."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcjax import errors, validation
from pcjax.data import class_names, discovery, preprocessing
from pcjax.data.coordinate_frame import Frame
from pcjax.data.dataset import Dataset, concatenate_datasets
from pcjax.data.formats import delimited, hdf5
from pcjax.data.formats.base import Batch, Indices
from pcjax.data.formats.registry import FORMATS
from pcjax.data.preprocessing import LoadOptions
from pcjax.errors import InputError
from pcjax.types import HostCloud, HostLabels
from pcjax.validation import MAX_POINTS, MIN_POINTS

_CORRUPTION_FILE = re.compile(
  r"(scale|jitter|rotate|(dropout|add)_(global|local))_[0-4]\.h5"  # ModelNet-C.
  r"|data_(\w+_[1-5]|original)\.npy"  # ModelNet40-C.
)
_ADVERSARIAL_KEY = "test_pc"  # IF-Defense's, which most attacks' code has adopted.


class OpenFile(NamedTuple):
  """A file's clouds. Those of a batch are read only by `load`, given their indices."""

  cloud_count: int
  labels: HostLabels | None
  load: Callable[[Indices], Dataset]


def open_file(path: Path, options: LoadOptions) -> OpenFile:
  """Opens a file of any known format."""
  contents = discovery.open_shapes(path, options.columns)
  name, up = discovery.get_display_name(path), FORMATS[path.suffix.lower()].up_axis
  if isinstance(contents, Batch):
    return _open_batch(path, contents, options._replace(up=options.up or up))
  [shape] = contents
  if shape.origin:
    data = preprocessing.restore_cloud(shape, shape.origin, name, options)
    return OpenFile(1, None, data.take)
  options = options._replace(
    up=options.up or shape.up_axis or up,
    prepare=options.prepare and not shape.is_benchmark,
  )
  data = preprocessing.preprocess_shape(shape, name, options)
  preparation = data.preparations[0]
  if shape.faces is not None and not (preparation and preparation.is_ground_removed):
    data = dataclasses.replace(data, meshes=(path.absolute(),))
  return OpenFile(1, None, data.take)


def open_resampled_file(path: Path, options: LoadOptions) -> OpenFile:
  """Opens a file of the resampled ModelNet, whose first rows are the most uniform."""
  if not path.exists():
    raise InputError(f"{path} is listed in its split, but does not exist.")
  with errors.wrap_read_errors(path):
    [shape] = delimited.read_delimited(path, options.columns, options.num_points)
  name, options = discovery.get_display_name(path), options._replace(prepare=False)
  return OpenFile(1, None, preprocessing.preprocess_shape(shape, name, options).take)


def is_corruption_benchmark(path: Path) -> bool:
  """Returns whether `path` has the name of a file of ModelNet-C or ModelNet40-C."""
  return bool(_CORRUPTION_FILE.fullmatch(path.name))


def _open_batch(path: Path, batch: Batch, options: LoadOptions) -> OpenFile:
  labels, classes, fit_frame = batch.labels, None, Frame.fit
  is_dataset = labels is not None or (hdf5.is_hdf5(path) and batch.key == "data")
  is_perturbed = batch.key == _ADVERSARIAL_KEY
  is_perturbed |= is_dataset and is_corruption_benchmark(path)
  if is_dataset := is_dataset or is_perturbed:
    classes = class_names.read_class_names(path.parent) or None
    if "_objectdataset" in path.stem:  # ScanObjectNN, whose clouds are not normalized.
      classes = classes or class_names.PUBLIC_CLASS_NAMES["scanobjectnn"]
    else:
      fit_frame = _keep_frame if is_perturbed else Frame.from_dataset_cloud
    # From twice the requested size on, the first points are the intended sample.
    max_size = (
      MAX_POINTS if is_perturbed else min(2 * options.num_points - 1, MAX_POINTS)
    )
    is_whole = options.keep_size and batch.point_count <= max_size
    size = batch.point_count if is_whole else min(batch.point_count, options.num_points)
    options = options._replace(num_points=max(size, MIN_POINTS), prepare=False)
  if labels is not None:
    count, shape = len(classes) if classes else None, (batch.cloud_count,)
    labels = validation.validate_labels(labels, shape, count, f"{path}: label")
  name = discovery.get_display_name(path)

  def load_clouds(indices: Indices) -> Dataset:
    shapes = discovery.iterate_batch(path, batch, indices)
    parts = [
      preprocessing.preprocess_shape(
        shape,
        f"{name}[{index}]" if is_dataset or batch.cloud_count > 1 else name,
        # In the model's frame, an array is a program's output and not a sensor's.
        options._replace(prepare=options.prepare and not _is_centered(shape.vertices)),
        prefer_prefix=is_dataset,
        fit_frame=fit_frame,
      )
      for index, shape in zip(indices, shapes, strict=True)
    ]
    return dataclasses.replace(
      concatenate_datasets(parts, path),
      labels=None if labels is None else labels[indices],
      class_names=classes,
    )

  return OpenFile(batch.cloud_count, labels, load_clouds)


def _keep_frame(points: HostCloud, up: str, name: str) -> Frame:
  """Centering or scaling a perturbed cloud would change the perturbation."""
  fitted = Frame.fit(points, up, name)
  return Frame(up=up) if _is_centered(points) else fitted


def _is_centered(points: HostCloud) -> bool:
  """Tests whether most of `points` are in the model's frame, whatever its outliers."""
  with np.errstate(over="ignore", invalid="ignore"):
    center = points.mean(0, dtype=float)
    spread = np.median(np.linalg.norm(points - center, axis=1))
    return bool(0.1 < spread < 1.5 and np.linalg.norm(center) < 2 * spread)
