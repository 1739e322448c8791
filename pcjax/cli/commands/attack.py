"""Attacks clouds, and writes the results, a PLY file of each and a report.

The same command resumes an interrupted run.

pcjax attack --attack=scp --data=chair.off --out=out/chair --options=max_points=32
"""

from argparse import ArgumentParser, Namespace

from pcjax import attacks
from pcjax.cli import distributed_flags, flags
from pcjax.storage import layouts
from pcjax.workflows import inputs
from pcjax.workflows.attack import DEFAULT_ASSETS, run_attack


def add_flags(parser: ArgumentParser) -> None:
  names = ", ".join(map(attacks.title, attacks.ATTACKS.values()))
  flags.add_flag(parser, "attack", f"One of {names}, or package.module:name.", "scp")
  text = "The attack's options, such as steps=100,epsilon=0.1,target=chair."
  flags.add_options_flag(parser, "options", text)
  for asset, name in DEFAULT_ASSETS.items():
    source = "any value of --model" if asset == "surrogate" else "a directory"
    text = f"For attacks that need one: {source}, or by default the bundled {name}."
    flags.add_flag(parser, asset, text)
  flags.add_model_flags(parser)
  text = "Attack the defended model. By default the attack is blind to the defense."
  flags.add_boolean_flag(parser, "through_defense", text)
  flags.add_data_flags(parser)
  text = "Clouds per device at a time. By default, as many as fit."
  flags.add_flag(parser, "batch_size", text, type=flags.make_integer_type(1))
  flags.add_output_flags(parser)
  distributed_flags.add_flags(parser)


def run_command(args: Namespace) -> None:
  directory = inputs.expand_path(args.out, "out")
  names = ["attack", "model", "options", "through_defense", "batch_size", "overwrite"]
  names += ["normals", *DEFAULT_ASSETS, *flags.DEFENSE_FLAGS, *flags.DATA_FLAGS]
  with distributed_flags.join_cluster(args):
    run_attack(out=directory, **flags.get_values(args, *names))
    print(f"Open {directory / layouts.REPORT_FILE} in a browser.")
