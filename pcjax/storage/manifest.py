"""File ownership: the manifest that lists the files of an output with their SHA-256."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from pcjax import errors
from pcjax.errors import InputError
from pcjax.storage import filesystem, signatures, versioning

FORMAT_VERSION = 1

Manifest = dict[str, str]  # Relative POSIX path to SHA-256.


def get_manifest_file(directory: Path, group: str) -> Path:
  """Returns the path of the manifest of `group` in `directory`."""
  return directory / f".pcjax-{group}.json"


def read_manifest(directory: Path, group: str) -> Manifest:
  """Returns the stored manifest, or else that of the files with pcjax's signatures."""
  file = get_manifest_file(directory, group)
  if stored := versioning.read_versioned_json(file, FORMAT_VERSION):
    with errors.wrap_read_errors(file):
      return dict(stored["files"])
  return build_manifest(directory, signatures.find_output_files(directory, group))


def build_manifest(directory: Path, files: Iterable[Path]) -> Manifest:
  """Returns the manifest of `files`, which are below `directory`."""
  return {file.relative_to(directory).as_posix(): hash_file(file) for file in files}


def write_manifest(directory: Path, group: str, manifest: Manifest) -> None:
  """Stores `manifest` atomically."""
  file = get_manifest_file(directory, group)
  with filesystem.atomic_write(file, durable=True) as temporary_file:
    contents = {"format_version": FORMAT_VERSION, "files": manifest}
    versioning.write_json(temporary_file, contents)


def find_owned_paths(directory: Path, group: str) -> set[str]:
  """Returns the paths in the manifest that are unmodified files inside `directory`.

  Only these may be replaced or deleted.
  """
  root = directory.resolve()
  return {
    path
    for path, sha256 in read_manifest(directory, group).items()
    # `resolve` changes a path that contains `..` or a symbolic link.
    if (file := root / path).resolve() == file and file.is_relative_to(root)
    if file.is_file() and hash_file(file) == sha256
  }


def require_no_conflict(
  directory: Path, new_paths: Iterable[str], owned_paths: Collection[str]
) -> None:
  """Raises `InputError` if writing `new_paths` would touch a path that is not owned."""
  replaceable_paths = {*map(PurePath, owned_paths), *list_parents(owned_paths)}
  paths = list(new_paths)
  conflicts = [
    path
    for path in map(PurePath, paths)
    if path not in replaceable_paths and _is_occupied(directory / path)
  ]
  conflicts += [
    parent
    for parent in list_parents(paths)
    if (directory / parent).is_symlink() or (directory / parent).is_file()
  ]
  if conflicts:
    raise InputError(
      f"{directory / conflicts[0]} was not written by pcjax or has been modified, and "
      "the output needs its name. Move it, or choose another output directory."
    )


def list_parents(paths: Iterable[str]) -> list[PurePath]:
  """Returns the directories that contain the relative `paths`, children first."""
  parents = {parent for path in paths for parent in PurePath(path).parents[:-1]}
  return sorted(parents, reverse=True)


def hash_file(file: Path) -> str:
  """Returns the SHA-256 of the contents of `file`."""
  with file.open("rb") as stream:
    return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_occupied(path: Path) -> bool:
  return path.is_symlink() or path.is_file() or bool(filesystem.list_files(path))
