"""Trains the autoencoder of CoSA's bundled prior, and builds the prior.

  python -m experiments.train_prior --data=STANDARD --random_data=RANDOM --out=DIR

DIR/base/point_mae is trained on the random sampling with its preset, unless it exists.
It initializes DIR/point_mae, which is trained on the standard sampling: minutes on a
GPU, or hours on a CPU. The prior is DIR/modelnet40.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pcjax
from experiments import train_bundled
from experiments.common import harness, samplings
from pcjax.models import checkpoints, registry
from pcjax.storage import filesystem
from pcjax.storage.layouts import RECORD_FILE
from pcjax.training import presets
from pcjax.training.recipes import Stage

_ARCHITECTURE = "point_mae"
RECIPE = dataclasses.replace(
  presets.find_preset(_ARCHITECTURE)[1].recipe,
  stages=(Stage(1, 145, 2e-3),),
  batch_size=128,
  warmup=0.03,
  clip_norm=5,
  largest_muon_kernel=2**20,
)


def resize_checkpoint(source: Path, directory: Path, num_centers: int) -> None:
  """Copies `source` with `num_centers`. Arrays of another shape are reinitialized."""
  record, arrays = checkpoints.load_checkpoint(source, "autoencoder")
  record["config"]["num_centers"] = num_centers
  network = registry.build_network(_ARCHITECTURE, record["config"])
  weights = {
    name: arrays[name] if arrays[name].shape == initial.shape else initial
    for name, initial in checkpoints.get_weights(network).items()
  }
  with filesystem.atomic_write(directory) as temporary_directory:
    temporary_directory.mkdir()
    checkpoints.save_checkpoint(temporary_directory, record, weights)


def main(argv: Sequence[str]) -> None:
  parser = harness.create_parser(__doc__)
  samplings.add_random_data_flag(parser)
  harness.add_count_flag(parser, "num_centers", 32, "centers of the decoder")
  args = parser.parse_args(argv)
  standard, random = samplings.load_aligned_samplings(args.data, args.random_data)
  resized, autoencoder = args.out / "base/resized", args.out / _ARCHITECTURE
  notes = {"command": "python -m experiments.train_prior"}
  if not resized.exists():
    base = train_bundled.train_base(_ARCHITECTURE, random, args.out)
    resize_checkpoint(base, resized, args.num_centers)
  if not (autoencoder / RECORD_FILE).exists():
    pcjax.train(
      _ARCHITECTURE,
      standard,
      autoencoder,
      test_data=pcjax.load_dataset(args.data),
      config={"num_centers": args.num_centers},
      recipe=RECIPE,
      start=resized,
      notes=notes,
    )
  training, _ = standard.split_holdout()
  out = args.out / "modelnet40"
  pcjax.build_prior(training, out, autoencoder=autoencoder, notes=notes)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
