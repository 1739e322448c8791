"""Scores adversarial clouds, unmodified, on any model and defense.

pcjax score --model=dgcnn --defense=sor --results=out/cosa
pcjax score --data=chair.off --adversarial=out/chair/adversarial
pcjax score --model=dgcnn --data=modelnet40_ply_hdf5_2048 --adversarial=other_tool.npy
"""

import contextlib
import json
import sys
from argparse import ArgumentParser, Namespace

from pcjax.cli import flags
from pcjax.workflows.score import score_files


def add_flags(parser: ArgumentParser) -> None:
  flags.add_flag(parser, "results", "A directory that `pcjax attack` wrote.")
  text = "Instead, any tool's clouds for --data: a file, or a directory of files."
  flags.add_flag(parser, "adversarial", text)
  flags.add_boolean_flag(parser, "json", "Print the summary as JSON.")
  text = (
    "Reject --adversarial clouds that are not in the order of --data. It is on unless "
    "--nocheck_pairs is given."
  )
  flags.add_boolean_flag(parser, "check_pairs", text, default=True)
  flags.add_model_flags(parser)
  flags.add_data_flags(parser, "The clean clouds, in the order of --adversarial.")


def run_command(args: Namespace) -> None:
  names = ("model", "normals", "results", "adversarial", "check_pairs")
  arguments = flags.get_values(args, *names, *flags.DEFENSE_FLAGS, *flags.DATA_FLAGS)
  with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
    summary = score_files(**arguments, verbose=not args.json)
  if args.json:
    print(json.dumps(summary, indent=2))
