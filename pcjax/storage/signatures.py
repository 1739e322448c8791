"""Recognizes an output that has no manifest by the names and contents of its files.

Releases up to 0.5.0 wrote no manifest, and a copy may omit hidden files.
"""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pcjax.errors import InputError
from pcjax.storage import filesystem, layouts, versioning

_HEADER_BYTES = 4096
_HEADER_PATTERNS = {
  ".csv": rb"\xef\xbb\xbfname,label,(target,)?clean_prediction,prediction,success,",
  ".html": rb"<!doctype html>.* \xc2\xb7 pcjax</title>",
  ".png": rb"\x89PNG.*Software\x00Matplotlib",
  ".ply": rb"ply\n.*\ncomment pcjax\.format_version ",
  ".stl": rb"solid pcjax_patch\s",
}
_ORBAX_FILE = re.compile(
  r"_CHECKPOINT_METADATA|_METADATA|_sharding|commit_success\.txt"
  r"|array_metadatas/process_\d+"
  r"|(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]{32})"
)


def find_output_files(directory: Path, group: str) -> list[Path]:
  """Returns the files of the output of `group` in `directory`."""
  if group == layouts.CHECKPOINT_GROUP:
    return _find_checkpoint_files(directory)
  return list({*_find_run_files(directory), *_find_audit_files(directory)})


def _find_checkpoint_files(directory: Path) -> list[Path]:
  record_file = directory / layouts.RECORD_FILE
  if not {"format_version", "kind", "architecture"} <= read_object(record_file).keys():
    return []
  arrays_directory = directory / layouts.ARRAYS_DIRECTORY
  return [record_file] + [
    file
    for file in filesystem.list_files(arrays_directory)
    if _ORBAX_FILE.fullmatch(file.relative_to(arrays_directory).as_posix())
  ]


def _find_run_files(directory: Path) -> list[Path]:
  results_file = directory / layouts.RESULTS_FILE
  try:
    with results_file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
      if layouts.RESULTS_VERSION_KEY not in archive:
        return []
      layout = layouts.build_run_layout(archive["name"].tolist(), has_patches=True)
  except (OSError, KeyError, ValueError, zipfile.BadZipFile):
    return []
  return [results_file, *filter(_has_signature, (directory / p for p in layout.paths))]


def _find_audit_files(directory: Path) -> list[Path]:
  summary_file = directory / layouts.AUDIT_FILE
  if not _has_signature(summary_file):
    return []
  files = [summary_file, *filter(_has_signature, [directory / layouts.REPORT_FILE])]
  for name in layouts.AUDIT_RUN_DIRECTORIES:
    files += _find_run_files(directory / name)
  return files


def _has_signature(file: Path) -> bool:
  if file.suffix == ".json":
    versions = read_object(file).get("versions")
    return isinstance(versions, dict) and {"pcjax", "jax", "flax"} <= versions.keys()
  if file.suffix not in _HEADER_PATTERNS or not file.is_file():
    return False
  with file.open("rb") as stream:
    header = stream.read(_HEADER_BYTES)
  return bool(re.match(_HEADER_PATTERNS[file.suffix], header, re.DOTALL))


def read_object(file: Path) -> dict[str, Any]:
  """Returns the JSON object in `file`, or an empty dict for any other contents."""
  try:
    return versioning.read_json(file)
  except InputError:
    return {}
