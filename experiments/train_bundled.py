"""Trains the bundled classifiers on both samplings of ModelNet40.

  python -m experiments.train_bundled --data=STANDARD --random_data=RANDOM --out=DIR

Each model becomes the checkpoint DIR/NAME. Some first train DIR/base/NAME on the random
sampling with their preset, unless it exists, and then continue on both samplings.
Repeating the command resumes it.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import pcjax
from experiments.common import harness, samplings
from pcjax import errors
from pcjax.models import registry
from pcjax.storage.layouts import RECORD_FILE
from pcjax.training import presets
from pcjax.training.objectives import Classification
from pcjax.training.recipes import Recipe, Stage

_ADVERSARIAL_NAME = "pointnet_at"
_NAMES = (*registry.CLASSIFIERS, _ADVERSARIAL_NAME)
_SHORT_STAGES = Stage(1 / 2, 1, 6e-4), Stage(1, 2, 4e-4)
_LONG_STAGES = Stage(1 / 4, 3, 1.2e-3), Stage(1 / 2, 2, 7e-4), Stage(1, 3, 4e-4)
# The stages after the base checkpoint. Other models train on both samplings at once.
CONTINUATIONS: dict[str, tuple[Stage, ...]] = {
  "pointnet": (Stage(1 / 4, 4, 1e-3), Stage(1 / 2, 2, 5e-4), Stage(1, 2, 2e-4)),
  _ADVERSARIAL_NAME: (Stage(1 / 4, 2, 4e-4), Stage(1, 1, 2e-4)),
  "pct": (Stage(1 / 4, 8, 1.5e-3), Stage(1 / 2, 8, 9e-4), Stage(1, 10, 6e-4)),
  "dgcnn": (Stage(1 / 4, 1, 5e-4), Stage(1, 1, 2.5e-4)),
  **dict.fromkeys(("pointnet2", "point_transformer"), _SHORT_STAGES),
  **dict.fromkeys(("pointmamba", "mamba3d"), _LONG_STAGES),
}


def get_preset_names(name: str) -> tuple[str, str | None]:
  """Returns the architecture and the preset of the bundled model `name`."""
  return ("pointnet", "adversarial") if name == _ADVERSARIAL_NAME else (name, None)


def build_recipe(name: str) -> Recipe:
  """Returns the recipe of the last run of the bundled model `name`."""
  recipe = presets.find_preset(*get_preset_names(name))[1].recipe
  objective = cast(Classification, recipe.objective)
  return dataclasses.replace(
    recipe,
    objective=dataclasses.replace(objective, farthest_fraction=0.5),
    stages=CONTINUATIONS.get(name, recipe.stages),
  )


def train_base(name: str, random: pcjax.Dataset, out: Path) -> Path:
  """Returns the directory of `name`'s base checkpoint, which it trains if necessary."""
  directory = out / "base" / name
  if not (directory / RECORD_FILE).exists():
    architecture, preset = get_preset_names(name)
    start = None if name == architecture else train_base(architecture, random, out)
    pcjax.train(architecture, random, directory, preset=preset, start=start)
  return directory


def main(argv: Sequence[str]) -> None:
  parser = harness.create_parser(__doc__)
  samplings.add_random_data_flag(parser)
  harness.add_list_flag(parser, "models", _NAMES)
  args = parser.parse_args(argv)
  for name in set(args.models) - set(_NAMES):
    raise errors.make_unknown_name_error("model", name, _NAMES)
  standard, random = samplings.load_aligned_samplings(args.data, args.random_data)
  for name in args.models:
    if (args.out / name / RECORD_FILE).exists():
      continue
    architecture, preset = get_preset_names(name)
    record = pcjax.train(
      architecture,
      standard,
      args.out / name,
      test_data=pcjax.load_dataset(args.data),
      other_samplings=[random],
      preset=preset,
      recipe=build_recipe(name),
      start=train_base(name, random, args.out) if name in CONTINUATIONS else None,
      notes={"command": f"python -m experiments.train_bundled --models={name}"},
    )
    print(name, record["validation"], record["test"], flush=True)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
