"""What the default device offers: its kind, precision, cores and memory."""

import os
import platform
from typing import Any

import jax
import psutil

from pcjax.runtime import compat, distributed

_MEMORY_FRACTION = 0.7


def is_cpu() -> bool:
  """Whether JAX computes on the CPU."""
  return jax.default_backend() == "cpu"


def has_bfloat16() -> bool:
  """Whether the device multiplies in bfloat16 faster than in float32."""
  if is_cpu():
    return bool(compat.get_cpu_features().get("AVX512BF16"))
  # NVIDIA GPUs before compute capability 8.0, such as Colab's T4, only emulate it.
  capability = getattr(jax.local_devices()[0], "compute_capability", "")
  return not capability.startswith(("5.", "6.", "7."))


def get_float32_precision() -> jax.lax.Precision:
  """The `precision` at which a product does not round its float32 operands.

  A CPU never rounds them. There, JAX 0.12 compiles a vector-matrix product at
  `HIGHEST` to a scalar loop, which is 25 times slower.
  """
  return jax.lax.Precision.DEFAULT if is_cpu() else jax.lax.Precision.HIGHEST


def get_scan_unroll() -> int:
  """The `unroll` of a small scan body. On a GPU, the loop itself launches kernels."""
  return 1 if is_cpu() else 8


def get_core_count() -> int:
  """The number of cores that this process may use."""
  affinity = getattr(os, "sched_getaffinity", None)
  return len(affinity(0)) if affinity else os.cpu_count() or 1


def get_worker_count(worker_bytes: int) -> int:
  """The number of threads that can each have a core and `worker_bytes` of memory."""
  return max(1, min(get_core_count(), get_memory_limit() // max(worker_bytes, 1)))


def describe_hardware() -> str:
  """A description of the hardware, for the record of a run."""
  count = get_core_count() if is_cpu() else jax.local_device_count()
  description = f"{count} x {jax.local_devices()[0].device_kind}, {platform.machine()}"
  if is_cpu():  # It decides the search's speed and path.
    description += ", with bfloat16" if has_bfloat16() else ", without bfloat16"
  host_count = distributed.get_process_count()
  return description if host_count == 1 else f"{host_count} hosts of {description}"


def get_memory_limit(device: Any = None) -> int:
  """The bytes to plan for. Free memory varies, and would change a run's batches."""
  limit = device and (device.memory_stats() or {}).get("bytes_limit")
  return int(_MEMORY_FRACTION * (limit or psutil.virtual_memory().total))
