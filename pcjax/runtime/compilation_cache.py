"""Compiled programs kept on disk, so that a command compiles only the first time."""

import contextlib
import hashlib
import os
from pathlib import Path

from pcjax.runtime import compat

_MAX_BYTES = 2**30


def enable_compilation_cache() -> None:
  """Sets the directory of JAX's persistent cache, unless it is set or not writable."""
  import jax

  if _get_directory() or not jax.config.values["jax_enable_compilation_cache"]:
    return
  # A home directory may be shared by machines with different instruction sets.
  cpu_digest = hashlib.sha256(str(compat.get_cpu_features()).encode()).hexdigest()[:8]
  with contextlib.suppress(OSError, RuntimeError):
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = cache_home / "pcjax" / cpu_digest
    # It is private, since a program may hold the weights that a function closes over.
    directory.mkdir(0o700, parents=True, exist_ok=True)
    _evict_entries(directory)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def handle_cache_warning(message: str) -> bool:
  """Deletes the corrupt entry that `message` names. Returns False for other warnings.

  A cache failure costs only time, so the user need not see it.
  """
  program_name = compat.parse_cache_warning(message)
  if program_name is not None and (directory := _get_directory()):
    with contextlib.suppress(OSError):
      for entry in Path(directory).glob(f"{program_name}-*-cache"):
        entry.unlink()
  return program_name is not None


def _get_directory() -> str | None:
  import jax

  return jax.config.values["jax_compilation_cache_dir"]


def _evict_entries(directory: Path) -> None:
  """Deletes the least recently used entries beyond `_MAX_BYTES`.

  JAX's own eviction takes a lock at every read, which SIGKILL can leave held forever.
  """
  entries = [(entry.stat(), entry) for entry in directory.glob("*-cache")]
  total_bytes = 0
  for status, entry in sorted(entries, key=lambda pair: -pair[0].st_atime):
    if (total_bytes := total_bytes + status.st_size) > _MAX_BYTES:
      entry.unlink()
