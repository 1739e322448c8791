"""Runs a function of one cloud over many, on every core or accelerator."""

import collections
import concurrent.futures
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import tqdm
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pcjax.errors import InputError
from pcjax.runtime import compat, distributed, hardware, host_functions

MESH_AXIS = "clouds"
MAX_BATCH_SIZE = 256  # It fills an accelerator; more would only delay the results.
# Calls queued for each worker, so that one slow cloud idles no other worker.
_PREFETCH_COUNT = 8

RowFunction = Callable[[Any, Any, Any], Any]


class _Plan(NamedTuple):
  """A compiled program, its rows per call, and how many calls run at once."""

  program: jax.stages.Compiled
  row_count: int
  worker_count: int


def map_rows(function: RowFunction, rows: Any, **settings: Any) -> Any:
  """The concatenated batches of `stream_rows`."""
  return concatenate_batches(stream_rows(function, rows, **settings))


def concatenate_batches(parts: Iterable[Any]) -> Any:
  """Concatenates pytrees of arrays along their leading axis."""
  return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def stream_rows(
  function: RowFunction,
  rows: Any,
  *,
  shared: Any = None,
  static: Hashable = None,
  batch_size: int | None = None,
  progress: str | None = None,
  start: int = 0,
) -> Iterator[Any]:
  """Stacks of `function(row, shared, static)` as NumPy arrays, in the rows' order.

  On a CPU, a thread per core calls one program, and takes the next rows when it is
  free. Accelerators share each batch through `shard_map`. This call compiles, and
  iterating computes.

  Args:
    function: Compiled once, so it should not be a fresh closure.
    rows: A pytree of arrays with the same leading length.
    shared: A pytree of arrays that every row sees, such as weights.
    static: Settings that the program is specialised to.
    batch_size: Rows per core or device and call. A core takes them one at a time,
      which keeps each in its cache; an accelerator takes them all at once. By default
      1 on a CPU, or else as many as fit in memory. With host functions, it is 1 by
      default, and one device passes them the rows together.
    progress: The title of a progress bar, or None for no bar.
    start: The index of the first row to compute.
  """
  if batch_size is not None and batch_size < 1:
    raise InputError(f"batch_size must be at least 1, not {batch_size}.")
  count = len(jax.tree.leaves(rows)[0])
  if start >= count:
    return iter(())
  sequential = hardware.is_cpu()
  devices = jax.local_devices()[: 1 if sequential else count]
  if is_on_host := bool(host_functions.find_host_functions((shared, static))):
    batch_size = min(batch_size or 1, count)
    sequential, devices = batch_size == 1, devices[:1]
  mesh = Mesh(np.array(devices), (MESH_AXIS,))
  shared = jax.device_put(shared, NamedSharding(mesh, PartitionSpec()))

  def get_batch(offset: int, size: int) -> Any:
    # The last batch repeats its last row, so that one program serves all batches.
    indices = np.minimum(np.arange(offset, offset + size), count - 1)
    batch = jax.tree.map(lambda array: array[indices], rows)
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec(MESH_AXIS)))

  def compile_program(size: int) -> jax.stages.Compiled:
    batch = get_batch(0, size)
    return _map_batch.lower(function, static, mesh, sequential, batch, shared).compile()

  host_count, host_index = (
    distributed.get_process_count(),
    distributed.get_process_index(),
  )
  program, row_count, worker_count = _create_plan(
    compile_program, mesh, -(-count // host_count), batch_size
  )
  offsets = range(start, count, row_count * host_count)
  batches = (
    get_batch(offset + row_count * host_index, row_count) for offset in offsets
  )
  outputs = _map_in_threads(
    lambda batch: program(batch, shared), batches, 1 if is_on_host else worker_count
  )
  outputs = host_functions.supervise_stream(
    (shared, static), outputs, cache_rows=not sequential
  )
  is_quiet = not progress or host_index > 0

  def gather_outputs() -> Iterator[Any]:
    with tqdm.tqdm(
      desc=progress, total=count, initial=start, unit="cloud", disable=is_quiet
    ) as bar:
      for offset, output in zip(offsets, outputs, strict=True):
        size = min(offsets.step, count - offset)
        gathered = distributed.all_gather_arrays(output)
        yield jax.tree.map(operator.itemgetter(slice(size)), gathered)
        bar.update(size)

  return gather_outputs()


def _create_plan(
  compile_program: Callable[[int], jax.stages.Compiled],
  mesh: Mesh,
  count: int,
  batch_size: int | None,
) -> _Plan:
  """Compiles for `count` rows, and again only if the first batch does not fit."""
  device_rows = -(-count // mesh.size)
  if batch_size or hardware.is_cpu():
    size = min(batch_size or 1, device_rows)
    program, worker_count = compile_program(size * mesh.size), 1
    if hardware.is_cpu() and device_rows > size:
      worker_count = hardware.get_worker_count(_estimate_memory_bytes(program))
    return _Plan(program, size * mesh.size, worker_count)
  max_size, memory_limit = MAX_BATCH_SIZE, hardware.get_memory_limit(mesh.devices[0])
  while True:
    batch_count = -(-device_rows // max_size)
    size = -(-device_rows // batch_count)  # Equal batches need the least padding.
    try:
      required = _estimate_memory_bytes(program := compile_program(size * mesh.size))
    except jax.errors.JaxRuntimeError as error:  # Autotuning allocates too.
      if not compat.is_out_of_memory(error) or size == 1:
        raise
      required = 4 * memory_limit
    max_size = min(distributed.all_gather_json(size * memory_limit // max(required, 1)))
    if max_size >= size or size == 1:
      return _Plan(program, size * mesh.size, worker_count=1)
    max_size = max(max_size, 1)


def _estimate_memory_bytes(program: jax.stages.Compiled) -> int:
  """The bytes that a call takes on each device."""
  sizes: Any = program.memory_analysis()
  parts = ("temp", "argument", "output")
  return sum(getattr(sizes, f"{part}_size_in_bytes") for part in parts)


def _map_in_threads(
  call: Callable[[Any], Any], batches: Iterator[Any], worker_count: int
) -> Iterator[Any]:
  """`call` of each batch, in order and on the host. XLA gives each thread a stream."""
  pool = concurrent.futures.ThreadPoolExecutor(worker_count)
  try:
    calls = (pool.submit(lambda b: jax.device_get(call(b)), batch) for batch in batches)
    queued = collections.deque(itertools.islice(calls, _PREFETCH_COUNT * worker_count))
    while queued:
      yield queued.popleft().result()
      queued.extend(itertools.islice(calls, 1))
  finally:
    pool.shutdown(wait=False, cancel_futures=True)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _map_batch(
  function: RowFunction,
  static: Hashable,
  mesh: Mesh,
  sequential: bool,
  batch: Any,
  shared: Any,
) -> Any:
  def map_on_device(batch: Any, shared: Any) -> Any:
    def map_row(row: Any) -> Any:
      return function(row, shared, static)

    return jax.lax.map(map_row, batch) if sequential else jax.vmap(map_row)(batch)

  sharded, replicated = PartitionSpec(MESH_AXIS), PartitionSpec()
  return jax.shard_map(
    map_on_device,
    mesh=mesh,
    in_specs=(sharded, replicated),
    out_specs=sharded,
    check_vma=False,
  )(batch, shared)
