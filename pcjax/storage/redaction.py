"""Removes the directories of the local machine from text that is stored or shared."""

import os
import re
from pathlib import PurePath
from typing import Any

# From the start of an absolute, home or dot-relative path to its last separator.
_DIRECTORY = re.compile(
  r"""(?<![^\s'"=(\[,])(?:[A-Za-z]:|~\w*|\.\.?)?[/\\](?![\s/])(?:[^:=\n]*[/\\])?"""
)


def redact_path(argument: str | os.PathLike[str]) -> str:
  """Returns the last component of a path, or of each in a comma-separated list."""
  is_one_path = os.path.exists(os.path.expanduser(argument))
  paths = [str(argument)] if is_one_path else str(argument).split(",")
  return ",".join(PurePath(path).name or path for path in paths)


def redact_text(text: str) -> str:
  """Returns `text` without the directory part of the paths in it."""
  return _DIRECTORY.sub("", text)


def redact_option(value: Any) -> Any:
  """Returns an option's value, or its last component if it is a path."""
  if not isinstance(value, str):
    return value
  return redact_path(value) if os.path.exists(value) else redact_text(value)
