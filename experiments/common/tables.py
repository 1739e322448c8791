"""The definition of an experiment's tables, and the papers' values for them."""

import csv
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.common.measures import Measurements
from experiments.common.runs import Run, RunCache, RunOutput
from experiments.common.sign_tests import Comparison

Record = dict[str, Any]  # A measured row, as it is stored.
Section = dict[str, dict[str, Record]]  # One dataset's records, by table and row name.


class Column(NamedTuple):
  """The measurement `key`, displayed in multiples of `unit`."""

  title: str
  key: str
  unit: float = 1.0
  decimals: int = 2


class Row(NamedTuple):
  """A run and its measurements.

  Attributes:
    labels: One per heading of the table. They are the keys of stored records.
    run: The attack.
    target_models: The models that classify its clouds, by measurement key.
    mean_rates: For each further key, the keys of the target models that it averages.
    measure_extra: Returns any further measurements.
  """

  labels: tuple[str, ...]
  run: Run
  target_models: Mapping[str, str] = {}
  mean_rates: Mapping[str, Sequence[str]] = {}
  measure_extra: Callable[[RunCache, RunOutput], Measurements] | None = None

  @property
  def name(self) -> str:
    return format_row_name(*self.labels)


class Table(NamedTuple):
  """Rows, columns and sign tests. Any published values are in published/`name`.csv."""

  name: str
  title: str
  headings: Sequence[str]
  rows: Sequence[Row]
  columns: Sequence[Column]
  comparisons: Sequence[Comparison] = ()

  def get_published_values(self, dataset: str, row: Row) -> dict[str, float]:
    """Returns the paper's values for `row`, in the units of the measurements."""
    cells = _read_published_table(self.name).get((dataset, row.name), {})
    return {
      column.key: float(cells[column.key]) * column.unit
      for column in self.columns
      if cells.get(column.key)
    }


def format_row_name(*labels: object) -> str:
  """Returns the name of the row with `labels`."""
  return " / ".join(map(str, labels))


def create_rate_column(title: str, key: str) -> Column:
  """Returns a column of percentages."""
  return Column(title, key, 0.01, 1)


@functools.cache
def _read_published_table(name: str) -> dict[tuple[str, str], dict[str, str]]:
  file = Path(__file__).with_name("published") / f"{name}.csv"
  lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
  return {(line["data"], line["row"]): line for line in csv.DictReader(lines)}
