"""A run's `results.npz`, which holds its arrays."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pcjax import errors
from pcjax.errors import InputError
from pcjax.storage import layouts, transaction, versioning

FORMAT_VERSION = 2  # Version 1 is the same, without the optional `query_count`.

Arrays = dict[str, np.ndarray]


def get_arrays_path(path: Path) -> Path:
  """Returns a run's `results.npz`, given its directory or that file itself."""
  file = path / layouts.RESULTS_FILE if path.is_dir() else path
  transaction.recover_output(file.parent)
  return file


def is_run(path: Path) -> bool:
  """Whether `path` is a run's directory or its `results.npz`."""
  file = get_arrays_path(path)
  if file.suffix.lower() != ".npz" or not zipfile.is_zipfile(file):
    return False
  with errors.wrap_read_errors(file), zipfile.ZipFile(file) as archive:
    return f"{layouts.RESULTS_VERSION_KEY}.npy" in archive.namelist()


def save_arrays(directory: Path, arrays: Mapping[str, Any]) -> None:
  """Writes `arrays` with the format version."""
  contents: dict[str, Any] = {**arrays, layouts.RESULTS_VERSION_KEY: FORMAT_VERSION}
  np.savez(directory / layouts.RESULTS_FILE, **contents)


def load_arrays(path: Path) -> Arrays:
  """Returns the arrays of the run at `path`, unmodified."""
  if not is_run(path):
    raise InputError(f"{path} has no {layouts.RESULTS_FILE} that `pcjax attack` wrote.")
  with errors.wrap_read_errors(path), np.load(get_arrays_path(path)) as archive:
    arrays = dict(archive)
  version = int(arrays.pop(layouts.RESULTS_VERSION_KEY))
  versioning.require_supported_version(path, version, FORMAT_VERSION)
  return {"normalization": np.array("unit_ball")} | arrays
