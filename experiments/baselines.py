"""Every attack at its defaults on PointNet: success, distortion, transfer and defenses.

  python -m experiments.baselines --data=PATH --out=out/baselines

Each attack is a resumable run in its own directory, which a second call reuses.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import pcjax
from experiments.common import assets, harness
from pcjax.evaluation.statistics import summarize_rate
from pcjax.evaluation.transfer_matrix import TransferMatrix
from pcjax.workflows import specs
from pcjax.workflows.attack import run_attack

_SLOW_ATTACKS = ("scp", "cosa", "adv3d", "geoa3", "knn", "shape_adv")
_TARGET_SPECS = {
  **{defense: f"pointnet+{defense}" for defense in pcjax.defenses.DEFENSES},
  **{name: name for name in ("pointnet_at", "dgcnn")},
}


def _measure_transfer(
  run: pcjax.Results, models: Mapping[str, pcjax.Classifier]
) -> dict[str, Any]:
  """Returns the success rate on each model, among its correctly classified clouds."""
  matrix = TransferMatrix(run.clean, run.label, harness.create_key())
  rates: dict[str, Any] = {}
  for name, outcomes in matrix.compute_row(models, run.adversarial, run.mask).items():
    rates |= summarize_rate(name, outcomes.success[outcomes.correct])
  return rates


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  harness.add_list_flag(parser, "attacks", pcjax.attacks.ATTACKS)
  harness.add_count_flag(parser, "limit", 100, "test clouds")
  harness.add_count_flag(
    parser, "slow_limit", 32, f"clouds for {', '.join(_SLOW_ATTACKS)}"
  )
  args = parser.parse_args(argv)
  with harness.open_report("baselines", args) as report:
    models = {name: specs.resolve_model(spec) for name, spec in _TARGET_SPECS.items()}
    for name in args.attacks:
      limit = min(args.limit, args.slow_limit) if name in _SLOW_ATTACKS else args.limit
      directory = args.out / f"{name}_{limit}{'_smoke' if args.smoke else ''}"
      options = assets.get_smoke_options(specs.resolve_attack(name), args.smoke)
      summary = run_attack(
        name, "pointnet", args.data, directory, options=options, limit=limit
      )
      report[name] = {
        **{
          key: value for key, value in summary.items() if key.startswith("success_rate")
        },
        **{key: summary[key] for key in ("attack", "clouds", "distortion")},
        "options": summary["settings"]["options"],
        "blind": _measure_transfer(pcjax.load_results(directory), models),
      }
      print(summary["attack"], report[name]["success_rate_counts"], flush=True)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
