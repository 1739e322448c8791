"""JSON files and the format versions of stored data."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pcjax import errors
from pcjax.errors import InputError


def read_json(file: Path) -> dict[str, Any]:
  """Returns the JSON object in `file`, or an empty dict if the file does not exist."""
  with errors.wrap_read_errors(file):
    return {**json.loads(file.read_text(encoding="utf-8"))} if file.exists() else {}


def read_versioned_json(file: Path, latest_version: int) -> dict[str, Any]:
  """Like `read_json`, but rejects a `format_version` above `latest_version`."""
  if contents := read_json(file):
    with errors.wrap_read_errors(file):
      require_supported_version(file, contents["format_version"], latest_version)
  return contents


def write_json(
  file: Path, contents: Mapping[str, Any], *, allow_nan: bool = False
) -> None:
  """Writes `contents` to `file` as indented JSON."""
  text = json.dumps(contents, indent=2, allow_nan=allow_nan)
  file.write_text(text + "\n", encoding="utf-8")


def require_supported_version(path: Path, version: int, latest_version: int) -> None:
  """Raises `InputError` if `path` was written by a later release."""
  if int(version) > latest_version:
    raise InputError(f"{path} has format version {version}: upgrade pcjax to read it.")
