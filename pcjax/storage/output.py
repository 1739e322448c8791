"""`Output`: the checks before a command writes to a directory."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from pcjax.errors import InputError
from pcjax.storage import filesystem, layouts, manifest, resume_state, transaction

_NESTED_DIRECTORIES = (
  layouts.ARRAYS_DIRECTORY,
  layouts.CLOUDS_DIRECTORY,
  layouts.PATCHES_DIRECTORY,
  *layouts.AUDIT_RUN_DIRECTORIES,
)


@dataclasses.dataclass(frozen=True)
class Output:
  """A request to write an output.

  Attributes:
    directory: The output directory.
    layout: The paths that will be written there.
    overwrite: Whether `directory` may hold files, and an old output may be replaced.
    input_files: Files that the command reads, which must not be replaced.
  """

  directory: Path
  layout: layouts.Layout
  overwrite: bool
  input_files: Sequence[Path] = ()

  def validate(self, *, is_resuming: bool = False) -> None:
    """Raises `InputError` unless the output can be written without loss."""
    filesystem.require_directory(self.directory)
    transaction.recover_output(self.directory)
    names = filesystem.list_visible_names(self.directory)
    if not filesystem.list_visible_names(self.directory / resume_state.DIRECTORY):
      names.discard(resume_state.DIRECTORY)
    if names and not self.overwrite and not is_resuming:
      raise InputError(
        f"{self.directory} is not empty. Choose another directory, or pass --overwrite."
      )
    self._require_not_nested()
    owned_paths = manifest.find_owned_paths(self.directory, self.layout.group)
    root = self.directory.resolve()
    affected_files = {root / path for path in (*owned_paths, *self.layout.paths)}
    for file in self.input_files:
      if file.exists() and file.resolve() in affected_files:
        raise InputError(
          f"The output in {self.directory} would replace the input {file}. Choose "
          "another output directory."
        )
    manifest.require_no_conflict(self.directory, self.layout.paths, owned_paths)

  @contextlib.contextmanager
  def lock(self) -> Iterator[None]:
    """Holds the directory's lock, after completing any interrupted commit."""
    transaction.recover_output(self.directory)
    with filesystem.lock_directory(self.directory):
      yield

  def commit(self, write: transaction.Writer) -> None:
    """Replaces the old output by what `write` writes. The caller holds the lock."""
    transaction.replace_output(self.directory, self.layout.group, write)

  def save(self, write: transaction.Writer) -> None:
    """Locks, validates and commits, for an output that has no resume state."""
    with self.lock():
      self.validate()
      self.commit(write)

  def _require_not_nested(self) -> None:
    """Rejects a directory that is a part of another output."""
    directory = self.directory.resolve()
    if directory.name not in _NESTED_DIRECTORIES:
      return
    for group in layouts.GROUPS:
      paths = manifest.find_owned_paths(directory.parent, group)
      if any(path.startswith(f"{directory.name}/") for path in paths):
        raise InputError(
          f"{self.directory} is a part of the output in its parent directory. Choose "
          "another output directory."
        )
