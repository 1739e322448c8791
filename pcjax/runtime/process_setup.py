"""Process-wide settings, which a program may change but a library may not."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import signal
import socket
import sys
import threading
from typing import NoReturn

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def configure_process() -> None:
  """Tunes the allocator, the garbage collector and progress bars for a command."""
  import tqdm

  keep_freed_memory()
  # tqdm's default lock is a semaphore, which Python reports as leaked after `os._exit`.
  tqdm.tqdm.set_lock(threading.RLock())
  # Importing and tracing create millions of long-lived objects, and scanning them, also
  # at exit, takes a sixth of a short command.
  gc.set_threshold(200_000, 50, 50)
  atexit.register(gc.freeze)


def install_signal_handlers() -> None:
  """Makes Ctrl-C end the process at once, and a closed pipe end it quietly.

  Python's own handler waits for XLA, which may compile or compute for minutes. No
  cleanup is needed, since every file is written atomically.
  """
  if hasattr(signal, "SIGPIPE"):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
  if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # As in a background job.
    return
  listener, wakeup_socket = socket.socketpair()
  wakeup_socket.setblocking(False)
  signal.set_wakeup_fd(wakeup_socket.detach())
  signal.signal(signal.SIGINT, lambda *_: None)

  def wait_for_interrupt() -> None:
    while listener.recv(1)[0] != signal.SIGINT:
      pass
    os.write(2, b"\npcjax: interrupted\n")
    os._exit(130)

  threading.Thread(target=wait_for_interrupt, daemon=True).start()


def use_one_device_per_core() -> None:
  """Gives JAX a CPU device per core, among which training shares each batch."""
  import jax  # Deferred, so that `pcjax --help` does not import JAX.

  from pcjax.runtime import hardware

  is_configured = "JAX_NUM_CPU_DEVICES" in os.environ
  if not is_configured and "device_count" not in os.environ.get("XLA_FLAGS", ""):
    jax.config.update("jax_num_cpu_devices", hardware.get_core_count())


def exit_immediately(status: int) -> NoReturn:
  """Ends the process now. Python would wait for XLA's calls, and for other hosts."""
  for stream in (sys.stdout, sys.stderr):
    with contextlib.suppress(OSError):
      stream.flush()
  os._exit(status)


def keep_freed_memory() -> None:
  """Stops glibc from returning memory to the system."""
  if platform.libc_ver()[0] == "glibc":
    # Otherwise every call faults its scratch memory in again, page by page.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(_M_ARENA_MAX, 1)
