"""Converts a PyTorch checkpoint of a known network into a pcjax checkpoint.

pcjax import --checkpoint=model.t7 --out=out/imported --options=k=40
"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from pcjax.cli import flags
from pcjax.data import class_names
from pcjax.data.coordinate_frame import AXIS_ORDER, NORMALIZATIONS
from pcjax.errors import InputError
from pcjax.models import checkpoints
from pcjax.models.pytorch import convert
from pcjax.storage import layouts
from pcjax.workflows import inputs, specs


def add_flags(parser: ArgumentParser) -> None:
  text = "A file from torch.save, an .npz or a .safetensors. Required."
  flags.add_flag(parser, "checkpoint", text)
  text = "The prefix of the network's keys, if the file holds other keys too."
  flags.add_flag(parser, "prefix", text)
  text = "The network's k, num_centers, num_patches or patch_size, as in k=40."
  flags.add_options_flag(parser, "options", text)
  text = (
    f"{', '.join(class_names.PUBLIC_CLASS_NAMES)}, none, a file with a name per line, "
    "or name,name,... By default modelnet40 if there are 40, or else none."
  )
  flags.add_flag(parser, "class_names", text)
  text = "The size of the training clouds. By default 1024."
  flags.add_flag(parser, "num_points", text, type=flags.POINT_COUNT_TYPE)
  text = "Their up axis. By default y."
  flags.add_flag(parser, "up", text, type=str.lower, choices=AXIS_ORDER)
  text = "How they were centred and scaled. By default unit_ball."
  flags.add_flag(parser, "normalization", text, choices=NORMALIZATIONS)
  flags.add_output_flags(parser)


def run_command(args: Namespace) -> None:
  output = flags.build_output(args, layouts.CHECKPOINT)
  directory, settings = output.directory, specs.parse_options(args.options)
  for name in sorted(settings.keys() - convert.SETTINGS):
    choices = ", ".join(sorted(convert.SETTINGS))
    raise InputError(f"--options takes {choices}, not {name!r}; see --help.")
  output.validate()
  convert.import_torch(
    inputs.expand_path(args.checkpoint, "checkpoint"),
    directory,
    class_names=_parse_class_names(args.class_names),
    up_axis=args.up,
    notes=flags.get_provenance("import", args),
    verbose=False,
    **flags.get_values(args, "prefix", "num_points", "normalization", "overwrite"),
    **settings,
  )
  record = checkpoints.read_record(directory)
  print(convert.describe_import(record))
  flag = "model" if record["kind"] == "classifier" else record["kind"]
  print(f"Wrote {directory}. Use it with --{flag}={directory}.")


def _parse_class_names(text: str | None) -> tuple[str, ...] | None:
  if text is None:
    return None
  known_lists = {"none": (), **class_names.PUBLIC_CLASS_NAMES}
  if text.lower() in known_lists:
    return known_lists[text.lower()]
  if "," in text and not os.path.isfile(os.path.expanduser(text)):
    return tuple(filter(None, map(str.strip, text.split(","))))
  return class_names.read_lines(Path(text).expanduser())
