"""Seconds per cloud of every attack at its defaults on PointNet, through `pcjax.run`.

python -m experiments.attack_times --data=PATH --out=out/times
"""

import time
from collections.abc import Sequence

import numpy as np

import pcjax
from experiments.common import assets, harness, timing
from pcjax.workflows import specs

_MIN_SECONDS = 6.0  # Attacks that stop early need many clouds for a stable mean.


def _time_attack(
  name: str, model: pcjax.Classifier, data: pcjax.Dataset, smoke: bool
) -> dict[str, float]:
  attack, key = specs.resolve_attack(name), harness.create_key()
  options = assets.get_smoke_options(attack, smoke) | assets.load_required_options(
    attack
  )
  batch_size, seconds = timing.get_saturating_count(smoke), list[float]()
  for start in range(0, len(data) - batch_size + 1, batch_size):
    batch, start_time = data.take(slice(start, start + batch_size)), time.perf_counter()
    pcjax.run(attack, model, batch.clouds, batch.labels, key, progress=False, **options)
    seconds.append(time.perf_counter() - start_time)
    if sum(seconds[1:]) > (0 if smoke else _MIN_SECONDS):
      break
  return {
    "seconds_per_cloud": float(np.mean(seconds[1:])) / batch_size,
    "clouds": batch_size * len(seconds[1:]),
    "first_call_seconds": seconds[0],
  }


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  harness.add_list_flag(parser, "attacks", pcjax.attacks.ATTACKS)
  args = parser.parse_args(argv)
  with harness.open_report("attack_times", args) as report:
    model = pcjax.load_model("pointnet")
    # The first batch includes compilation, and misclassified clouds are dropped.
    limit = max(100, 3 * timing.get_saturating_count(args.smoke))
    data = assets.load_correct_clouds(model, args.data, "test", limit)
    for name in args.attacks:
      report[name] = _time_attack(name, model, data, args.smoke)
      print(name, report[name], flush=True)


if __name__ == "__main__":
  harness.run_program(main)
