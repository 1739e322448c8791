"""Replaces all files of an output, or none, in a directory that may hold other files.

The new files are written to a staging directory. Renaming it to the commit directory is
the commit point: before it the old output is intact, and after it only deletions and
renames remain, which the next reader or writer completes if the process is killed.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from pcjax.storage import filesystem, layouts, manifest

Writer = Callable[[Path], None]  # Writes an output into an empty directory.


def replace_output(directory: Path, group: str, write: Writer) -> None:
  """Replaces the output of `group` in `directory`, whose lock the caller holds."""
  commit_directory = _get_commit_directory(directory, group)
  with (
    filesystem.name_write_errors(commit_directory, directory),
    filesystem.atomic_write(commit_directory, durable=True) as staging_directory,
  ):
    staging_directory.mkdir()
    write(staging_directory)
    new_files = filesystem.list_files(staging_directory)
    new_manifest = manifest.build_manifest(staging_directory, new_files)
    manifest.write_manifest(staging_directory, group, new_manifest)
    # A partly deleted output could no longer be recognized by its signatures.
    if old_manifest := manifest.read_manifest(directory, group):
      manifest.write_manifest(directory, group, old_manifest)
    owned_paths = manifest.find_owned_paths(directory, group)
    manifest.require_no_conflict(directory, new_manifest, owned_paths)
  _apply_commit(directory, group)


def recover_output(directory: Path) -> None:
  """Completes any commit in `directory` that was interrupted. It takes the lock."""
  for group in layouts.GROUPS:
    if _get_commit_directory(directory, group).is_dir():
      with filesystem.lock_directory(directory):
        _apply_commit(directory, group)


def _apply_commit(directory: Path, group: str) -> None:
  """Deletes the old files and moves the new ones in. It can restart at any step."""
  commit_directory = _get_commit_directory(directory, group)
  if not commit_directory.is_dir():  # Another process completed it before the lock.
    return
  new_manifest_file = manifest.get_manifest_file(commit_directory, group)
  if new_manifest_file.exists():
    old_paths = manifest.find_owned_paths(directory, group)
    for path in sorted(old_paths, key=lambda path: path not in layouts.MARKER_FILES):
      (directory / path).unlink()
    for parent in manifest.list_parents(old_paths):
      with contextlib.suppress(OSError):  # It holds other files.
        (directory / parent).rmdir()
    new_manifest_file.replace(manifest.get_manifest_file(directory, group))
  new_paths = [
    file.relative_to(commit_directory).as_posix()
    for file in filesystem.list_files(commit_directory)
  ]
  manifest.require_no_conflict(directory, new_paths, ())
  for path in sorted(new_paths, key=lambda path: path in layouts.MARKER_FILES):
    (directory / path).parent.mkdir(parents=True, exist_ok=True)
    (commit_directory / path).replace(directory / path)
  filesystem.atomic_remove(commit_directory)


def _get_commit_directory(directory: Path, group: str) -> Path:
  return directory / f".pcjax-{group}-commit"
