"""The effect of each departure from the papers, on validation clouds.

  python -m experiments.departures --attack=scp --data=PATH --out=out/departures

Each row changes one aspect of the attack's defaults, and attacks the bundled PointNet.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import pcjax
from experiments.common import assets, harness
from pcjax.evaluation import scoring
from pcjax.evaluation.transfer_matrix import TransferMatrix
from pcjax.workflows import specs

_PROJECTIONS = {name: {"projection": name} for name in ("own", "reference", "none")}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
  "scp": {
    "default": {},
    "largest_gradients": {"selection": "gradient"},
    "gauss_newton": {"selection": "gauss_newton"},
    "literal_selection": {
      "selection": "literal",
      "tolerance": 1e-6,
      "raw_logits": True,
    },
    "l2_distance": {"l2_weight": 1.0, "chamfer_weight": 0.0, "hausdorff_weight": 0.0},
  },
  "cosa": {
    "default": {},
    "decoded_anew": {"residual": False},
    "margin_loss": {"loss": "margin"},
    "unbounded_latent": {"bounded_latent": False},
    "literal": {
      "raw_logits": True,
      "loss": "cross_entropy",
      "perceptual_weight": 1.0,
      "hausdorff_weight": 0.1,
      "residual": False,
      "bounded_latent": False,
    },
    "no_subspaces": {"base_subspace": False, "perturbation_subspace": False},
  },
  "pf_attack": _PROJECTIONS,
  "cfg": _PROJECTIONS,
  "shape_adv": {"reconstruction": {"rounds": 1, "steps": 0}},
}


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  parser.add_argument("--attack", choices=VARIANTS, default="scp", help="The attack.")
  harness.add_count_flag(parser, "limit", 32, "validation clouds")
  parser.add_argument(
    "--options", action="append", default=[], help="For all rows, such as steps=100."
  )
  args = parser.parse_args(argv)
  with harness.open_report(f"{args.attack}_departures", args) as report:
    attack, key = specs.resolve_attack(args.attack), harness.create_key()
    models = {name: pcjax.load_model(name) for name in ("pointnet", "dgcnn")}
    data = assets.load_correct_clouds(models["pointnet"], args.data, "validation")
    data = data.take(slice(args.limit))
    matrix = TransferMatrix(data.clouds, data.require_labels(), key)
    report["options"] = assets.get_smoke_options(attack, args.smoke)
    report["options"] |= specs.parse_options(",".join(args.options), attack)
    for name, changes in VARIANTS[args.attack].items():
      options = report["options"] | changes | assets.load_required_options(attack)
      result = pcjax.run(
        attack, models["pointnet"], data.clouds, data.labels, key, **options
      )
      summaries = matrix.summarize_row(models, result.points)
      distortion = scoring.compute_mean_distortion(
        data.clouds, np.asarray(result.points)
      )
      report[name] = {"changes": changes, **summaries, "distortion_of_all": distortion}
      rates = (f"{model} {s['success_rate_counts']}" for model, s in summaries.items())
      means = (f"{metric} {value:.3g}" for metric, value in distortion.items() if value)
      print(name, *rates, *means, sep=", ", flush=True)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
