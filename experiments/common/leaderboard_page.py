"""The leaderboard as Markdown."""

from collections.abc import Mapping
from typing import Any

from experiments.common.markdown import format_provenance, render_table
from pcjax.evaluation.audit import summary

Entries = Mapping[str, Mapping[str, Any]]

_CURVE_TITLES = {
  "by_epsilon": "Accuracy by maximum displacement ε, on any number of points",
  "by_points": "Accuracy by the number of points removed, or moved by at most 0.18",
}


def render_page(entries: Entries, notes: str = "") -> str:
  """Renders a table per accuracy curve, and the comparison with single attacks."""
  if not entries:
    return "# Leaderboard\n"
  first_entry = next(iter(entries.values()))
  blocks = [
    "# Leaderboard",
    f"Accuracy (%) under suite {first_entry['suite']} of `pcjax evaluate`, on the "
    f"first {first_entry['clouds']} test clouds of ModelNet40. Attacks "
    "differentiate through each defense. Models are sorted by their mean over budgets.",
    f"{format_provenance(entries.values())} {notes}".strip(),
    "`python -m experiments.leaderboard` generates this page.",
  ]
  for curve, title in _CURVE_TITLES.items():
    blocks += [f"## {title}", _render_curve(entries, curve)]
  warnings = [
    f"- `{name}`: {text}"
    for name, entry in entries.items()
    for text in entry["checks"].values()
  ]
  blocks += [
    "## Confidence intervals",
    "The 95% Wilson interval of each accuracy above. The order of two models is not "
    "established where their intervals overlap.",
    _render_intervals(entries),
    "## Sanity checks",
    "\n".join(warnings) or "All checks pass.",
    "## Single attacks compared with the suite",
    "Each attack runs at the budget that halves the model's accuracy, on the clouds "
    "that the suite did not fool. If it fools any, it also runs on the clouds that the "
    "suite fooled. The last two columns count the clouds that only one of them fools.",
    _render_single_attacks(entries),
  ]
  return "\n\n".join(blocks) + "\n"


def _render_curve(entries: Entries, curve: str) -> str:
  accuracies = {
    name: [entry["clean_accuracy"], *(point["accuracy"] for point in entry[curve])]
    for name, entry in entries.items()
  }
  rows = (
    [f"`{name}`", *map(_format_percentage, accuracies[name])]
    for name in sorted(
      entries, key=lambda name: sum(accuracies[name][1:]), reverse=True
    )
  )
  budgets = (str(point["budget"]) for point in next(iter(entries.values()))[curve])
  return render_table(["Model", "Clean", *budgets], rows)


def _render_intervals(entries: Entries) -> str:
  """All entries have the same number of clouds, so an accuracy has one interval."""
  intervals: dict[str, list[float]] = {}
  for entry in entries.values():
    rates = [(entry["clean_accuracy"], entry["clean_accuracy_interval"])]
    rates += [
      (p["accuracy"], p["accuracy_interval"]) for c in _CURVE_TITLES for p in entry[c]
    ]
    intervals |= {
      _format_percentage(accuracy): interval for accuracy, interval in rates
    }
  rows = (
    [text, *map(_format_percentage, intervals[text])]
    for text in sorted(intervals, key=float)
  )
  return render_table(["Accuracy", "Lower bound", "Upper bound"], rows)


def _render_single_attacks(entries: Entries) -> str:
  rows = (
    [
      f"`{name}`",
      summary.format_budget(curve, result["budget"]),
      f"`{attack}`",
      result["steps"],
      result["only_it"],
      "not run" if result["only_suite"] is None else result["only_suite"],
    ]
    for name, entry in entries.items()
    for curve in _CURVE_TITLES
    for attack, result in entry.get(f"rivals_{curve}", {}).items()
  )
  return render_table(
    ["Model", "Budget", "Attack", "Steps", "Attack only", "Suite only"], rows
  )


def _format_percentage(fraction: float) -> str:
  return f"{100 * fraction:.1f}"
