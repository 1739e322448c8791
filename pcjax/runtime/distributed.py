"""Work shared among the processes of `jax.distributed`.

Each process, or host, runs the same program on the same input. Outside `all_hosts`,
every function here sees a single host.
"""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from pcjax.errors import InputError

_IS_DISTRIBUTED = contextvars.ContextVar("is_distributed", default=False)


@contextlib.contextmanager
def all_hosts() -> Iterator[None]:
  """Makes `run`, `score`, `evaluate` and `train` share their work among all hosts.

  Call `pcjax.initialize_distributed` first, then make the same calls on every host.
  Each gets the whole result, and only the first writes files.
  """
  token = _IS_DISTRIBUTED.set(True)
  try:
    yield
  finally:
    _IS_DISTRIBUTED.reset(token)


def get_process_count() -> int:
  """The number of hosts that share the work."""
  return jax.process_count() if _IS_DISTRIBUTED.get() else 1


def get_process_index() -> int:
  """This host's index. Only host 0, the primary, writes files and shows progress."""
  return jax.process_index() if _IS_DISTRIBUTED.get() else 0


def all_gather_arrays(tree: Any) -> Any:
  """The concatenation of every host's NumPy arrays, on every host."""
  if get_process_count() == 1:
    return tree
  try:
    return multihost_utils.process_allgather(tree, tiled=True)
  except (jax.errors.JaxRuntimeError, ValueError) as error:
    cause = str(error).splitlines()[0]
    raise ConnectionError(f"Another host has stopped: {cause}") from error


def all_gather_json(value: Any) -> list[Any]:
  """Every host's JSON-serialisable `value`, on every host."""
  if get_process_count() == 1:
    return [value]
  text = json.dumps(value).encode()
  max_length = all_gather_arrays(np.array([len(text)], np.int32)).max()
  texts = all_gather_arrays(np.frombuffer(text.ljust(max_length), np.uint8)[None])
  return [json.loads(each.tobytes()) for each in texts]


def run_on_primary(function: Callable[[], Any]) -> Any:
  """Calls `function` on the primary, and broadcasts its JSON result or its error."""
  if get_process_count() == 1:
    return function()
  outcome: tuple[Any, str | None]
  try:
    outcome = (None if get_process_index() else function()), None
  except (InputError, OSError) as error:
    outcome = None, str(error)
  value, failure = all_gather_json(outcome)[0]
  if failure:
    raise InputError(failure)
  return value


def broadcast_from_primary(tree: Any) -> Any:
  """The primary's arrays. The other hosts pass arrays of the same shapes."""
  return (
    tree if get_process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)
  )
