"""An experiment's tables as Markdown."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments.common import sign_tests
from experiments.common.assets import DATASETS, MODELNET40
from experiments.common.measures import Measurement
from experiments.common.tables import Column, Record, Section, Table

_LEGEND = (
  "A cell holds the measured value, its counts and 95% confidence interval in "
  "parentheses, and the paper's value in square brackets. Rates are percentages of the "
  "clouds that each model classifies correctly when clean."
)
_SIGN_TEST_LEGEND = (
  "Two-sided paired sign tests on the clouds that both rows attacked, without "
  "correction for multiple comparisons. A win is a cloud on which the first attack "
  "fools more of the target models than the second."
)


def render_page(
  title: str,
  tables: Sequence[Table],
  sections: Mapping[str, Section],
  image_files: Sequence[Path],
) -> str:
  """Renders each table for each dataset that has measured or published values."""
  blocks = [f"# {title}", _LEGEND]
  for table in tables:
    for dataset in DATASETS:
      records = sections.get(dataset, {}).get(table.name, {})
      is_published = any(table.get_published_values(dataset, row) for row in table.rows)
      if records or is_published or dataset == MODELNET40:
        blocks += [
          f"## {table.title}: {dataset}",
          _render_records(table, dataset, records),
        ]
      if records:
        blocks.append(format_provenance(records.values()))
      if tests := sign_tests.run_sign_tests(table.comparisons, records):
        blocks += ["### Sign tests", _SIGN_TEST_LEGEND, _render_sign_tests(tests)]
  blocks += [f"![{file.stem.replace('_', ' ')}]({file.name})" for file in image_files]
  return "\n\n".join(blocks) + "\n"


def render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
  """Renders one Markdown table."""
  lines = headings, ["---"] * len(headings), *rows
  return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def format_provenance(records: Collection[Mapping[str, Any]]) -> str:
  """Returns a sentence that names the releases and devices that measured `records`."""
  releases = " and ".join(sorted({record["versions"]["pcjax"] for record in records}))
  devices = " and on ".join(sorted({record["device"] for record in records}))
  return (
    f"Measured with release {releases} (its code, defaults and weights) on {devices}."
  )


def _render_records(table: Table, dataset: str, records: Mapping[str, Record]) -> str:
  headings = [*table.headings, "Clouds", "Steps", *(c.title for c in table.columns)]
  lines = []
  for row in table.rows:
    record, published = (
      records.get(row.name, {}),
      table.get_published_values(dataset, row),
    )
    measurements = record.get("figures", {})
    cells = (
      _format_cell(column, measurements.get(column.key), published.get(column.key))
      for column in table.columns
    )
    lines.append(
      [*row.labels, record.get("clouds", ""), record.get("steps", ""), *cells]
    )
  return render_table(headings, lines)


def _render_sign_tests(tests: Mapping[str, Mapping[str, Any]]) -> str:
  rows = (
    [name, test["wins"], test["losses"], test["ties"], f"{test['p_value']:.2g}"]
    for name, test in tests.items()
  )
  return render_table(["Comparison", "Wins", "Losses", "Ties", "p"], rows)


def _format_cell(
  column: Column, measurement: Measurement | None, published: float | None
) -> str:
  def format_value(value: float) -> str:
    return f"{value / column.unit:.{column.decimals}f}"

  text = "not measured" if measurement is None else "undefined"
  if measurement and measurement["value"] is not None:
    counts = "/".join(map(str, measurement.get("counts", ())))
    interval = " to ".join(map(format_value, measurement.get("interval", ())))
    details = "; ".join(filter(None, (counts, interval)))
    text = f"**{format_value(measurement['value'])}**" + (
      f" ({details})" if details else ""
    )
  return text if published is None else f"{text} [{published / column.unit:g}]"
