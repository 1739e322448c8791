"""The flags that commands share. Each has the name of a workflow's parameter."""

import shlex
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from pcjax import defenses, validation
from pcjax.data import loading
from pcjax.data.coordinate_frame import AXIS_ORDER, NORMALIZATIONS
from pcjax.data.dataset import Dataset
from pcjax.models.classifier import Classifier
from pcjax.models.normal_inputs import NORMAL_MODES
from pcjax.storage import layouts, redaction
from pcjax.storage.output import Output
from pcjax.workflows import inputs, log, specs

_FILE_FLAGS = ("variant", "up", "seed", "columns", "prepare", "remove_ground")
DATA_FLAGS = ("data", "split", "limit", *_FILE_FLAGS)
DEFENSE_FLAGS = ("defense", "defense_options", "upsampler")
_TRUE_VALUES, _FALSE_VALUES = ("true", "t", "1"), ("false", "f", "0")


def add_flag(
  parser: ArgumentParser, name: str, text: str, default: Any = None, **settings: Any
) -> None:
  """Adds `--name=value`, with the help `text`. `settings` are for `add_argument`."""
  if (default and isinstance(default, str)) or type(default) is int:
    text += f" (default: {default})"
  parser.add_argument(f"--{name}", help=text, default=default, **settings)


def add_boolean_flag(
  parser: ArgumentParser, name: str, text: str, default: bool = False
) -> None:
  """Adds `--name`, `--name=false` and `--noname`."""
  settings = {"nargs": "?", "const": True, "type": _parse_boolean, "metavar": "BOOL"}
  add_flag(parser, name, text, default, **settings)
  parser.add_argument(f"--no{name}", dest=name, action="store_false", help=SUPPRESS)


def _parse_boolean(text: str) -> bool:
  if text.lower() not in _TRUE_VALUES + _FALSE_VALUES:
    raise ArgumentTypeError(f"must be true or false, not {text!r}")
  return text.lower() in _TRUE_VALUES


class _JoinOptions(Action):
  """Joins the values of a repeated flag with commas."""

  def __call__(self, _: Any, args: Namespace, value: Any, flag: Any = None) -> None:
    setattr(args, self.dest, ",".join(filter(None, (getattr(args, self.dest), value))))


def add_options_flag(parser: ArgumentParser, name: str, text: str) -> None:
  """Adds a flag of comma-separated `name=value` pairs, which may be repeated."""
  add_flag(parser, name, text, "", action=_JoinOptions, metavar="NAME=VALUE,...")


def make_integer_type(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
  """Returns an argparse type for an integer from `minimum` to `maximum`."""

  def integer(text: str) -> int:  # argparse uses this name in its error message.
    if (value := int(text)) < minimum:
      raise ArgumentTypeError(f"must be at least {minimum}, not {value}")
    if maximum is not None and value > maximum:
      raise ArgumentTypeError(f"must be at most {maximum}, not {value}")
    return value

  return integer


POINT_COUNT_TYPE = make_integer_type(validation.MIN_POINTS, validation.MAX_POINTS)


def add_model_flags(parser: ArgumentParser) -> None:
  """Adds --model, --normals and `DEFENSE_FLAGS`."""
  text = (
    "A bundled name, a checkpoint directory, FILE.onnx, or package.module:name; "
    "model+defense for a defended model; or a,b for the mean of their logits."
  )
  add_flag(parser, "model", text, "pointnet")
  text = (
    "For a model that takes [N, 6]: normals follow moved points (the default) or stay "
    "fixed; estimate ignores the files' normals; pca recomputes them from the moved "
    "points. A JAX function of [N, 6] needs it."
  )
  add_flag(parser, "normals", text, choices=NORMAL_MODES)
  text = f"One of {', '.join(defenses.DEFENSES)}, or package.module:name."
  add_flag(parser, "defense", text)
  add_options_flag(
    parser, "defense_options", "The defense's options, such as drop=128."
  )
  text = "DUP-Net's PU-Net: a directory, or by default the bundled pu_net."
  add_flag(parser, "upsampler", text)


def add_data_flags(
  parser: ArgumentParser, suffix: str = "By default, six sample shapes."
) -> None:
  """Adds `DATA_FLAGS`. `suffix` ends the help of --data."""
  _add_source_flags(parser, f"A file, a directory of files or a data set. {suffix}")
  add_flag(parser, "split", "The split of a data set.", "test", choices=loading.SPLITS)
  text = "Take the first N clouds; of a set ordered by class, N from all classes."
  add_flag(parser, "limit", text, type=make_integer_type(1), metavar="N")


def add_training_data_flags(parser: ArgumentParser) -> None:
  """Adds the flags that `load_split` reads."""
  _add_source_flags(parser, "A labelled data set. Required.")
  add_flag(parser, "num_points", "Points per cloud.", 1024, type=POINT_COUNT_TYPE)
  text = "Centre and scale each cloud (unit_ball), or take it as stored (none)."
  add_flag(parser, "normalization", text, "unit_ball", choices=NORMALIZATIONS)


def _add_source_flags(parser: ArgumentParser, data_help: str) -> None:
  add_flag(parser, "data", data_help)
  text = "Of ScanObjectNN, such as OBJ_ONLY; or modelnet10 of the resampled ModelNet."
  add_flag(parser, "variant", text)
  text = "The files' up axis. By default z for OFF, PLY, PCD, STL and LiDAR, or else y."
  add_flag(parser, "up", text, type=str.lower, choices=AXIS_ORDER)
  text = (
    "The columns of x, y and z in a table or an array, as indices from 0 or as the "
    "header's names; or a name for every column, such as time,x,y,z."
  )
  add_flag(parser, "columns", text)
  text = (
    "Drop a raw scan's missing returns at (0, 0, 0) and its far stray points. It is on "
    "unless --noprepare is given."
  )
  add_boolean_flag(parser, "prepare", text, default=True)
  add_boolean_flag(parser, "remove_ground", "Also drop a raw scan's ground plane.")
  add_flag(parser, "seed", "The random seed.", 0, type=make_integer_type(0, 2**31 - 1))


def add_output_flags(parser: ArgumentParser) -> None:
  """Adds --out and --overwrite."""
  add_flag(parser, "out", "The output directory. Required.")
  add_boolean_flag(parser, "overwrite", "Replace a previous output in it.")


def get_values(args: Namespace, *names: str) -> dict[str, Any]:
  """Returns the flags `names` as keyword arguments."""
  return {name: getattr(args, name) for name in names}


def build_output(args: Namespace, layout: layouts.Layout) -> Output:
  """Returns the output that --out and --overwrite request, with the files of --data."""
  directory = inputs.expand_path(args.out, "out")
  source = inputs.DataSource(getattr(args, "data", None))
  return Output(directory, layout, args.overwrite, source.list_input_files(directory))


def load_model(args: Namespace) -> Classifier:
  """Returns --model behind --defense."""
  model = specs.resolve_model(args.model, normals=args.normals)
  return specs.apply_defense(model, args.defense, args.defense_options, args.upsampler)


def load_split(args: Namespace, split: str) -> Dataset:
  """Returns a split of the training data set."""
  options = get_values(args, *_FILE_FLAGS, "num_points", "normalization")
  data = loading.load_dataset(inputs.expand_path(args.data, "data"), split, **options)
  log.log_data(data)
  return data


def get_redacted_values(args: Namespace, *names: str) -> dict[str, Any]:
  """Returns the flags `names`, with paths reduced to their last component."""
  values = get_values(args, *names)
  for name, value in values.items():
    if isinstance(value, str):
      redact = redaction.redact_text if name == "options" else redaction.redact_path
      values[name] = redact(value)
  return values


def get_provenance(command: str, args: Namespace) -> dict[str, str]:
  """Returns the command line for a record that may be shared, without directories."""
  provided_names = args.provided_flags - {"overwrite", "coordinator"}
  values = get_redacted_values(args, *filter(provided_names.__contains__, vars(args)))
  arguments = (f"--{name}={value}" for name, value in values.items())
  return {"command": shlex.join(["pcjax", command, *arguments])}
