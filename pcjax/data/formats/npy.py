"""NumPy's NPY and NPZ."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from pcjax.data.formats import array_layout
from pcjax.data.formats.base import Batch, FileFormat, Shape
from pcjax.data.formats.columns import Selection

LABELS_FILE = "label.npy"  # ModelNet40-C's, for each `data_*.npy` beside it.


class _LazyArray:
  """An NPY stream. Like an h5py dataset, it reads only the rows that are indexed."""

  def __init__(self, file: IO[bytes]) -> None:
    if npy_format.read_magic(file) == (1, 0):
      header = npy_format.read_array_header_1_0(file)
    else:
      header = npy_format.read_array_header_2_0(file)
    self.shape, self._is_fortran, self.dtype = header
    self._file, self._offset, self._array = file, file.tell(), np.empty(0)

  def __getitem__(self, rows: Any) -> np.ndarray:
    if self._is_fortran or rows in (..., slice(None)):  # Fortran interleaves the rows.
      if not self._array.size:
        self._file.seek(0)
        self._array = npy_format.read_array(self._file)
      return self._array[rows]
    row_size = math.prod(self.shape[1:]) * self.dtype.itemsize
    self._file.seek(self._offset + rows.start * row_size)
    size = (rows.stop - rows.start) * row_size
    if len(contents := self._file.read(size)) < size:
      raise ValueError(f"it is truncated: its header declares {list(self.shape)}.")
    return np.frombuffer(contents, self.dtype).reshape(-1, *self.shape[1:])


def read_numpy(path: Path, selection: Selection | None) -> list[Shape] | Batch:
  return array_layout.read_archive(lambda: _open_arrays(path), selection)


def is_labelled_batch(path: Path) -> bool:
  """Returns whether the NumPy file `path` has a label for each of its clouds."""
  with _open_arrays(path) as arrays:
    if arrays.keys().isdisjoint(
      array_layout.LABEL_KEYS
    ):  # Avoids reading a large scan.
      return False
  contents = read_numpy(path, None)
  return isinstance(contents, Batch) and contents.labels is not None


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[dict[str, _LazyArray]]:
  with contextlib.ExitStack() as stack:
    if zipfile.is_zipfile(path):
      archive = stack.enter_context(zipfile.ZipFile(path))
      names = (name for name in archive.namelist() if name.endswith(".npy"))
      files = {name[:-4]: stack.enter_context(archive.open(name)) for name in names}
    else:
      files = {"points": stack.enter_context(path.open("rb"))}
      if path.name.startswith("data") and path.with_name(LABELS_FILE).is_file():
        files["label"] = stack.enter_context(path.with_name(LABELS_FILE).open("rb"))
    yield {name: _LazyArray(file) for name, file in files.items()}


FORMAT = FileFormat((".npy", ".npz"), read_numpy, up_axis="y", has_columns=True)
