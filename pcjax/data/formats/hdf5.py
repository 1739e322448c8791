"""HDF5: a single shape, or a data set's `data` and `label`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pcjax.data.formats import array_layout, base
from pcjax.data.formats.base import Batch, FileFormat, Shape
from pcjax.data.formats.columns import Selection


def read_hdf5(path: Path, selection: Selection | None) -> list[Shape] | Batch:
  return array_layout.read_archive(lambda: _open_arrays(path), selection)


def is_hdf5(path: Path) -> bool:
  """Returns whether `path` has an HDF5 suffix."""
  return path.suffix.lower() in FORMAT.suffixes


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[array_layout.LazyArrays]:
  h5py, arrays = base.import_optional("h5py", "h5py", needs_wheel=True), {}

  def collect_array(name: str, node: Any) -> None:
    if isinstance(node, h5py.Dataset) and node.shape is not None:
      arrays[name] = node

  with h5py.File(path) as file:
    file.visititems(collect_array)
    yield arrays


FORMAT = FileFormat((".h5", ".hdf5"), read_hdf5, up_axis="y", has_columns=True)
