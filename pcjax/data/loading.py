"""The public loaders: one cloud, a directory of clouds, or a split of a data set."""

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from pcjax import errors, validation
from pcjax.data import (
  coordinate_frame,
  discovery,
  file_loading,
  scan_preparation,
  subsets,
)
from pcjax.data.dataset import Dataset, concatenate_datasets, get_validation_mask
from pcjax.data.dataset_layouts import LAYOUT_HELP, Layout, find_layout
from pcjax.data.formats import base
from pcjax.data.formats.base import Indices
from pcjax.data.formats.columns import ColumnsSpec, parse_selection
from pcjax.data.formats.registry import FORMATS
from pcjax.data.preprocessing import LoadOptions
from pcjax.data.stored_results import load_adversarial_clouds
from pcjax.errors import InputError
from pcjax.storage import results_file
from pcjax.types import HostCloud, HostLabels

SPLITS = ("test", "train", "validation")
_DEFAULT_POINT_COUNT = 1024


def load_cloud(
  path: str | os.PathLike[str],
  *,
  num_points: int = 1024,
  up: str | None = None,
  normalization: str = "unit_ball",
  seed: int = 0,
  columns: ColumnsSpec | None = None,
  prepare: bool = True,
  remove_ground: bool = False,
) -> HostCloud:
  """Loads one cloud: centered, scaled to the unit ball, and y-up.

  Args:
    path: A mesh (OFF, PLY, OBJ, STL, GLB, glTF) or points (PLY, PCD, LAS, LAZ, E57,
      BIN, NPY, NPZ, HDF5, TXT, XYZ, CSV, PTS). Non-finite rows are dropped, with a
      warning. A PLY file that pcjax wrote gives exactly the cloud that was classified.
    num_points: A mesh is sampled by area. A larger cloud gives a random subset, and
      a smaller one repeats its points, with a warning.
    up: The file's up axis. By default that of its format, `y` or `z`.
    normalization: `unit_ball`, or `none` to keep the file's origin and units.
    seed: The seed of the sampling.
    columns: The columns of x, y and z in a table or an array, as indices from 0 or as
      the header's names; or a name for every column, such as `time,x,y,z`.
    prepare: Drop a raw scan's missing returns at (0, 0, 0) and its far stray points,
      and detect a ground plane, each with a warning.
    remove_ground: Also drop that ground plane.
  """
  data = load_clouds(
    path,
    num_points=num_points,
    up=up,
    normalization=normalization,
    seed=seed,
    columns=columns,
    prepare=prepare,
    remove_ground=remove_ground,
  )
  if len(data) != 1:
    raise InputError(f"{path} has {len(data)} clouds; use pcjax.load_clouds.")
  return data.clouds[0]


def load_clouds(
  path: str | os.PathLike[str],
  split: str = "test",
  *,
  variant: str | None = None,
  limit: int | None = None,
  num_points: int | None = None,
  up: str | None = None,
  normalization: str = "unit_ball",
  seed: int = 0,
  columns: ColumnsSpec | None = None,
  prepare: bool = True,
  remove_ground: bool = False,
) -> Dataset:
  """Loads the clouds of a file, of a directory (sorted by name), or of a data set.

  An unreadable file in a directory is skipped with a warning, and is listed in the
  result's `skipped`.

  Args:
    path: The file or directory. The output directory of an attack gives its
      adversarial clouds, unmodified.
    split: `test`, `train`, or `validation`: the part of `train` that training
      holds out. A data set without splits serves as both `test` and `train`.
    variant: Of ScanObjectNN, such as `OBJ_ONLY`; by default `PB_T50_RS`. Of the
      resampled ModelNet, `modelnet10`; by default `modelnet40`.
    limit: The maximum number of clouds: the first ones, or a stratified sample if
      the labels show that the clouds are ordered by class.
    num_points: As for `load_cloud`, but a data set in arrays and the resampled ModelNet
      give each cloud's first points. By default 1,024, but such arrays keep a size
      below 2,048, and those of a corruption benchmark keep any size.
    up: As for `load_cloud`. A data set has one: by default that of most of its files.
    normalization: As for `load_cloud`.
    seed: As for `load_cloud`.
    columns: As for `load_cloud`.
    prepare: As for `load_cloud`. A benchmark's clouds are never prepared.
    remove_ground: As for `load_cloud`.
  """
  options = LoadOptions(
    _DEFAULT_POINT_COUNT if num_points is None else num_points,
    up,
    normalization,
    seed,
    parse_selection(columns),
    prepare,
    remove_ground,
    keep_size=num_points is None,
  )
  data = load_path(Path(path).expanduser(), split, variant, limit, options)
  scan_preparation.warn_of_findings(data.names, data.preparations, remove_ground)
  return data


def load_path(
  path: Path, split: str, variant: str | None, limit: int | None, options: LoadOptions
) -> Dataset:
  """Like `load_clouds`, but does not warn of what the preparation found."""
  validation.validate_point_count(options.num_points)
  coordinate_frame.validate_normalization(normalization := options.normalization)
  coordinate_frame.validate_up_axis(options.up or "y")  # Or else every file would fail.
  if options.remove_ground and not options.prepare:
    raise InputError("--remove_ground cannot be combined with --noprepare.")
  if split not in SPLITS:
    raise errors.make_unknown_name_error("split", split, SPLITS)
  if limit is not None and limit < 1:
    raise InputError(f"limit must be at least 1, not {limit}.")
  if not path.exists():
    hint = "" if path.suffix else f" {LAYOUT_HELP}"
    raise InputError(f"{discovery.make_not_found_error(path)}{hint}")
  if results_file.is_run(path):
    data = load_adversarial_clouds(results_file.load_arrays(path))
    coordinate_frame.require_normalization(data.normalization, normalization, str(path))
    return subsets.apply_limit(data, limit)
  if layout := find_layout(path, variant):
    data = _load_split(layout, path, split, limit, options)
  elif files := discovery.list_shape_files(path) if path.is_dir() else [path]:
    data = _load_files(Layout("", {}), dict.fromkeys(files), path, limit, options)
  else:
    suffixes = " ".join(FORMATS)
    raise InputError(f"{path} has no file of a known type: {suffixes}. {LAYOUT_HELP}")
  return dataclasses.replace(data, is_up_assumed=options.up is None)


def load_dataset(
  path: str | os.PathLike[str], split: str = "test", **options: Any
) -> Dataset:
  """Like `load_clouds`, but rejects a `path` that is not a data set."""
  path = Path(path).expanduser()
  if not path.exists():
    raise InputError(f"{discovery.make_not_found_error(path)} {LAYOUT_HELP}")
  if not find_layout(path):
    raise InputError(f"{path} is not a data set. {LAYOUT_HELP}")
  return load_clouds(path, split, **options)


def _load_split(
  layout: Layout, root: Path, split: str, limit: int | None, options: LoadOptions
) -> Dataset:
  part = "all" if "all" in layout.parts else "test" if split == "test" else "train"
  if not (files := layout.parts.get(part)):
    raise InputError(f"{root} has no {part} files. {LAYOUT_HELP}")
  options = options._replace(up=options.up or _find_common_up_axis(layout))
  if layout.class_names is None:
    data = _load_files(layout, dict(files), root, limit, options, split)
  else:  # The labels are known in advance, so only the selected files are read.
    labels = np.array([label for _, label in files], np.int32)
    indices = _select_split_indices(len(files), labels, split, limit)
    data = _load_files(layout, dict(files[i] for i in indices), root, limit, options)
  suffix = "no splits" if part == "all" and split != "validation" else f"{split} split"
  return dataclasses.replace(data, source=f"{layout.name}, {suffix}")


def _find_common_up_axis(layout: Layout) -> str | None:
  """Returns the up axis of most files' formats, or None if all formats agree."""
  suffixes = (file.suffix.lower() for part in layout.parts.values() for file, _ in part)
  counts = Counter(FORMATS[suffix].up_axis for suffix in suffixes if suffix in FORMATS)
  return counts.most_common()[0][0] if len(counts) > 1 else None


def _load_files(
  layout: Layout,
  labels_by_file: dict[Path, int | None],
  root: Path,
  limit: int | None,
  options: LoadOptions,
  split: str = "test",
) -> Dataset:
  """Selects at most `limit` clouds of the readable files, and then reads only those."""

  def open_file(file: Path) -> file_loading.OpenFile:
    if layout.is_resampled:
      opened = file_loading.open_resampled_file(file, options)
    else:
      opened = file_loading.open_file(file, options)
    if (label := labels_by_file[file]) is None:
      return opened
    return opened._replace(labels=np.full(opened.cloud_count, label, np.int32))

  def load_file(file: Path) -> Dataset:
    data, label = files[file].load(selected[file]), labels_by_file[file]
    return (
      data if label is None else _assign_label(data, label, layout.class_names or ())
    )

  files, starts, has_labels, skipped = {}, [0], True, dict[Path, str]()
  for file, opened in discovery.read_files(list(labels_by_file), open_file, skipped):
    files[file] = opened
    starts.append(starts[-1] + opened.cloud_count)
    has_labels &= opened.labels is not None
    # With labels, the selection depends on the order of all clouds.
    if starts[-1] >= (limit or np.inf) and not has_labels:
      break
  with errors.wrap_read_errors(root):
    base.validate_cloud_count(min(starts[-1], limit or starts[-1]))
  file_labels = [each.labels for each in files.values() if each.labels is not None]
  labels = np.concatenate(file_labels) if has_labels else None
  indices = _select_split_indices(starts[-1], labels, split, limit)
  groups = np.split(indices, np.searchsorted(indices, starts[1:-1]))
  triples = zip(files, groups, starts, strict=False)
  selected = {file: group - start for file, group, start in triples if len(group)}
  parts = dict(discovery.read_files(list(selected), load_file, skipped))
  causes = {_format_relative_path(file, root): cause for file, cause in skipped.items()}
  data = concatenate_datasets(list(parts.values()), root)
  return dataclasses.replace(data, skipped=causes)


def _format_relative_path(file: Path, root: Path) -> str:
  components = file.relative_to(root).parts
  return "/".join(discovery.get_display_name(Path(name)) for name in components)


def _select_split_indices(
  cloud_count: int, labels: HostLabels | None, split: str, limit: int | None
) -> Indices:
  if split != "validation":
    return subsets.select_indices(cloud_count, labels, limit)
  if labels is None:
    raise InputError("The validation split requires labels, but the data has none.")
  indices = np.flatnonzero(get_validation_mask(labels))
  return indices[subsets.select_indices(len(indices), labels[indices], limit)]


def _assign_label(data: Dataset, label: int, class_names: tuple[str, ...]) -> Dataset:
  return dataclasses.replace(
    data,
    labels=np.full(len(data), label, np.int32),
    class_names=class_names,
    names=tuple(f"{class_names[label]}/{name}" for name in data.names),
  )
