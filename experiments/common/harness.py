"""An experiment as a program: its flags, process set-up and JSON report."""

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import logging
from jaxtyping import PRNGKeyArray

from pcjax.errors import InputError
from pcjax.evaluation import results
from pcjax.runtime import compilation_cache, process_setup
from pcjax.storage import filesystem, versioning

CACHE_DIRECTORY = "runs"  # In --out.


def parse_path(text: str) -> Path:
  """Converts the value of a path flag."""
  return Path(text).expanduser()


def create_parser(
  description: str | None, has_data: bool = True
) -> argparse.ArgumentParser:
  """Returns a parser with --out and, if `has_data`, --data."""
  parser = argparse.ArgumentParser(
    description=description,
    formatter_class=argparse.RawDescriptionHelpFormatter,
    allow_abbrev=False,
  )
  if has_data:
    parser.add_argument(
      "--data", type=parse_path, required=True, help="The dataset directory."
    )
  parser.add_argument(
    "--out", type=parse_path, required=True, help="The output directory."
  )
  return parser


def create_report_parser(
  description: str | None, has_data: bool = True
) -> argparse.ArgumentParser:
  """Like `create_parser`, with --overwrite and --smoke for `open_report`."""
  parser = create_parser(description, has_data)
  parser.add_argument(
    "--overwrite", action="store_true", help="Replace an existing report."
  )
  parser.add_argument(
    "--smoke", action="store_true", help="Run a smoke test; its values mean nothing."
  )
  return parser


def add_list_flag(
  parser: argparse.ArgumentParser, name: str, default: Iterable[str]
) -> None:
  """Adds a flag whose value is a comma-separated list."""
  default = list(default)
  parser.add_argument(
    f"--{name}",
    type=lambda text: text.replace(",", " ").split(),
    default=default,
    help=f"The {name} to measure, separated by commas (default: {', '.join(default)}).",
  )


def add_count_flag(
  parser: argparse.ArgumentParser, name: str, default: int, unit: str
) -> None:
  """Adds a flag whose value is a positive number of `unit`."""

  def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
      raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)

  description = f"The number of {unit} (default: {default})."
  parser.add_argument(f"--{name}", type=parse_count, default=default, help=description)


def run_program(
  main: Callable[[Sequence[str]], None], cache_compilation: bool = False
) -> None:
  """Sets up the process, calls `main` with the flags, and prints errors as one line.

  A program that measures compilation time must leave `cache_compilation` off.
  """
  process_setup.install_signal_handlers()
  process_setup.keep_freed_memory()
  if cache_compilation:
    compilation_cache.enable_compilation_cache()
  logging.set_verbosity(logging.WARNING)  # Orbax logs every array that it reads.
  try:
    main(sys.argv[1:])
  except (InputError, OSError) as error:
    sys.exit(f"{Path(sys.argv[0]).stem}: error: {error}")


def create_key() -> PRNGKeyArray:
  """Returns the key of the command line's default seed."""
  return jax.random.key(0)


@contextlib.contextmanager
def open_report(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
  """Yields a dict to fill, and then writes it to `name`.json in `args.out`."""
  file = args.out / f"{name}.json"
  if file.exists() and not args.overwrite:
    raise InputError(f"{file} exists. Choose another directory, or pass --overwrite.")
  file.parent.mkdir(parents=True, exist_ok=True)
  report = results.get_environment()
  yield report
  with filesystem.atomic_write(file) as temporary_path:
    versioning.write_json(temporary_path, report, allow_nan=True)


@contextlib.contextmanager
def lock_experiment(cache_directory: Path, name: str) -> Iterator[None]:
  """Locks the experiment `name`, and makes git ignore `cache_directory`."""
  with filesystem.lock_directory(cache_directory / name):
    (cache_directory / ".gitignore").write_text("*\n")  # It holds the dataset's clouds.
    yield


def write_text(file: Path, text: str) -> None:
  """Writes `text` to `file` atomically."""
  with filesystem.atomic_write(file) as temporary_path:
    temporary_path.write_text(text, encoding="utf-8")


def write_compact_json(file: Path, contents: Any) -> None:
  """Writes JSON with five digits and one line per table row, for readable diffs."""
  rounded = json.loads(
    json.dumps(contents), parse_float=lambda x: float(f"{float(x):.5g}")
  )
  text = json.dumps(rounded, indent=2)
  write_text(file, re.sub(r"\n {10,}|\n {8}(?=})", "", text) + "\n")
