"""Each defense's clean accuracy, and IFGM's non-adaptive and adaptive success on it.

python -m experiments.defense_rates --data=PATH --out=out/defenses
"""

from collections.abc import Sequence

import pcjax
from experiments.common import harness
from pcjax import defenses
from pcjax.evaluation import prediction
from pcjax.evaluation.statistics import summarize_rate
from pcjax.evaluation.transfer_matrix import TransferMatrix


def _load_models(upsampler_path: str | None) -> dict[str, pcjax.Classifier]:
  pointnet = pcjax.load_model("pointnet")
  models = {"none": pointnet} | {
    name: defend(pointnet) for name, defend in defenses.DEFENSES.items()
  }
  if upsampler_path:
    upsampler = pcjax.import_torch(upsampler_path)
    models["dup_net_public"] = defenses.dup_net(pointnet, upsampler=upsampler)
  return models | {"pointnet_at": pcjax.load_model("pointnet_at")}


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  harness.add_count_flag(parser, "limit", 100, "attacked test clouds")
  parser.add_argument(
    "--pu_net", help="IF-Defense's PU-Net checkpoint, for one more row."
  )
  args = parser.parse_args(argv)
  with harness.open_report("defense_rates", args) as report:
    test = pcjax.load_dataset(args.data, limit=args.limit if args.smoke else None)
    data, key = test.take(slice(args.limit)), harness.create_key()
    matrix, adversarial = TransferMatrix(data.clouds, data.require_labels(), key), {}
    for name, model in _load_models(args.pu_net).items():
      is_correct = (
        prediction.predict_logits(model, test.clouds, key).argmax(-1) == test.labels
      )
      adversarial[name] = pcjax.run(
        pcjax.attacks.ifgm, model, data.clouds, data.labels, key
      ).points
      summaries = {
        setting: matrix.summarize_row({name: model}, adversarial[source])[name]
        for setting, source in (("blind", "none"), ("through", name))
      }
      report[name] = summarize_rate("accuracy", is_correct) | summaries
      counts = (summary["success_rate_counts"] for summary in summaries.values())
      print(name, f"{is_correct.mean():.1%}", *counts, flush=True)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
