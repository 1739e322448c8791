"""Success, query counts and distortion of attacks on PointNet behind an int8 quantizer.

  python -m experiments.query_attacks --data=PATH --out=out/queries --attack=nes

The quantizer rounds coordinates to multiples of 1/127, so its gradient is zero.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

import pcjax
from experiments.common import assets, harness
from pcjax.evaluation import scoring
from pcjax.types import Cloud
from pcjax.workflows import specs

_LEVEL_COUNT = 127


def _quantize_points(points: Cloud, key: PRNGKeyArray) -> Cloud:
  return jnp.round(points * _LEVEL_COUNT) / _LEVEL_COUNT


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  parser.add_argument("--attack", required=True, choices=pcjax.attacks.ATTACKS)
  parser.add_argument("--options", default="", help="As for `pcjax attack`.")
  parser.add_argument(
    "--unquantized", action="store_true", help="Attack PointNet alone."
  )
  harness.add_count_flag(parser, "limit", 100, "test clouds")
  args = parser.parse_args(argv)
  parts = args.attack, args.options, "unquantized" * args.unquantized
  with harness.open_report("_".join(filter(None, parts)), args) as report:
    model, attack = pcjax.load_model("pointnet"), specs.resolve_attack(args.attack)
    if not args.unquantized:
      model = pcjax.defenses.preprocessed(model, _quantize_points)
    data = assets.load_correct_clouds(model, args.data, "test", args.limit)
    labels, options = data.require_labels(), specs.parse_options(args.options, attack)
    options |= assets.get_smoke_options(attack, args.smoke)
    options |= assets.load_required_options(attack)
    result = pcjax.run(
      attack, model, data.clouds, labels, harness.create_key(), **options
    )
    report |= pcjax.score(model, data.clouds, result.points, labels, check_pairs=False)
    if (counts := getattr(result, "query_count", None)) is not None:
      success = np.asarray(result.success)
      outcomes = scoring.Outcomes.from_predictions(labels, labels, success, None)
      report["queries"] = scoring.summarize_queries(outcomes, counts)
    print(*map(report.get, ("success_rate_counts", "queries", "distortion")))


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
