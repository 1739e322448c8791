"""Two samplings of the same shapes, aligned row for row by their `*_id2file.json`."""

import argparse
import json
from pathlib import Path
from typing import Literal

import pcjax
from experiments.common import harness
from pcjax.errors import InputError


def add_random_data_flag(parser: argparse.ArgumentParser) -> None:
  """Adds --random_data, beside --data for the standard sampling."""
  parser.add_argument(
    "--random_data",
    type=harness.parse_path,
    required=True,
    help="The same shapes as --data, sampled at random.",
  )


def load_aligned_samplings(
  standard_path: Path, random_path: Path
) -> tuple[pcjax.Dataset, pcjax.Dataset]:
  """Returns both training splits, in the row order of the one at `random_path`.

  The hold-out depends on the order, so both then hold out the same shapes.
  """
  standard, random = (
    pcjax.load_dataset(path, "train") for path in (standard_path, random_path)
  )
  standard_names, random_names = map(_read_shape_names, (standard_path, random_path))
  if len(standard_names) != len(standard) or sorted(standard_names) != sorted(
    random_names
  ):
    raise InputError(
      f"The *_id2file.json of {standard_path} and {random_path} must name the same "
      "training shapes, one for each cloud."
    )
  rows = {name: row for row, name in enumerate(standard_names)}
  return standard.take([rows[name] for name in random_names]), random


def load_standard_split(
  standard_path: Path, random_path: Path, split: Literal["validation", "test"]
) -> pcjax.Dataset:
  """Returns a split of the standard sampling that the bundled weights hold out."""
  if split == "test":
    return pcjax.load_dataset(standard_path, "test")
  standard, _ = load_aligned_samplings(standard_path, random_path)
  return standard.split_holdout()[1]


def _read_shape_names(directory: Path) -> list[str]:
  files = sorted(directory.glob("*train*_id2file.json"))
  return [Path(name).stem for file in files for name in json.loads(file.read_bytes())]
