"""The flags that distribute a command over several hosts."""

import contextlib
import io
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import jax

from pcjax.cli import flags
from pcjax.runtime import distributed, launchers


def add_flags(parser: ArgumentParser) -> None:
  """Adds the flags that `join_cluster` reads."""
  text = "To span hosts without Slurm: the first one's HOST:PORT."
  flags.add_flag(parser, "coordinator", text)
  text = "How many processes run this command. By default, all of `srun` or `mpirun`."
  flags.add_flag(parser, "num_processes", text, type=flags.make_integer_type(1))
  text = "The index of this process, from 0."
  flags.add_flag(parser, "process_id", text, type=flags.make_integer_type(0))


@contextlib.contextmanager
def join_cluster(args: Namespace) -> Iterator[None]:
  """Shares the work in the block among all hosts, of which only the first prints."""
  settings = args.coordinator, args.num_processes, args.process_id
  is_requested = settings != (None, None, None) or launchers.detect_launch()
  if args.num_processes == 1 or not is_requested:
    yield
    return
  launchers.initialize_distributed(*settings)
  # JAX's handler would only record a SIGTERM, such as the one from `scancel`.
  signal.signal(signal.SIGTERM, signal.SIG_DFL)
  with distributed.all_hosts():
    # The hosts connect now, before a slow one can exceed the connection timeout.
    distributed.all_gather_json(None)
    stream = io.StringIO() if distributed.get_process_index() else sys.stdout
    with contextlib.redirect_stdout(stream):
      yield
  jax.distributed.shutdown()
