"""Reads text files in blocks, so that a large scan is never in memory as text."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import chardet
import numpy as np
from jaxtyping import Float, Int

_BLOCK_SIZE = 2**22  # Characters.
_MAX_HEADER_SIZE = 2**17
# Numbers and keywords are ASCII, so any code page parses as UTF-8, whereas a wrongly
# guessed multi-byte encoding could consume a digit or a delimiter.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_SIZE = 12  # Bytes. A longer sample could misdetect a binary body as UTF-16.
_WINDOWS_NAN = re.compile(r"-?(?:nan\(\w*\)|1\.#(?:QNAN|IND|INF)\d*)", re.IGNORECASE)


def open_text(path: Path, errors: str = "replace") -> TextIO:
  """Opens a text file. `errors` handles the bytes that are not valid Unicode."""
  with path.open("rb") as file:
    detected = chardet.detect(
      file.read(_SAMPLE_SIZE), include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
  return path.open(encoding=detected["encoding"], errors=errors)


def read_header(path: Path) -> str:
  """Returns a prefix of the file that includes its header, and any data after it."""
  with open_text(path) as file:
    return file.read(_MAX_HEADER_SIZE)


def find_body_offset(path: Path, pattern: str) -> int:
  """Returns the byte offset after the line that matches `pattern`, except a comment."""
  with path.open("rb") as file:
    line_pattern = rf"(?i)(?:^|[\r\n]){pattern}[^\r\n]*(\r\n?|\n)".encode()
    if match := re.search(line_pattern, file.read(_MAX_HEADER_SIZE)):
      return match.end()
  raise ValueError("it is truncated within its header.")


def iterate_blocks(path: Path) -> Iterator[str]:
  """Yields blocks of complete lines, with NaN and the minus sign in standard form."""
  with open_text(path) as file:
    while block := file.read(_BLOCK_SIZE):
      if "\0" in block:
        raise ValueError("it contains binary data where text is expected.")
      block += file.readline()
      while block.endswith("\\\n") and (continuation := file.readline()):
        block += continuation
      if "(" in block or "#" in block:
        block = _WINDOWS_NAN.sub("nan", block)
      yield block.replace("\N{MINUS SIGN}", "-")


def split_lines(block: str) -> list[str]:
  """Returns non-empty space-delimited lines, without comments or decimal commas."""
  block = re.sub("#.*", "", block).replace(",", ".")
  return list(filter(None, map(str.strip, block.split("\n"))))


def iterate_lines(path: Path) -> Iterator[str]:
  """Applies `split_lines` to a whole file."""
  return itertools.chain.from_iterable(map(split_lines, iterate_blocks(path)))


def parse_columns(
  lines: Iterable[str], column_indices: Iterable[int]
) -> Float[np.ndarray, "rows columns"]:
  """Returns the given columns of space-delimited `lines`."""
  lines, indices = iter(lines), list(column_indices)
  if (first_line := next(lines, None)) is None:
    return np.empty((0, len(indices)))
  return np.loadtxt(itertools.chain([first_line], lines), usecols=indices, ndmin=2)


def parse_ragged_rows(
  lines: list[str],
) -> tuple[Float[np.ndarray, " numbers"], Int[np.ndarray, " rows"]]:
  """Returns all numbers of space-delimited `lines`, and the count on each line."""
  row_lengths = np.fromiter(map(len, map(str.split, lines)), int, len(lines))
  return np.array(" ".join(lines).split(), float), row_lengths
