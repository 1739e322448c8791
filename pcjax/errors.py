"""`InputError`, the one exception that pcjax raises for invalid input."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path

from pcjax.terminal import escape_control_characters


class InputError(ValueError):
  """An argument or an input file is invalid. The message is one line."""

  def __str__(self) -> str:
    return escape_control_characters(super().__str__())


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
  """Returns the error for an unknown `name`, which suggests the most similar one."""
  choices = sorted(known)
  by_lower_case = {choice.lower(): choice for choice in choices}
  matches = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
  hint = f" Did you mean {by_lower_case[matches[0]]!r}?" if matches else ""
  return InputError(f"Unknown {kind} {name!r}.{hint} Choices: {', '.join(choices)}.")


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
  """Converts a parser's exception to a one-line `InputError` that names `path`."""
  try:
    yield
  except InputError:
    raise
  except Exception as error:  # Parsers raise arbitrary types on corrupt files.
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    raise InputError(f"Cannot read {path}: {cause}") from error
