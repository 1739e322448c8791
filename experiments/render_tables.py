"""Regenerates each table experiment's Markdown and sign tests from its stored JSON.

  python -m experiments.render_tables --out=experiments/results/cpu

Nothing is measured, and the JSON files are not modified.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path

from experiments.common import harness, table_runner
from pcjax.errors import InputError


def import_experiments() -> dict[str, table_runner.Experiment]:
  """Returns every table experiment, by name."""
  return {
    file.stem: importlib.import_module(f"experiments.{file.stem}").EXPERIMENT
    for prefix in ("cosa", "scp", "own")
    for file in sorted(Path(__file__).parent.glob(f"{prefix}_*.py"))
  }


def main(argv: Sequence[str]) -> None:
  directory = harness.create_parser(__doc__, has_data=False).parse_args(argv).out
  experiments = import_experiments()
  files = [
    file for file in sorted(directory.glob("*.json")) if file.stem in experiments
  ]
  if not files:
    raise InputError(f"{directory} has no JSON file of a table experiment.")
  for file in files:
    page = table_runner.render_stored_page(experiments[file.stem], file)
    harness.write_text(file.with_suffix(".md"), page)


if __name__ == "__main__":
  harness.run_program(main)
