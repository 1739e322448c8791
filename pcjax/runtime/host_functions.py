"""Functions that JAX cannot trace, such as PyTorch modules, as nodes of a pytree."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pcjax import validation
from pcjax.runtime import callbacks

DEFAULT_BATCH_SIZE = 32
_MAX_CACHE_BYTES = 2**26

RowKey = tuple[bytes, ...]
_Cache = dict[tuple[str, RowKey], np.ndarray]


class HostFunction:
  """A base class whose methods are called from compiled programs, in batches.

  An instance is a pytree node without leaves, so `find_host_functions` finds it at any
  depth of defenses and ensembles.

  Attributes:
    batch_size: The number of clouds to process together, unless a caller sets one.
    worker: The thread that runs the calls. XLA's threads lose their Python state after
      each callback, which aborts PyTorch, and user code need not be thread-safe.
  """

  def __init_subclass__(cls) -> None:
    jax.tree_util.register_static(cls)

  def __init__(self, worker: concurrent.futures.Executor | None = None) -> None:
    self.batch_size = DEFAULT_BATCH_SIZE
    self.worker = worker or concurrent.futures.ThreadPoolExecutor(1, "pcjax-host")
    self._scope: dict[str, Any] = {}  # Empty outside `open_scope`.

  def call_method(
    self, name: str, operation: str, shape: tuple[int, ...], *arrays: Array
  ) -> Array:
    """Calls a method with a batch of each of `arrays`, and returns this row's result.

    Args:
      name: The method's name.
      operation: Its cache key. Methods with the same results share one.
      shape: The shape of one row of its float32 result.
      *arrays: One row of each argument.
    """
    function = functools.partial(self._run_method, name, operation, shape)
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    return callbacks.call_on_host_batched(function, result, *arrays)

  def run_on_worker[T](self, function: Callable[..., T], *args: Any) -> T:
    """Returns `function(*args)`, computed on the thread `worker`."""
    return self.worker.submit(function, *args).result()

  def release_memory(self) -> None:
    """Frees what a subclass keeps between calls."""

  @contextlib.contextmanager
  def open_scope(self, *, cache_rows: bool) -> Iterator[None]:
    """Defers exceptions to `raise_deferred`, since XLA would replace their type.

    With `cache_rows`, a row that was computed recently is not computed again. A loop
    under `vmap` repeats the inputs of each finished cloud until the last one finishes.
    """
    outer_scope = self._scope
    self._scope = {"cache": {} if cache_rows else None, "error": None}
    try:
      yield
    finally:
      self._scope = outer_scope
      self.release_memory()

  def raise_deferred(self) -> None:
    """Raises the first exception of a call in the current scope, if any."""
    if (error := self._scope["error"]) is not None:
      raise error

  def _run_method(
    self, name: str, operation: str, shape: tuple[int, ...], *arrays: np.ndarray
  ) -> np.ndarray:
    method, scope = getattr(self, name), self._scope
    if not scope:
      return self.run_on_worker(method, *arrays)
    if scope["cache"] is not None:
      method = functools.partial(_call_cached, scope["cache"], operation, method)
    if scope["error"] is None:
      try:
        return self.run_on_worker(method, *arrays)
      except Exception as error:  # User code may raise any type.
        scope["error"] = error
    return np.full((len(arrays[0]), *shape), np.nan, np.float32)


def find_host_functions(tree: Any) -> list[HostFunction]:
  """Returns the distinct host functions in a pytree."""
  leaves = jax.tree.leaves(tree, lambda node: isinstance(node, HostFunction))
  return list(dict.fromkeys(each for each in leaves if isinstance(each, HostFunction)))


def get_batch_size(tree: Any) -> int | None:
  """Returns the smallest `batch_size` in `tree`, or None without host functions."""
  return min((each.batch_size for each in find_host_functions(tree)), default=None)


def supervise_stream[T](
  tree: Any, outputs: Iterator[T], *, cache_rows: bool = False
) -> Iterator[T]:
  """Yields `outputs`, which call the host functions of `tree`, inside their scopes."""
  functions = find_host_functions(tree)
  with contextlib.ExitStack() as stack:
    for function in functions:
      stack.enter_context(function.open_scope(cache_rows=cache_rows))
    for output in outputs:
      for function in functions:
        function.raise_deferred()
      yield output


def call_synchronously[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
  """Calls a compiled function, and waits if its arguments contain host functions.

  The caller may then modify a live module, or use the global random generators.
  """
  if not validation.is_eager() or not find_host_functions((args, kwargs)):
    return function(*args, **kwargs)

  def generate_output() -> Iterator[T]:
    yield jax.block_until_ready(function(*args, **kwargs))

  [output] = supervise_stream((args, kwargs), generate_output())
  return output


def get_row_keys(*arrays: np.ndarray) -> list[RowKey]:
  """Returns the contents of each row of `arrays`, as a dictionary key."""
  return [tuple(row.tobytes() for row in rows) for rows in zip(*arrays, strict=True)]


def _call_cached(
  cache: _Cache, operation: str, method: Callable[..., np.ndarray], *arrays: np.ndarray
) -> np.ndarray:
  """Calls `method` on the rows that are not in `cache`, which is in LRU order."""
  keys = [(operation, key) for key in get_row_keys(*arrays)]
  missing = {key: index for index, key in enumerate(keys) if key not in cache}
  if missing:
    outputs = method(*(array[list(missing.values())] for array in arrays))
    cache.update(zip(missing, map(np.array, outputs), strict=True))
  for key in keys:
    cache[key] = cache.pop(key)
  result = np.stack([cache[key] for key in keys])
  row_bytes = sum(array[0].nbytes for array in (*arrays, result))
  while len(cache) > max(_MAX_CACHE_BYTES // row_bytes, 2 * len(keys)):
    del cache[next(iter(cache))]
  return result
