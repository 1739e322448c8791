"""Times a full pass of 3D-Adv on each bundled model and its published configuration.

  python -m experiments.model_steps --out=out/benchmark

A configuration that is not bundled has random weights, which cost the same.
"""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

import pcjax
from experiments.common import assets, harness, timing
from pcjax.models import registry
from pcjax.models.network import Network


def measure_network(network: Network, steps: int, smoke: bool) -> dict[str, Any]:
  """Returns the parameter count, step time and compilation time of `network`."""
  sizes = (leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))
  model, clouds = pcjax.as_classifier(network), pcjax.sample_shapes().clouds
  times = timing.time_attack(
    pcjax.attacks.adv3d,
    model,
    clouds,
    steps,
    repeats=1,
    smoke=smoke,
    rounds=1,
    evaluation_interval=1,
  )
  return {"parameters": sum(sizes), **times}


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__, has_data=False)
  harness.add_list_flag(parser, "models", registry.CLASSIFIERS)
  args = parser.parse_args(argv)
  with harness.open_report("model_steps", args) as report:
    for name in args.models:
      published = registry.build_network(name, {})
      bundled = (
        pcjax.load_network(name)
        if name in assets.list_bundled_architectures()
        else None
      )
      report[name] = {}
      if bundled is not None:
        report[name]["bundled"] = measure_network(bundled, 100, args.smoke)
      if bundled is None or bundled.config != published.config:
        report[name]["published"] = measure_network(published, 25, args.smoke)
      print(name, report[name], flush=True)


if __name__ == "__main__":
  harness.run_program(main)
