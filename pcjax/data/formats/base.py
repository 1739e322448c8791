"""The reader interface: `FileFormat`, the `Shape` that it returns, and size limits."""

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from pcjax.data.coordinate_frame import Frame

MAX_BYTES = 4 * 2**30
MAX_ROWS = 100_000_000
MAX_CLOUDS = 100_000
AXES = ("x", "y", "z")

Vertices = Float[np.ndarray, "v 3"]
Triangles = Int[np.ndarray, "f 3"]
Indices = Int[np.ndarray, " selected"]


class Origin(NamedTuple):
  """The provenance that pcjax stores with an adversarial cloud.

  Attributes:
    name: The clean cloud's name.
    frame: The clean cloud's frame, which restores the array that was classified.
    normalization: The model's normalization.
    mask: Which points the attack kept.
    target: The attack's target class: its name if known, or else its index.
  """

  name: str
  frame: Frame
  normalization: str
  mask: Bool[np.ndarray, " n"]
  target: str | int | None = None


class Shape(NamedTuple):
  """A cloud or, if it has faces, a mesh.

  Attributes:
    vertices: The points, as stored.
    faces: The triangles of a mesh.
    origin: The provenance of a cloud that pcjax wrote.
    normals: The normals of a cloud, as stored.
    is_reversed: The `faces` whose winding is opposite to the file's, if there are any.
    stored_count: The number of points in the file, if `vertices` may be a subset.
    up_axis: The up axis, if the contents imply another than their format's.
    is_benchmark: Whether the contents identify the shape as a benchmark's.
  """

  vertices: Vertices
  faces: Triangles | None = None
  origin: Origin | None = None
  normals: Vertices | None = None
  is_reversed: Bool[np.ndarray, " f"] | None = None
  stored_count: int | None = None
  up_axis: str | None = None
  is_benchmark: bool = False


class Batch(NamedTuple):
  """Clouds of one size in an array, which are read on demand.

  Attributes:
    cloud_count: The number of clouds.
    point_count: The size of each.
    labels: The file's labels, as stored.
    key: The array's name.
    iterate_clouds: Yields the clouds at increasing indices.
  """

  cloud_count: int
  point_count: int
  labels: np.ndarray | None
  key: str
  iterate_clouds: Callable[[Indices], Iterator[Shape]]


class FileFormat(NamedTuple):
  """A file format. Its module defines one as `FORMAT`, and is listed in `registry`.

  Attributes:
    suffixes: Its file name suffixes, in lower case and with the dot.
    read_shapes: Parses a file. An exception is reported as "Cannot read PATH: ...".
    up_axis: The axis that points up in most files of this format.
    has_columns: Whether `read_shapes` takes the user's `columns` after the path.
  """

  suffixes: tuple[str, ...]
  read_shapes: Callable[..., list[Shape] | Batch]
  up_axis: str
  has_columns: bool = False


def validate_row_count(count: int, element: str = "points") -> int:
  """Returns `count` if a file may have that many rows. Call it before allocating."""
  if not 0 <= count <= MAX_ROWS:
    raise ValueError(f"it declares {count:,} {element}, but the limit is {MAX_ROWS:,}.")
  return count


def validate_cloud_count(count: int) -> None:
  """Rejects more clouds than may be loaded at once. Call it before allocating."""
  if count > MAX_CLOUDS:
    raise ValueError(
      f"it has {count:,} clouds, but the limit is {MAX_CLOUDS:,}. Use --limit."
    )


def import_optional(
  name: str, requirement: str, *, needs_wheel: bool = False
) -> ModuleType:
  """Imports a reader's library, or names the `requirement` that installs it."""
  try:
    return importlib.import_module(name)
  except ModuleNotFoundError as error:
    suffix = f", on Python 3.14 if {name} has no wheel for this version of Python"
    raise ValueError(
      f"it requires {name}, which is not installed. Run `pip install {requirement}`"
      f"{suffix * needs_wheel}."
    ) from error


def make_truncation_error(element: str, declared: int, actual: int) -> ValueError:
  """Returns the error for a file with fewer rows than its header declares."""
  return ValueError(f"it declares {declared:,} {element}, but contains {actual:,}.")
