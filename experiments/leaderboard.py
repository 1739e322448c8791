"""Every bundled model and defense under the suite of `pcjax evaluate`.

  python -m experiments.leaderboard --data=PATH --out=DIR [--page=FILE]

It resumes, and keeps the entries in `leaderboard.json`. Each --rival is a single attack
that is compared with the suite, at the budget that halves the clean accuracy. With an
empty --models, only the page is written. It includes `leaderboard_notes.txt` in --out.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

import pcjax
from experiments.common import harness, leaderboard_page, table_runner
from experiments.common.runs import Run, RunCache
from experiments.common.scales import SCALES
from pcjax.attacks.eot import sample_logits
from pcjax.errors import InputError
from pcjax.evaluation.audit import suite, summary
from pcjax.models import checkpoints
from pcjax.options import get_option_parameters
from pcjax.runtime import batching
from pcjax.storage import versioning

FORMAT_VERSION = 1
MODELS = (
  *checkpoints.list_bundled("classifier"),
  *(f"pointnet+{defense}" for defense in pcjax.defenses.DEFENSES),
)
_OMITTED_KEYS = ("classes", "rows", "identity", "skipped_files", "preparation")

Entry = dict[str, Any]


def get_budget_options(attack: str, curve: str, budget: float) -> dict[str, Any]:
  """Returns the options that limit `attack` to `budget`, or {} if it has none."""
  parameters = get_option_parameters(pcjax.attacks.ATTACKS[attack])
  has_epsilon, has_max_points = "epsilon" in parameters, "max_points" in parameters
  if curve == "by_epsilon":
    return {"epsilon": budget} if has_epsilon and not has_max_points else {}
  if not has_max_points:
    return {}
  return {"max_points": budget} | (
    {"epsilon": suite.EPSILONS[-1]} if has_epsilon else {}
  )


def compare_with_suite(
  cache: RunCache,
  run: Run,
  data: pcjax.Dataset,
  audit: Entry,
  curve: str,
  budget: float,
) -> dict[str, int | None]:
  """Counts the clouds that only `run` fools and, if any, those only the suite fools."""
  model, attack = cache.assets.load_model(run.model), pcjax.attacks.ATTACKS[run.attack]
  is_correct = np.array([row["clean_accuracy"] >= 0.5 for row in audit["rows"]])
  suite_fools = np.array(
    [bool(row[curve]) and row[curve]["budget"] <= budget for row in audit["rows"]]
  )

  def count_fooled(mask: Bool[np.ndarray, " b"]) -> int:
    if not mask.any():
      return 0
    subset, options = (
      data.take(mask),
      cache.get_scalar_options(run) | cache.load_array_options(run),
    )
    result = pcjax.run(
      attack, model, subset.clouds, subset.labels, cache.key, **options
    )
    accuracies = batching.map_rows(
      _compute_accuracy, (result.points, subset.labels), shared=model
    )
    return int((accuracies < 0.5).sum())

  attack_only, by_suite = (
    count_fooled(is_correct & ~suite_fools),
    is_correct & suite_fools,
  )
  suite_only = int(by_suite.sum()) - count_fooled(by_suite) if attack_only else None
  return {"only_it": attack_only, "only_suite": suite_only}


def _compute_accuracy(row: Any, model: pcjax.Classifier, _: None) -> jax.Array:
  points, label = row
  return (sample_logits(model, points, jax.random.key(1)).argmax(-1) == label).mean()


def _find_halving_budget(entry: Entry, curve: str) -> float:
  half_accuracy = entry["clean_accuracy"] / 2
  return min(entry[curve], key=lambda point: abs(point["accuracy"] - half_accuracy))[
    "budget"
  ]


def load_entries(file: Path) -> dict[str, Entry]:
  """Returns the stored entries by model, or {} if `file` does not exist."""
  return versioning.read_versioned_json(file, FORMAT_VERSION).get("entries", {})


def measure_entries(
  cache: RunCache, file: Path, limit: int, models: Sequence[str], attacks: Sequence[str]
) -> None:
  """Adds the missing audits and single attacks to `file`, saving after each."""
  data, entries = cache.assets.test.take(slice(limit)), load_entries(file)
  if any(
    (e["clouds"], e["suite"]) != (len(data), suite.VERSION) for e in entries.values()
  ):
    raise InputError(
      f"{file} has another suite version or --limit. Choose another directory."
    )

  def save_entries() -> None:
    harness.write_compact_json(
      file, {"format_version": FORMAT_VERSION, "entries": entries}
    )

  for name in models:
    pending = [
      (curve, attack)
      for curve in summary.CURVES
      for attack in attacks
      if get_budget_options(attack, curve, 1)
      and attack not in entries.get(name, {}).get(f"rivals_{curve}", {})
    ]
    if name in entries and not pending:
      continue
    print(name, flush=True)
    directory = cache.directory / "leaderboard" / name
    audit = pcjax.evaluate(cache.assets.load_model(name), data, out=directory).summary
    entry = entries.setdefault(
      name, {k: v for k, v in audit.items() if k not in _OMITTED_KEYS}
    )
    save_entries()
    for curve, attack in pending:
      budget = _find_halving_budget(entry, curve)
      run = Run(attack, name, get_budget_options(attack, curve, budget))
      counts = compare_with_suite(cache, run, data, audit, curve, budget)
      result = {"budget": budget, "steps": cache.format_steps(run), **counts}
      entry.setdefault(f"rivals_{curve}", {})[attack] = result
      save_entries()


def main(argv: Sequence[str]) -> None:
  parser = harness.create_parser(__doc__)
  harness.add_count_flag(parser, "limit", 32, "test clouds")
  harness.add_list_flag(parser, "models", MODELS)
  parser.add_argument(
    "--rival",
    action="append",
    default=[],
    choices=pcjax.attacks.ATTACKS,
    help="A single attack; may be repeated.",
  )
  parser.add_argument(
    "--scale", choices=SCALES, default="cpu", help="Sets their steps."
  )
  parser.add_argument(
    "--page", type=harness.parse_path, help="By default leaderboard.md in --out."
  )
  args = parser.parse_args(argv)
  file, notes_file = args.out / "leaderboard.json", args.out / "leaderboard_notes.txt"
  if args.models:
    cache = table_runner.open_cache(args.data, args.out, SCALES[args.scale])
    with harness.lock_experiment(cache.directory, "leaderboard"):
      measure_entries(cache, file, args.limit, args.models, args.rival)
  notes = notes_file.read_text(encoding="utf-8") if notes_file.exists() else ""
  page_file = args.page or file.with_suffix(".md")
  harness.write_text(page_file, leaderboard_page.render_page(load_entries(file), notes))
  print(f"Wrote {page_file}.")


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
