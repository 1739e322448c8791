"""Compares CoSA's priors by their transfer from PointNet at the paper's CD and HD.

  python -m experiments.prior_selection --priors=modelnet40,DIR --data=STANDARD \\
    --random_data=RANDOM --out=DIR

`epsilon` bounds every cloud's HD. The perceptual weight is calibrated on the first few
clouds, without the target models, so that the mean CD is near the paper's.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pcjax
from experiments.common import assets, harness, samplings
from pcjax.evaluation import scoring
from pcjax.evaluation.transfer_matrix import TransferMatrix
from pcjax.geometry import distances
from pcjax.types import HostClouds

_PAPER_CD, _PAPER_HD = 1.75e-3, 1.07e-2
_TARGETS = ("dgcnn", "pct", "pointmamba")
_INITIAL_WEIGHT, _CALIBRATION_STEPS = 2000.0, 3


def calibrate_weight(measure_cd: Callable[[float], float], steps: int) -> float:
  """Returns the weight at which `measure_cd`, which falls with it, is the paper's."""
  weight = _INITIAL_WEIGHT
  for _ in range(steps):
    # CD falls more slowly than 1 / weight, so this iteration does not overshoot much.
    weight *= float(np.clip((measure_cd(weight) / _PAPER_CD) ** 1.5, 0.1, 10))
  return weight


def measure_prior(
  source: pcjax.Classifier,
  data: pcjax.Dataset,
  calibration: pcjax.Dataset,
  options: dict[str, Any],
) -> tuple[float, HostClouds]:
  """Returns the calibrated perceptual weight, and CoSA's clouds for `data` at it."""

  def attack_clouds(part: pcjax.Dataset, weight: float) -> HostClouds:
    arguments = source, part.clouds, part.labels, harness.create_key()
    result = pcjax.run(
      pcjax.attacks.cosa, *arguments, perceptual_weight=weight, **options
    )
    return np.asarray(result.points)

  def measure_cd(weight: float) -> float:
    adversarial = attack_clouds(calibration, weight)
    return float(np.mean(list(map(distances.chamfer, adversarial, calibration.clouds))))

  weight = calibrate_weight(measure_cd, _CALIBRATION_STEPS)
  return weight, attack_clouds(data, weight)


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  harness.add_list_flag(parser, "priors", ["modelnet40"])
  harness.add_list_flag(parser, "targets", _TARGETS)
  harness.add_list_flag(parser, "forms", ["residual", "decoded"])
  harness.add_count_flag(parser, "limit", 64, "correctly classified clouds")
  harness.add_count_flag(parser, "steps", 400, "steps of the attack")
  samplings.add_random_data_flag(parser)
  parser.add_argument("--split", choices=("validation", "test"), default="validation")
  args = parser.parse_args(argv)
  with harness.open_report(f"prior_selection_{args.split}", args) as report:
    source = pcjax.load_model("pointnet")
    targets = {name: pcjax.load_model(name) for name in args.targets}
    data = samplings.load_standard_split(args.data, args.random_data, args.split)
    data = assets.select_correct_clouds(source, data.take(slice(2 * args.limit)))
    data = data.take(slice(args.limit))
    calibration = data.take(slice(max(1, args.limit // 6)))
    matrix = TransferMatrix(data.clouds, data.require_labels(), harness.create_key())
    report |= {"clouds": len(data), "steps": args.steps, "rows": []}
    for name in args.priors:
      for form in args.forms:
        options = {
          "prior": pcjax.load_prior(name),
          "residual": form == "residual",
          "epsilon": _PAPER_HD**0.5,
          "steps": args.steps,
        }
        weight, adversarial = measure_prior(source, data, calibration, options)
        summaries = matrix.summarize_row({"source": source, **targets}, adversarial)
        row = {
          "prior": Path(name).name,
          "form": form,
          "perceptual_weight": weight,
          "success": {m: s["success_rate_counts"] for m, s in summaries.items()},
          "distortion": scoring.compute_mean_distortion(data.clouds, adversarial),
        }
        report["rows"].append(row)
        print(row, flush=True)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
