"""The `pcjax` command: parses the arguments, and reports bad input in one line."""

import argparse
import contextlib
import importlib.metadata
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn

from pcjax import errors
from pcjax.errors import InputError
from pcjax.runtime import compilation_cache, process_setup
from pcjax.terminal import EscapingStream, escape_control_characters

COMMANDS = {
  "predict": "Classify clouds or meshes.",
  "attack": "Attack them, and write the results, PLY files and a report.",
  "score": "Score any tool's adversarial clouds, on any model and defense.",
  "evaluate": "Audit a model with a fixed suite of attacks.",
  "train": "Train a classifier, an autoencoder or an upsampler.",
  "prior": "Build CoSA's prior for a data set.",
  "import": "Convert a PyTorch checkpoint into a model.",
}
_HELP_ARGUMENTS = ("-h", "--help", "-help", "help")
_EPILOG = """`pcjax COMMAND --help` lists a command's flags. To begin:

  pcjax attack --attack=scp --out=out/scp"""
_BAD_INPUT_STATUS = 2


class _Parser(argparse.ArgumentParser):
  """A parser that raises `InputError` instead of printing its usage."""

  def __init__(self, **settings: Any) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

  def error(self, message: str) -> NoReturn:
    raise InputError(f"{message}.")


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command and returns its status. Without `argv`, it owns the process."""
  if owns_process := argv is None:
    process_setup.install_signal_handlers()
  try:
    with warnings.catch_warnings():
      warnings.showwarning = _show_warning
      return _run_command(list(sys.argv[1:] if argv is None else argv), owns_process)
  except (InputError, OSError) as error:
    _print_diagnostic("error", error)
    if owns_process:
      process_setup.exit_immediately(_BAD_INPUT_STATUS)
    return _BAD_INPUT_STATUS


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
  """Returns the parser of `command`, or without importing JAX the top-level parser."""
  parser = _Parser(prog="pcjax", epilog=_EPILOG)
  version = f"pcjax {importlib.metadata.version('pcjax')}"
  parser.add_argument("--version", action="version", version=version)
  subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
  for name, summary in COMMANDS.items():
    subparsers.add_parser(name, help=summary, usage="%(prog)s [--flag=value ...]")
  if command is None:
    return parser
  module, subparser = _import_command(command), subparsers.choices[command]
  subparser.description = module.__doc__
  module.add_flags(subparser)
  return subparser


def _run_command(argv: list[str], owns_process: bool) -> int:
  if not argv or argv[0] in _HELP_ARGUMENTS:
    argv = [*argv[1:2], "--help"]
  elif argv[1:] and argv[1] in _HELP_ARGUMENTS:
    argv = [argv[0], "--help"]
  command = None if argv[0] in ("--version", *_HELP_ARGUMENTS) else argv.pop(0)
  if command is not None:
    if command not in COMMANDS:
      raise errors.make_unknown_name_error("command", command, COMMANDS)
    if owns_process:
      process_setup.configure_process()
      compilation_cache.enable_compilation_cache()
      if command == "train":
        process_setup.use_one_device_per_core()
  parser = build_parser(command)
  try:
    args, unknown_arguments = parser.parse_known_args(argv)
  except SystemExit:  # argparse has printed the help or the version.
    return 0
  for argument in unknown_arguments:
    if argument.startswith("-"):
      raise errors.make_unknown_name_error("flag", _get_flag_name(argument), vars(args))
    raise InputError(f"Unexpected argument {argument!r}: write flags as --name=value.")
  args.provided_flags = {_get_flag_name(each) for each in argv if each.startswith("--")}
  with _redirect_output():
    return _import_command(str(command)).run_command(args) or 0


def _get_flag_name(argument: str) -> str:
  return argument.lstrip("-").partition("=")[0]


def _import_command(name: str) -> ModuleType:
  module_name = "import_checkpoint" if name == "import" else name
  return importlib.import_module(f"pcjax.cli.commands.{module_name}")


class _PrintHandler(logging.Handler):
  """Prints to the current `sys.stdout`, which a command may redirect."""

  def emit(self, record: logging.LogRecord) -> None:
    print(record.getMessage(), flush=True)


@contextlib.contextmanager
def _redirect_output() -> Iterator[None]:
  """Prints the log of the workflows, and escapes control characters in all output."""
  logger, handler = logging.getLogger("pcjax.workflows"), _PrintHandler()
  level, propagate = logger.level, logger.propagate
  logger.addHandler(handler)
  logger.setLevel(logging.INFO)
  logger.propagate = False
  try:
    with (
      contextlib.redirect_stdout(EscapingStream(sys.stdout)),
      contextlib.redirect_stderr(EscapingStream(sys.stderr, allow_progress_bars=True)),
    ):
      yield
  finally:
    logger.removeHandler(handler)
    logger.setLevel(level)
    logger.propagate = propagate


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
  if not compilation_cache.handle_cache_warning(str(message)):
    _print_diagnostic("warning", message)


def _print_diagnostic(severity: str, message: Exception | str) -> None:
  line = escape_control_characters(str(message).replace("\n", " "))
  print(f"pcjax: {severity}: {line}", file=sys.stderr)
