"""Behavior that depends on the process: signals, memory, imports and determinism."""

import json
import re
import signal
import subprocess
import sys
import time

import chex
import numpy as np
import pytest

from pcjax.models import checkpoints
from tests.support import file_builders, toys
from tests.support.subprocesses import (
  PEAK_MEMORY,
  ROOT,
  get_quick_environment,
  run_python,
)

pytestmark = pytest.mark.slow


def start_pcjax(monkeypatch, arguments, stderr):
  for name, value in get_quick_environment().items():
    monkeypatch.setenv(name, value)
  return subprocess.Popen([sys.executable, "-m", "pcjax", *arguments], stderr=stderr)


def test_demo_fools_pointnet_with_both_attacks(run_cli, tmp_path):
  for command in re.findall(
    r"\$\(BIN\)/pcjax (attack .*)", (ROOT / "Makefile").read_text()
  ):
    run_cli(command)
  for name in ("scp", "cosa"):
    summary = json.loads((tmp_path / f"out/demo/{name}/summary.json").read_text())
    assert summary["clean_accuracy"] == summary["success_rate"] == 1
    assert (tmp_path / f"out/demo/{name}/clouds.png").stat().st_size > 10_000


@pytest.mark.usefixtures("quick_compile")
def test_seed_reproduces_results_and_scores_across_processes(run_cli, tmp_path, shared):
  data_flags = f"--data={shared}/data/modelnet40 --limit=4"
  command = f"attack {data_flags} --attack=pgd --options=steps=10 --defense=srs"
  run_cli(f"{command} --seed=0 --out=local")
  run_cli(f"{command} --seed=1 --out=other_seed")
  arguments = f"-m pcjax {command} --seed=0 --out=child".split()
  run_python(*arguments, cwd=tmp_path, **get_quick_environment())
  local, other_seed, child = (
    dict(np.load(tmp_path / name / "results.npz"))
    for name in ("local", "other_seed", "child")
  )
  np.testing.assert_equal(local, child)
  np.testing.assert_array_equal(local["clean"], other_seed["clean"])
  assert (local["adversarial"] != other_seed["adversarial"]).all(-1).any()

  np.save(tmp_path / "array.npy", child["adversarial"])
  expected = json.loads((tmp_path / "child/summary.json").read_text())
  external = (
    f"{data_flags} --adversarial={path}" for path in ("array.npy", "child/adversarial")
  )
  for source in ("--results=child", *external):
    actual = json.loads(run_cli(f"score --defense=srs --json {source}"))
    for key in ("success_rate_counts", "success_rate_all_counts", "distortion"):
      assert actual[key] == expected[key]


def test_concurrent_callbacks_on_large_clouds_do_not_deadlock():
  program = """
import threading, jax, numpy as np
from pcjax.runtime import batching, callbacks, hardware
barrier = threading.Barrier(hardware.get_core_count())
def reverse_points(points):
  barrier.wait()  # Every thread is inside a callback at the same time.
  return points[::-1].copy()
def reverse_twice(points, *_):
  shape = jax.ShapeDtypeStruct(points.shape, points.dtype)
  reversed_points = callbacks.call_on_host(reverse_points, shape, points)
  return callbacks.call_on_host(reverse_points, shape, 2 * reversed_points)
clouds = np.random.default_rng(0).random((4 * barrier.parties, 32768, 3), np.float32)
print((batching.map_rows(reverse_twice, clouds) == 2 * clouds).all())
"""
  assert run_python("-c", program, JAX_NUM_CPU_DEVICES="1").strip() == "True"


def test_help_imports_no_numerical_library():
  program = (
    "import sys; from pcjax.cli.main import main; main(['--help']); "
    "print({'jax', 'numpy'} & sys.modules.keys())"
  )
  assert run_python("-c", program).endswith("set()\n")


def test_sigint_ends_an_attack_during_a_compiled_call(tmp_path, monkeypatch):
  flags = "--attack=knn", "--options=steps=100000000", "--limit=1", f"--out={tmp_path}"
  # A background job ignores SIGINT, and its children would inherit that.
  signal.signal(signal.SIGINT, signal.default_int_handler)
  with start_pcjax(monkeypatch, ["attack", *flags], subprocess.PIPE) as process:
    try:
      assert b"knn" in process.stderr.read(8)  # The progress bar.
      time.sleep(6)
      process.send_signal(signal.SIGINT)
      assert process.wait(timeout=60) == 130
    finally:
      process.kill()
    assert process.stderr.read().split(b"\n")[1:] == [b"pcjax: interrupted", b""]
  assert not list(tmp_path.glob("[!.]*"))


def test_five_million_points_load_in_under_two_gigabytes(tmp_path):
  cloud = toys.make_clouds(1, points=5000)[0]
  rows = 1000 * file_builders.format_table("{} {} {} 0.5 0.5 0.5", cloud)
  file_builders.write_file(
    tmp_path, "a.ply", file_builders.format_ply_header(5_000_000) + rows
  )
  file_builders.write_file(tmp_path, "b.xyz", rows)
  arguments = "-m", "pcjax", "predict", f"--data={tmp_path}"
  stdout = run_python(*arguments, wrapper=PEAK_MEMORY, **get_quick_environment())
  assert "5,000,000 points are sampled down to 1,024" in stdout
  assert int(stdout.split()[-1]) < 2e9


@pytest.mark.usefixtures("quick_compile")
def test_training_resumes_to_the_same_weights_after_sigkill(
  run_cli, tmp_path, monkeypatch
):
  data = toys.write_dataset(tmp_path / "data", train=100)
  command = f"train --data={data} --epochs=8 {toys.PLAIN}"
  with start_pcjax(
    monkeypatch, f"{command} --out=killed".split(), subprocess.DEVNULL
  ) as process:
    while not list(tmp_path.glob("killed/unfinished/[2-7]")):
      assert process.poll() is None
      time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
  assert not (tmp_path / "killed/record.json").exists()
  weights = []
  for name in ("killed", "uninterrupted"):
    run_cli(f"{command} --out={name}")
    weights.append(checkpoints.load_checkpoint(tmp_path / name, "classifier")[1])
  chex.assert_trees_all_equal(*weights)
