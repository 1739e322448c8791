"""Checkpoints: `record.json` beside Orbax arrays. Only this module imports Orbax."""

import contextlib
import importlib.resources
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from pcjax import errors
from pcjax.errors import InputError
from pcjax.storage import filesystem, transaction, versioning
from pcjax.storage.layouts import ARRAYS_DIRECTORY, RECORD_FILE

FORMAT_VERSION = 1

Record = dict[str, Any]
Arrays = dict[str, np.ndarray]


def save_arrays(directory: Path, arrays: Mapping[str, Any]) -> None:
  """Writes named arrays to `directory`, which appears only once it is complete."""
  # Orbax interprets glob and URL characters in a path, so it gets a temporary one.
  with tempfile.TemporaryDirectory(prefix="pcjax-") as temporary_directory:
    source = Path(temporary_directory, ARRAYS_DIRECTORY)
    _write_with_orbax(source, arrays)
    for marker in source.glob("commit_success.txt"):
      marker.write_bytes(b"")  # Orbax writes the absolute path there.
    with filesystem.atomic_write(directory) as destination:
      for file in filesystem.list_files(source):
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as input_stream, copy.open("wb") as output_stream:
          shutil.copyfileobj(input_stream, output_stream)


def load_arrays(directory: Path) -> Arrays:
  """Reads the arrays that `save_arrays` wrote, regardless of the writer's devices."""
  import orbax.checkpoint as ocp

  options = _get_single_process_options()
  handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
  with (
    errors.wrap_read_errors(directory),
    contextlib.closing(handler),
    _provide_orbax_path(directory.absolute()) as path,
  ):
    return handler.restore(path)


def _write_with_orbax(directory: Path, arrays: Mapping[str, Any]) -> None:
  """Writes `arrays`. A write failure raises `OSError`, and logs no traceback."""
  import orbax.checkpoint as ocp  # Slow to import, and most calls never need it.

  host_arrays = {name: np.asarray(array) for name, array in arrays.items()}
  logger, options = logging.getLogger("absl"), _get_single_process_options()
  was_disabled, logger.disabled = logger.disabled, True
  try:
    with ocp.StandardCheckpointer(multiprocessing_options=options) as checkpointer:
      checkpointer.save(directory, host_arrays)
  except ValueError as error:  # TensorStore has the error number only in its message.
    if not (match := re.search(r"os_error_code='(\d+)'", str(error))):
      raise
    code = int(match[1])
    raise OSError(code, os.strerror(code), str(directory)) from error
  finally:
    logger.disabled = was_disabled


@contextlib.contextmanager
def _provide_orbax_path(directory: Path) -> Iterator[Path]:
  """Yields `directory`, or a temporary one of links if Orbax cannot read it there."""
  is_plain = all(re.fullmatch(r"[\w .-]+", part) for part in directory.parts[1:])
  if is_plain and (directory / "manifest.ocdbt").exists():
    yield directory
    return
  # Below a path with brackets, 0.5.0 left the data in the per-process directory.
  entries = (*directory.glob("ocdbt.process_0/*"), *directory.iterdir())
  with tempfile.TemporaryDirectory(prefix="pcjax-") as temporary_directory:
    for name, entry in {entry.name: entry for entry in entries}.items():
      Path(temporary_directory, name).symlink_to(entry)
    yield Path(temporary_directory)


def _get_single_process_options() -> Any:
  """Under `jax.distributed`, Orbax would otherwise wait for every process."""
  import orbax.checkpoint as ocp

  index = jax.process_index()
  return ocp.options.MultiprocessingOptions(
    primary_host=index, active_processes={index}
  )


def save_checkpoint(directory: Path, record: Record, arrays: Mapping[str, Any]) -> None:
  """Writes a checkpoint into the empty `directory`; see `storage.output.Output`."""
  save_arrays(directory / ARRAYS_DIRECTORY, arrays)
  contents = {"format_version": FORMAT_VERSION, **record}
  versioning.write_json(directory / RECORD_FILE, contents, allow_nan=True)


def find_directory(source: str | os.PathLike[str], *kinds: str) -> Path:
  """Returns the directory of a bundled checkpoint of `kinds`, or else `source`."""
  names = list_bundled(*kinds) if isinstance(source, str) else {}
  return names.get(str(source)) or Path(source).expanduser()


def load_checkpoint(
  source: str | os.PathLike[str], *kinds: str
) -> tuple[Record, Arrays]:
  """Reads a checkpoint of one of `kinds`, by bundled name or from a directory."""
  path = find_directory(source, *kinds)
  transaction.recover_output(path)
  if not path.exists():
    raise errors.make_unknown_name_error(
      f"{kinds[0]} name or directory", str(source), list_bundled(*kinds)
    )
  if path.is_file():
    raise InputError(
      f"{path} is a file, but a checkpoint is a directory. `pcjax import` makes one "
      "from PyTorch weights."
    )
  if not (path / RECORD_FILE).is_file():
    raise InputError(f"{path} is not a finished checkpoint: it has no {RECORD_FILE}.")
  record = read_record(path)
  if record["kind"] not in kinds:
    raise InputError(f"{path} is of kind {record['kind']!r}, not {kinds[0]!r}.")
  return record, load_arrays(path / ARRAYS_DIRECTORY)


def list_bundled(*kinds: str) -> dict[str, Path]:
  """Returns the directory of each bundled checkpoint of `kinds`, by name."""
  root = Path(str(importlib.resources.files("pcjax.weights")))
  directories = sorted(file.parent for file in root.glob(f"*/{RECORD_FILE}"))
  return {d.name: d for d in directories if read_record(d)["kind"] in kinds}


def get_weights(module: nnx.Module) -> Arrays:
  """Returns the arrays by dotted path. Kernels are float16, to halve the file size."""
  return {
    format_key(path): np.asarray(
      variable[...], np.float16 if path[-1] == "kernel" else None
    )
    for path, variable in nnx.to_flat_state(nnx.state(module))
  }


def set_weights(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
  """Replaces every array of `module`, which may be abstract, with `arrays`."""
  for path, variable in nnx.to_flat_state(nnx.state(module)):
    name, expected = format_key(path), variable.get_value()
    if name not in arrays:
      raise InputError(f"The checkpoint lacks {name}.")
    if arrays[name].shape != expected.shape:
      raise InputError(f"{name} has shape {arrays[name].shape}, not {expected.shape}.")
    variable.set_value(jax.device_put(arrays[name].astype(expected.dtype)))


def format_key(path: tuple[Any, ...]) -> str:
  """Returns the checkpoint key of the array at `path` in a module."""
  return ".".join(map(str, path))


def read_record(directory: Path) -> Record:
  """Reads a checkpoint's record, without its arrays."""
  record = versioning.read_versioned_json(directory / RECORD_FILE, FORMAT_VERSION)
  if "kind" not in record:
    raise InputError(f"{directory / RECORD_FILE} is not a checkpoint's record.")
  return record
