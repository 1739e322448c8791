"""Python as a separate process."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED_RUNS = sorted(file.parent for file in ROOT.glob("tests/stored/*/results.npz"))
# A command prefix that runs the rest, and then prints its peak memory in bytes.
PEAK_MEMORY = (
  sys.executable,
  "-c",
  "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
  "unit = 1 if sys.platform == 'darwin' else 1024; "
  "print(unit * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)",
)


def get_quick_environment():
  """Variables that disable LLVM's optimizations and select the run's cache."""
  return {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_COMPILATION_CACHE_DIR": os.path.join(os.environ["XDG_CACHE_HOME"], "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
  }


def run_program(*command, cwd=ROOT, **environment):
  process = subprocess.run(
    list(map(str, command)),
    cwd=cwd,
    env=os.environ | environment,
    capture_output=True,
    text=True,
    timeout=900,
  )
  assert process.returncode == 0, process.stderr
  return process.stdout


def run_python(*arguments, wrapper=(), **settings):
  if any(str(argument).startswith("experiments.") for argument in arguments):
    settings = get_quick_environment() | settings  # They mostly compile.
  return run_program(*wrapper, sys.executable, *arguments, **settings)


def start_cli(line, **settings):
  """Starts `pcjax` with the arguments in `line`, and returns its `Popen`."""
  pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
  command = [sys.executable, "-m", "pcjax", *line.split()]
  return subprocess.Popen(command, **pipes, **settings)


def wait_for_file(process, directory, pattern):
  while not any(directory.glob(pattern)):
    assert process.poll() is None, process.stderr.read()
    time.sleep(0.002)
