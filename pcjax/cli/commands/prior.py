"""Builds CoSA's prior from a data set's training clouds.

pcjax prior --data=my_dataset --out=out/prior
"""

from argparse import ArgumentParser, Namespace

from pcjax.cli import flags
from pcjax.storage import layouts
from pcjax.workflows.build_prior import build_prior


def add_flags(parser: ArgumentParser) -> None:
  text = "A directory from `pcjax train --model=point_mae`, or a prior that has one."
  flags.add_flag(parser, "autoencoder", text, "modelnet40")
  count_type = flags.make_integer_type(1, 1024)
  flags.add_flag(parser, "prototypes", "Prototypes per class.", 5, type=count_type)
  flags.add_training_data_flags(parser)
  flags.add_output_flags(parser)


def run_command(args: Namespace) -> None:
  output = flags.build_output(args, layouts.CHECKPOINT)
  output.validate()
  directory = output.directory
  build_prior(
    flags.load_split(args, "train"),
    directory,
    notes=flags.get_provenance("prior", args),
    **flags.get_values(args, "autoencoder", "prototypes", "seed", "overwrite"),
  )
  example = f"pcjax attack --attack=cosa --prior={directory}"
  print(f"Wrote {directory}. Use it with `{example}`.")
