import os
import runpy
import shlex
import sys
from pathlib import Path

# Set before JAX loads. Neither variable selects a backend.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # So that sharding is real.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers share one GPU.

import hypothesis
import jax
import numpy as np
import pytest

hypothesis.settings.register_profile(
  "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
  """Sets LLVM's optimization level before a fixture of any scope compiles."""
  is_cpu = jax.default_backend() == "cpu"
  if item.get_closest_marker("cpu_only") and not is_cpu:
    pytest.skip("needs the CPU backend with its two devices")
  is_quick = not item.get_closest_marker("slow") or "quick_compile" in item.fixturenames
  jax.config.update("jax_disable_most_optimizations", is_quick and is_cpu)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, worker_id):
  """An empty cache for each run, shared by its workers and their subprocesses."""
  base_directory = tmp_path_factory.getbasetemp()
  run_directory = base_directory if worker_id == "master" else base_directory.parent
  os.environ["XDG_CACHE_HOME"] = str(run_directory / "cache")
  jax.config.update("jax_compilation_cache_dir", str(run_directory / "cache/jax"))
  jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture
def quick_compile():
  """Makes a slow test compile without LLVM's optimizations, as the first tier does."""


@pytest.fixture(scope="module", autouse=True)
def limit_memory_mappings():
  """Each compiled program maps memory, and past Linux's 65,530 mappings XLA crashes."""
  maps = Path("/proc/self/maps")
  if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
    jax.clear_caches()


@pytest.fixture(autouse=True)
def restore_sys_modules(tmp_path_factory, monkeypatch):
  """Tests import modules of the same names from their temporary directories."""
  module_names = set(sys.modules)
  monkeypatch.setattr(sys, "path", [*sys.path])
  yield
  base_directory = str(tmp_path_factory.getbasetemp())
  for name in sys.modules.keys() - module_names:
    if str(getattr(sys.modules[name], "__file__", "")).startswith(base_directory):
      del sys.modules[name]


@pytest.fixture
def accelerator(monkeypatch):
  """Selects the code paths of an accelerator, on whatever devices there are."""
  from pcjax.runtime import hardware

  monkeypatch.setattr(hardware, "is_cpu", lambda: False)


@pytest.fixture(scope="session")
def shared():
  if not (SHARED / "golden").is_dir():
    pytest.skip("needs the reference data in ../shared")
  return SHARED


@pytest.fixture(scope="session")
def golden(shared):
  """A public PyTorch network's state dict and its outputs, by name."""
  draw_state_dict = runpy.run_path(str(shared / "golden/seeded_state.py"))["state_dict"]

  def load_golden(name):
    outputs = np.load(shared / f"golden/{name}.npz")
    return draw_state_dict(str(outputs["manifest"]), int(outputs["seed"])), outputs

  return load_golden


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
  from pcjax.cli.main import main

  monkeypatch.chdir(tmp_path)

  def run(line, status=0):
    code, captured = main(shlex.split(line)), capsys.readouterr()
    assert code == status, captured.err
    return captured.err if status else captured.out

  return run


@pytest.fixture(scope="session")
def pointnet():
  import pcjax

  return pcjax.load_model("pointnet")


@pytest.fixture(scope="session")
def shapes(pointnet):
  import pcjax

  return pcjax.sample_shapes().with_classes(pointnet.class_names)
