"""Lists the files that contain shapes, and reads each with the reader of its suffix."""

import contextlib
import difflib
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tqdm

from pcjax import errors
from pcjax.data.formats import base, gltf, npy
from pcjax.data.formats.base import MAX_BYTES, Batch, Indices, Shape
from pcjax.data.formats.columns import Selection
from pcjax.data.formats.registry import FORMATS
from pcjax.errors import InputError

# In a directory, these are reported as skipped, whereas images and notes are ignored.
_UNSUPPORTED_SHAPE_FILE = re.compile(
  r".*\.(ptx|fbx|dae|3ds|3mf|ste?p|ige?s|vt[kpu]|usd[acz]?|drc|splat|rc[sp]|fls|zfs"
  r"|(ply|obj|off|stl|pcd|xyz|pts|las|bin)\.(gz|bz2|xz|zip))"
)


def get_display_name(path: Path) -> str:
  """Returns `path.name` as valid Unicode without control characters."""
  name = unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))
  return re.sub(r"[\x00-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", name)


def list_entries(directory: Path) -> list[Path]:
  """Returns the sorted entries of `directory`, except hidden and archiver files."""
  entries = sorted(directory.iterdir()) if directory.is_dir() else []
  return [entry for entry in entries if not entry.name.startswith((".", "__"))]


def list_shape_files(directory: Path) -> list[Path]:
  """Returns the files of `directory` that have the suffix of a 3D format."""
  files = [
    file
    for file in list_entries(directory)
    if file.suffix.lower() in FORMATS
    or _UNSUPPORTED_SHAPE_FILE.fullmatch(file.name.lower())
    if not file.is_dir()
  ]
  companion_names = {"shape_names.txt", npy.LABELS_FILE}
  for file in (file for file in files if file.suffix.lower() == ".gltf"):
    with contextlib.suppress(InputError), errors.wrap_read_errors(file):
      companion_names.update(gltf.list_buffer_names(file))
  return [file for file in files if file.name not in companion_names]


def make_not_found_error(path: Path) -> InputError:
  """Returns the error for a missing `path`, which suggests the most similar one."""
  names = {entry.name for entry in list_entries(path.parent)}
  matches = difflib.get_close_matches(path.name, names - {path.name}, 1, 0.8)
  hint = f" Did you mean {path.with_name(matches[0])}?" if matches else ""
  return InputError(f"{path} does not exist.{hint}")


def read_shapes(path: Path, columns: Selection | None = None) -> list[Shape]:
  """Returns the shapes in a file, as stored: one, unless the file is a batch."""
  if isinstance(contents := open_shapes(path, columns), Batch):
    return list(iterate_batch(path, contents, np.arange(contents.cloud_count)))
  return contents


def iterate_batch(path: Path, batch: Batch, indices: Indices) -> Iterator[Shape]:
  """Yields the clouds at increasing `indices` of the `batch` that `path` holds."""
  with errors.wrap_read_errors(path):
    base.validate_cloud_count(len(indices))
    yield from batch.iterate_clouds(indices)


def open_shapes(path: Path, columns: Selection | None = None) -> list[Shape] | Batch:
  """Like `read_shapes`, but does not read the clouds of a batch."""
  if not path.exists():
    raise make_not_found_error(path)
  if path.suffix.lower() not in FORMATS or not path.is_file():
    raise InputError(f"{path} is not a file of a known type: {' '.join(FORMATS)}.")
  if not (size := path.stat().st_size):
    raise InputError(f"{path} is empty.")
  if size > MAX_BYTES:
    raise InputError(f"{path} has {size:,} bytes, but the limit is {MAX_BYTES:,}.")
  file_format = FORMATS[path.suffix.lower()]
  with errors.wrap_read_errors(path):
    return file_format.read_shapes(path, *[columns] * file_format.has_columns)


def read_files[Contents](
  files: list[Path], read_file: Callable[[Path], Contents], skipped: dict[Path, str]
) -> Iterator[tuple[Path, Contents]]:
  """Yields each readable file with its contents, and adds the others to `skipped`.

  Each failure causes a warning, unless all files fail, which is an error.
  """
  unreported: list[InputError] = []
  for file in tqdm.tqdm(files, "read", unit="file", delay=3, disable=len(files) < 2):
    try:
      contents = read_file(file)
    except InputError as error:
      unreported.append(error)
      skipped[file] = str(error).replace(str(file), get_display_name(file))
    else:
      _flush_warnings(unreported)
      yield file, contents
  if len(unreported) == len(files) > 0:
    suffix = f" All {len(files):,} files are unreadable." if files[1:] else ""
    raise InputError(f"{unreported[0]}{suffix}") from unreported[0]
  _flush_warnings(unreported)


def _flush_warnings(failures: list[InputError]) -> None:
  while failures:
    warnings.warn(f"{failures.pop(0)} The file is skipped.", stacklevel=1)
