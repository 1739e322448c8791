"""Reads files of adversarial clouds from any tool, without preprocessing."""

import contextlib
import re
from pathlib import Path

import numpy as np

from pcjax import validation
from pcjax.data import discovery, preprocessing
from pcjax.data.dataset import Dataset
from pcjax.data.formats.base import Batch, Shape
from pcjax.data.formats.columns import Selection
from pcjax.errors import InputError

ShapesByFile = dict[Path, list[Shape]]


def read_external_clouds(
  path: Path, columns: Selection | None = None
) -> tuple[ShapesByFile, dict[str, str]]:
  """Returns each file's clouds (none if unreadable), and the errors by file name."""
  if not (files := _list_files(path)):
    raise InputError(f"{path} holds no file of a known type.")
  skipped: dict[Path, str] = {}
  shapes = dict(
    discovery.read_files(files, lambda file: _read_point_clouds(file, columns), skipped)
  )
  errors = {discovery.get_display_name(file): text for file, text in skipped.items()}
  return {file: shapes.get(file, []) for file in files}, errors


def read_external_labels(path: Path) -> np.ndarray | None:
  """Returns the labels that are stored with a file's batch of clouds, if any."""
  with contextlib.suppress(InputError):
    if isinstance(contents := discovery.open_shapes(path), Batch):
      return contents.labels
  return None


def read_stored_clean_clouds(
  path: Path, data: Dataset, columns: Selection | None
) -> list[Shape]:
  """Returns the clouds of `data` in file coordinates, or none if there are meshes."""
  shapes_by_name, required_names = {}, set(data.names)
  for file in _list_files(path):
    if (name := discovery.get_display_name(file)) in data.skipped:
      continue
    shapes = discovery.open_shapes(file, columns)
    if isinstance(shapes, Batch):  # Without labels, `limit` took its first clouds.
      count = shapes.cloud_count if data.labels is not None else len(data)
      indices = np.arange(min(count, shapes.cloud_count))
      shapes = list(discovery.iterate_batch(file, shapes, indices))
    shapes_by_name[name] = shapes[0]
    shapes_by_name |= {f"{name}[{index}]": shape for index, shape in enumerate(shapes)}
    if shapes_by_name.keys() >= required_names:
      break
  shapes = [shapes_by_name[name] for name in data.names]
  if any(shape.faces is not None or shape.origin for shape in shapes):
    return []
  for index, found in enumerate(data.preparations):
    if found:  # Its artifacts are dropped again, since they would set the frame.
      options = preprocessing.LoadOptions(
        data.clouds.shape[1],
        data.frames[index].up,
        prepare=bool(found.at_origin or found.strays or found.ground),
        remove_ground=found.is_ground_removed,
      )
      shapes[index] = preprocessing.drop_artifacts(shapes[index], "", options)[0]
  return shapes


def list_file_orders(stored: ShapesByFile, count: int) -> list[list[Shape | None]]:
  """Returns the clouds in the order of `stored` and, if different, in natural order.

  An unreadable file keeps its index, as None, unless the others have `count` clouds.
  """

  def get_natural_key(file: Path) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", file.name)]

  is_complete = sum(map(len, stored.values())) == count
  placeholder: list[Shape | None] = [] if is_complete else [None]
  orders = tuple(stored), tuple(sorted(stored, key=get_natural_key))
  return [
    [cloud for file in order for cloud in stored[file] or placeholder]
    for order in dict.fromkeys(orders)
  ]


def _list_files(path: Path) -> list[Path]:
  return discovery.list_shape_files(path) if path.is_dir() else [path]


def _read_point_clouds(file: Path, columns: Selection | None) -> list[Shape]:
  try:
    shapes = discovery.read_shapes(file, columns)
  except InputError:
    if columns is None:
      raise
    shapes = discovery.read_shapes(file)  # Only the clean files have those columns.
  if any(shape.faces is not None for shape in shapes):
    raise InputError(f"{file} holds a mesh, but only point clouds can be scored.")
  for point_count in (len(shape.vertices) for shape in shapes):
    if not 0 < point_count <= validation.MAX_POINTS:
      raise InputError(
        f"{file} has a cloud of {point_count:,} points, but only 1 to "
        f"{validation.MAX_POINTS:,} can be scored without resampling."
      )
  return shapes
