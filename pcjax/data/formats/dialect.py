"""The dialect of a delimited text file: its delimiter and its number format."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Row = list[str]

_DELIMITERS = (";", "|", ",", None, "\t")  # None is any sequence of spaces and tabs.
_INTEGER = re.compile(r"[+-]?\d+")
_QUOTED_OR_UNQUOTED = re.compile(r'"([^"]*)"|(\S+)')


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
  integer = rf"(?:[1-9]\d{{0,2}}(?:[{thousands}' \xa0\u202f]\d{{3}})+|\d+)"
  digits = rf"(?:{integer}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[ed][+-]?\d+)?"
  return re.compile(rf"[+-]?(?:{digits}|nan|inf|infinity)", re.IGNORECASE)


_NUMBER_PATTERNS = {pair[0]: _compile_number_pattern(*pair) for pair in (".,", ",.")}


class Dialect(NamedTuple):
  """A table's delimiter and decimal separator."""

  delimiter: str | None
  decimal: str = "."

  def split_cells(self, line: str) -> Row:
    """Returns the cells of `line`, without quotes or a comment."""
    line = re.sub(r"(^|\s)(#(?![A-Z/0]+[!?]?([,;|\t]|$))|//).*", "", line)
    if self.delimiter is None:
      return [quoted or plain for quoted, plain in _QUOTED_OR_UNQUOTED.findall(line)]
    [row] = csv.reader([line], delimiter=self.delimiter, skipinitialspace=True)
    return [cell.strip() for cell in row]

  def parse_number(self, cell: str) -> float | None:
    """Returns the value of `cell`, or None if it is not a number in this dialect."""
    if not _NUMBER_PATTERNS[self.decimal].fullmatch(cell):
      return None
    ungrouped = re.sub(rf"[^\w+{self.decimal}-]", "", cell.lower())
    return float(ungrouped.replace(",", ".").replace("d", "e"))


def is_number(cell: str) -> bool:
  """Returns whether `cell` is a number with either decimal separator."""
  return any(pattern.fullmatch(cell) for pattern in _NUMBER_PATTERNS.values())


def is_integer(cell: str) -> bool:
  """Returns whether `cell` is written as an integer."""
  return bool(_INTEGER.fullmatch(cell))


def detect_delimiter(lines: Sequence[str]) -> tuple[str | None, dict[int, Row]]:
  """Returns the delimiter with the most uniform numeric rows, and those by index."""
  best: tuple[str | None, dict[int, Row]] = (None, {})
  for delimiter in _DELIMITERS:
    indices = (i for i, line in enumerate(lines) if (delimiter or "") in line)
    rows = {index: Dialect(delimiter).split_cells(lines[index]) for index in indices}
    number_masks = {index: tuple(map(is_number, row)) for index, row in rows.items()}
    mask_counts = Counter(mask for mask in number_masks.values() if sum(mask) >= 3)
    for mask, count in mask_counts.most_common(1):
      if count > len(best[1]):
        best = delimiter, {i: row for i, row in rows.items() if number_masks[i] == mask}
  return best


def detect_decimal_separator(columns: Sequence[Sequence[str]]) -> str:
  """Returns the separator that parses most cells, or raises if it is ambiguous."""
  cells = [cell for column in columns for cell in column]
  match_counts = {
    separator: sum(map(bool, map(pattern.fullmatch, cells)))
    for separator, pattern in _NUMBER_PATTERNS.items()
  }
  if match_counts["."] != match_counts[","]:
    return max(match_counts, key=match_counts.__getitem__)
  # If every cell has the separator, both interpretations differ only in scale.
  for column in columns:
    example = next((cell for cell in column if "," in cell or "." in cell), None)
    if example and any(map(is_integer, column)):
      raise ValueError(
        f"{example!r} is ambiguous: it may have a decimal or a thousands separator. "
        "Save the file without thousands separators."
      )
  return "," if any("," in cell for cell in cells) else "."
