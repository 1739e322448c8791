"""Finds the clouds in NPY, NPZ and HDF5 arrays, and reads a batch in slices."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from pcjax.data.formats import base, columns, normal_columns, triangulation
from pcjax.data.formats.base import AXES, MAX_BYTES, Batch, Indices, Shape
from pcjax.data.formats.columns import Selection
from pcjax.validation import MIN_POINTS

# By name. Each has `shape` and `dtype`, and reads the rows of a slice when indexed.
LazyArrays = Mapping[str, Any]

_CLOUD_KEYS = ("points", "data", "xyz", "vertices", "pos", "positions", "test_pc")
_NORMAL_KEYS = ("normal", "normals")
LABEL_KEYS = ("label", "labels", "test_label")
_BYTES_PER_SLICE = 2**24
_PROBE_COUNT = 16  # Pairs of rows that may show an array to be an organized cloud.


class _Source(NamedTuple):
  """The arrays that hold points: `keys` has one name, or those of x, y and z."""

  arrays: LazyArrays
  keys: tuple[str, ...]
  normal_keys: tuple[str, ...]
  selection: Selection | None

  @property
  def first_array(self) -> Any:
    return self.arrays[self.keys[0]]

  def read_clouds(self, rows: slice = slice(None)) -> list[Shape]:
    """Returns the clouds in `rows` of the arrays' first axis."""
    shapes = _split_clouds(self._stack_arrays(self.keys, rows), self.selection)
    if not self.normal_keys:
      return shapes
    normals = _split_clouds(self._stack_arrays(self.normal_keys, rows), None)
    pairs = zip(shapes, normals, strict=True)
    return [shape._replace(normals=other.vertices) for shape, other in pairs]

  def _stack_arrays(self, keys: tuple[str, ...], rows: slice) -> np.ndarray:
    arrays = [np.asarray(self.arrays[key][rows]) for key in keys]
    return np.stack([a.ravel() for a in arrays], -1) if keys[1:] else arrays[0]


def read_archive(
  open_arrays: Callable[[], AbstractContextManager[LazyArrays]],
  selection: Selection | None,
) -> list[Shape] | Batch:
  """Returns the shape or the batch among the arrays, and ignores the others."""

  def iterate_clouds(indices: Indices) -> Iterator[Shape]:
    with open_arrays() as arrays:
      source = _find_source(arrays, selection)
      array = source.first_array
      size = 1 + _BYTES_PER_SLICE // (math.prod(array.shape[1:]) * array.dtype.itemsize)
      for _, group in itertools.groupby(indices, lambda index: index // size):
        start, stop = (members := list(group))[0], members[-1] + 1
        shapes = source.read_clouds(slice(start, stop))
        yield from (shapes[index - start] for index in members)

  with open_arrays() as arrays:
    source = _find_source(arrays, selection)
    arrays, array = source.arrays, source.first_array
    if source.keys[1:] or len(array.shape) + bool(array.dtype.names) != 3:
      [shape] = source.read_clouds()
      if "faces" not in arrays or arrays["faces"].shape[1:] != (3,):
        return [shape]
      faces = triangulation.pack_triangles(
        _load_array(arrays["faces"]).astype(np.int64)
      )
      return [triangulation.build_mesh(shape.vertices, faces)]
    cloud_count, point_count = array.shape[0], max(array.shape[1:])
    if point_count < MIN_POINTS and cloud_count > base.MAX_CLOUDS:
      raise ValueError(
        f"it has {cloud_count:,} clouds of {point_count} points, but the limit is "
        f"{base.MAX_CLOUDS:,} clouds, each of at least {MIN_POINTS}."
      )
    labels = _read_labels(arrays, cloud_count, point_count)
    if labels is None and _is_organized(source, cloud_count):
      rows = source.read_clouds()
      normals = [row.normals for row in rows if row.normals is not None]
      vertices = np.concatenate([row.vertices for row in rows])
      has_normals = len(normals) == len(rows)
      return [Shape(vertices, normals=np.concatenate(normals) if has_normals else None)]
    return Batch(cloud_count, point_count, labels, source.keys[0], iterate_clouds)


def _find_source(lazy_arrays: LazyArrays, selection: Selection | None) -> _Source:
  by_base_name = {key.rpartition("/")[2].lower(): a for key, a in lazy_arrays.items()}
  arrays = by_base_name if len(by_base_name) == len(lazy_arrays) else lazy_arrays
  keys = [key for key in _CLOUD_KEYS if key in arrays and "train_pc" not in arrays]
  if not keys and set(AXES) <= arrays.keys():
    keys, normal_keys, selection = list(AXES), normal_columns.find_names(arrays), None
  else:
    keys = keys or [
      key
      for key, array in arrays.items()
      if array.dtype.names or sum(length > 1 for length in array.shape) > 1
      if key not in _NORMAL_KEYS
    ]
    if len(keys := keys or list(arrays)) != 1:
      raise ValueError(f"name the cloud `points` among: {', '.join(lazy_arrays)}.")
    shapes = {key: array.shape for key, array in arrays.items()}
    normal_keys = tuple(k for k in _NORMAL_KEYS if shapes.get(k) == shapes[keys[0]])[:1]
  for key in (*keys, *normal_keys):
    _validate_header(arrays[key])
  if not keys[1:] and not arrays[keys[0]].dtype.names:
    _validate_layout(arrays[keys[0]])
  return _Source(arrays, tuple(keys), normal_keys, selection)


def _validate_header(array: Any) -> None:
  """Rejects an array that is too large to load, or is pickled."""
  shape, dtype = array.shape, array.dtype
  channel_count = min(shape[-2:]) if shape[1:] and not dtype.names else 1
  base.validate_row_count(math.prod(shape) // max(channel_count, 1))
  if (size := math.prod(shape) * dtype.itemsize) > MAX_BYTES:
    raise ValueError(f"it unpacks to {size:,} bytes, but the limit is {MAX_BYTES:,}.")
  if dtype.hasobject:
    raise ValueError("it contains pickled objects. Save a plain array of numbers.")


def _validate_layout(array: Any) -> None:
  shape = list(array.shape)
  if array.dtype.kind not in "fiu":
    raise ValueError(f"it contains {array.dtype}, not real numbers.")
  if len(shape) not in (2, 3) or not all(shape) or _count_channels(shape) is None:
    raise ValueError(f"the shape must be [N, 3] or [B, N, 3], not {shape}.")


def _count_channels(shape: list[int]) -> int | None:
  """Channels are last, or first as in PyTorch."""
  return next((size for size in shape[:-3:-1] if 3 <= size < MIN_POINTS), None)


def _load_array(array: Any) -> np.ndarray:
  _validate_header(array)
  return np.asarray(array[...])


def _split_clouds(array: np.ndarray, selection: Selection | None) -> list[Shape]:
  """Returns the cloud in `array`, or each cloud of a batch."""
  if array.dtype.names:
    names = [name.lower() for name in array.dtype.names]
    indices = columns.find_named_columns(names)
    if selection or not indices:
      indices = columns.resolve_selection(selection or AXES, len(names), names)
    array = np.stack([array[array.dtype.names[index]] for index in indices], -1)
    selection = tuple(map(str, range(len(indices))))
  _validate_layout(array)
  if array.shape[-1] != _count_channels(list(array.shape)):
    array = array.swapaxes(-1, -2)
  clouds = array.reshape(-1, *array.shape[-2:])
  if selection is None:
    return list(map(columns.infer_columns, clouds))
  indices = columns.resolve_selection(selection, array.shape[-1])
  return list(map(columns.take_columns, clouds[..., indices]))


def _read_labels(
  arrays: LazyArrays, cloud_count: int, point_count: int
) -> np.ndarray | None:
  """Returns a batch's numeric labels, unless they are of its points."""
  for array in (arrays[key] for key in LABEL_KEYS if key in arrays):
    if array.dtype.kind in "fiu" and array.shape[:2] != (cloud_count, point_count):
      labels = np.atleast_1d(_load_array(array))
      return labels.astype(np.int64) if (labels % 1 == 0).all() else labels
  return None


def _is_organized(source: _Source, row_count: int) -> bool:
  """Tests whether each row is a curve beside the next, as in a depth image.

  Consecutive points of a surface, unlike those of a curve, are at least its radius over
  the square root of their number apart.
  """
  if not MIN_POINTS // 2 <= row_count <= base.MAX_CLOUDS:
    return False
  for index in np.arange(_PROBE_COUNT) * (row_count - 1) // _PROBE_COUNT:
    pair = np.array([s.vertices for s in source.read_clouds(slice(index, index + 2))])
    row, next_row = pair[:, (np.isfinite(pair).all(2) & pair.any(2)).all(0)].astype(
      float
    )
    if len(row) >= MIN_POINTS // 2:
      radius, step, spacing = (
        np.median(np.linalg.norm(offsets, axis=1))
        for offsets in (row - row.mean(0), np.diff(row, axis=0), next_row - row)
      )
      return step < radius / len(row) ** 0.5 and spacing < radius / 2
  return False
