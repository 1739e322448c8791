"""Escaping of control characters in text that is written to a terminal."""

import re
from typing import Any, TextIO

# C0 and C1 controls except tab, line separators, bidirectional overrides, surrogates.
_CONTROL_CHARACTER = re.compile(
  r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
  """Returns `text` as one line, with each control character as a Python escape."""
  return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingStream:
  """A proxy of a text stream that escapes control characters other than newline.

  Args:
    stream: The stream to write to.
    allow_progress_bars: Pass through the carriage return that starts a write.
  """

  def __init__(self, stream: TextIO, *, allow_progress_bars: bool = False) -> None:
    self._stream, self._allow_progress_bars = stream, allow_progress_bars

  def write(self, text: str) -> int:
    prefix = "\r" if self._allow_progress_bars and text.startswith("\r") else ""
    lines = text.removeprefix(prefix).split("\n")
    self._stream.write(prefix + "\n".join(map(escape_control_characters, lines)))
    return len(text)

  def flush(self) -> None:
    self._stream.flush()

  def __getattr__(self, name: str) -> Any:
    return getattr(self._stream, name)
