"""Directory locks and atomic file operations."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from pcjax.errors import InputError

_LOCK_FILE = ".pcjax.lock"


def require_directory(path: Path) -> None:
  """Raises `InputError` if `path` is a file. It need not exist."""
  if path.is_file():
    raise InputError(f"{path} is a file, but the output must be a directory.")


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
  """Creates `directory` and holds its exclusive lock, or raises `InputError`."""
  require_directory(directory)
  directory.mkdir(parents=True, exist_ok=True)
  try:
    lock = filelock.FileLock(directory / _LOCK_FILE).acquire(timeout=0)
  except filelock.Timeout:
    raise InputError(f"Another pcjax process is writing to {directory}.") from None
  with lock:
    yield


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[Path]:
  """Yields a temporary path, which is renamed to `path` if the block succeeds.

  Args:
    path: The file to replace, or a directory that does not exist yet.
    durable: Flush the contents to disk before the rename.
  """
  temporary_path = _get_temporary_path(path)
  _remove_path(temporary_path)
  try:
    with name_write_errors(temporary_path, path):
      yield temporary_path
      for file in list_files(temporary_path) if durable else ():
        with file.open("rb+") as stream:
          os.fsync(stream.fileno())
      temporary_path.replace(path)
  finally:
    _remove_path(temporary_path)


def atomic_remove(path: Path) -> None:
  """Removes a file or directory, which is never visible in a partly removed state."""
  _remove_path(_get_temporary_path(path))
  _remove_path(path.replace(_get_temporary_path(path)))


@contextlib.contextmanager
def name_write_errors(temporary_path: Path, final_path: Path) -> Iterator[None]:
  """Makes an `OSError` name `final_path` instead of `temporary_path` or no file."""
  try:
    yield
  except OSError as error:
    failed_path = Path(str(error.filename or temporary_path))
    if not failed_path.is_relative_to(temporary_path):
      raise
    filename = str(final_path / failed_path.relative_to(temporary_path))
    raise OSError(error.errno, error.strerror or str(error), filename) from error


def list_files(path: Path) -> list[Path]:
  """Returns the files below the directory `path`, or `path` itself if it is a file."""
  return sorted(filter(Path.is_file, (path, *path.rglob("*"))))


def list_visible_names(directory: Path) -> set[str]:
  """Returns the names in `directory` that do not start with a dot."""
  return {entry.name for entry in directory.glob("[!.]*")}


def _get_temporary_path(path: Path) -> Path:
  return path.with_name(f".{path.name}.partial")


def _remove_path(path: Path) -> None:
  shutil.rmtree(path, ignore_errors=True)
  path.unlink(missing_ok=True)
