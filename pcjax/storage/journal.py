"""A job's results, stored batch by batch so that the job can resume."""

import time
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from pcjax.runtime import batching, distributed
from pcjax.storage import filesystem
from pcjax.storage.resume_state import ResumeState


class Journal:
  """One file per batch, named by the index of its first row.

  Args:
    state: Where the files are. With None, batches are only kept in memory.
    batch_type: The named tuple of arrays that a batch is stored as.

  Attributes:
    batches: The results so far, in order.
    seconds: The time that they took.
  """

  def __init__(self, state: ResumeState | None, batch_type: Any) -> None:
    self._state, self._batch_type, self._row_count = state, batch_type, 0
    self.batches: list[Any] = []
    self.seconds = 0.0
    while state and state.is_initialized and self._read_next_batch(state):
      pass

  def __len__(self) -> int:
    return self._row_count

  def get_start_index(self) -> int:
    """Returns the first row to compute, on every host. The first host has the files."""
    return distributed.run_on_primary(lambda: self._row_count)

  def extend(self, batches: Iterable[Any], start_time: float | None = None) -> None:
    """Stores each batch as it arrives. `start_time` is a `perf_counter` value."""
    previous_time = start_time or time.perf_counter()
    for result in batches:
      arrays = {name: getattr(result, name) for name in self._batch_type._fields}
      seconds, previous_time = (now := time.perf_counter()) - previous_time, now
      if self._state:
        self._state.initialize()
        file = self._state.directory / f"{self._row_count}.npz"
        with filesystem.atomic_write(file) as path, path.open("wb") as stream:
          np.savez(stream, seconds=seconds, **arrays)
      self._append_batch(self._batch_type(**arrays), seconds)

  def concatenate(self) -> Any:
    """Returns all rows as one batch, on every host. The first has the resumed rows."""
    is_primary = distributed.get_process_index() == 0
    result = batching.concatenate_batches(self.batches) if is_primary else []
    array_types = distributed.run_on_primary(
      lambda: [(array.shape, array.dtype.name) for array in result]
    )
    arrays = distributed.broadcast_from_primary(
      list(result) or [np.zeros(shape, dtype) for shape, dtype in array_types]
    )
    dtypes = (dtype for _, dtype in array_types)
    return result or self._batch_type(*map(np.asarray, arrays, dtypes))

  def _read_next_batch(self, state: ResumeState) -> bool:
    try:
      with np.load(state.directory / f"{self._row_count}.npz") as stored:
        batch = self._batch_type(*(stored[name] for name in self._batch_type._fields))
        self._append_batch(batch, float(stored["seconds"]))
    # A power failure may leave a corrupt file, which its checksums reveal.
    except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
      return False
    return True

  def _append_batch(self, batch: Any, seconds: float) -> None:
    self.batches.append(batch)
    self._row_count += len(batch[0])
    self.seconds += seconds
