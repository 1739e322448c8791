"""`run_attack`: resuming, reuse, and the rejection of another run's state."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pcjax
from pcjax.evaluation import runner
from tests.support import toys
from tests.support.subprocesses import start_cli, wait_for_file
from tests.support.toy_runs import (
  ATTACK,
  MODULE,
  SLOW_OPTIONS,
  assert_same_runs,
  write_attack_inputs,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
  write_attack_inputs(tmp_path)
  monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
  """The run of `ATTACK`, from the Python call."""
  write_attack_inputs(directory := tmp_path_factory.mktemp("uninterrupted"))
  with pytest.MonkeyPatch.context() as patch:
    patch.chdir(directory)
    patch.syspath_prepend(directory)
    summary = pcjax.run_attack("toy:jitter", "toy:build_model", "clouds.npy", "run")
  del sys.modules["toy"]
  assert summary == pcjax.load_results(directory / "run").summary
  return directory / "run"


@pytest.fixture
def interrupted_run(run_cli, monkeypatch):
  def fail_after_five(*args, stream=runner.stream_results, **kwargs):
    yield from itertools.islice(stream(*args, **kwargs), 5)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

  with monkeypatch.context() as patch:
    patch.setattr(runner, "stream_results", fail_after_five)
    assert "No space left" in run_cli(f"{ATTACK} --out=run --batch_size=1", 2)
  sys.modules.pop("toy")


def test_same_command_resumes_with_any_batch_size(
  uninterrupted_run, run_cli, tmp_path, interrupted_run
):
  assert "Resuming after 5 of 12" in run_cli(f"{ATTACK} --out=run --batch_size=4")
  assert_same_runs(tmp_path / "run", uninterrupted_run)
  modified_time = (tmp_path / "run/results.npz").stat().st_mtime_ns
  assert "holds this run already" in run_cli(f"{ATTACK} --out=run")
  assert "not empty" in run_cli(f"{ATTACK} --out=run --seed=1", 2)
  assert (tmp_path / "run/results.npz").stat().st_mtime_ns == modified_time


def test_corrupt_batch_is_recomputed(
  uninterrupted_run, run_cli, tmp_path, interrupted_run
):
  batch_file = tmp_path / "run/unfinished/3.npz"
  contents = batch_file.read_bytes()
  batch_file.write_bytes(contents[:600] + bytes(50) + contents[650:])
  assert "Resuming after 3 of 12" in run_cli(f"{ATTACK} --out=run")
  assert_same_runs(tmp_path / "run", uninterrupted_run)


@pytest.mark.parametrize(
  ("change", "expected_name"),
  [
    ("--options=size=0.31", "option size"),
    ("--seed=1", "seed"),
    ("--limit=11", "data"),
    ("--defense=sor", "defense"),
    (lambda: np.save("clouds.npy", toys.make_clouds(12, seed=5)), "data"),
    (lambda: np.save("weights.npy", 1.01 * np.load("weights.npy")), "model"),
    (lambda: Path("toy.py").write_text(MODULE + "jitter.__doc__ = ''"), "attack"),
  ],
)
def test_other_job_is_rejected_and_the_state_is_kept(
  run_cli, tmp_path, interrupted_run, change, expected_name
):
  flags = change if isinstance(change, str) else ""
  if callable(change):
    change()
  assert (
    expected_name in run_cli(f"{ATTACK} --out=run {flags}", 2).partition("settings:")[2]
  )
  assert len(list(tmp_path.glob("run/unfinished/*.npz"))) == 5


def test_overwrite_discards_the_state_only_for_a_valid_job(
  run_cli, tmp_path, interrupted_run
):
  run_cli(f"{ATTACK} --out=run --overwrite --options=sise=1", 2)
  assert len(list(tmp_path.glob("run/unfinished/*.npz"))) == 5
  assert "Resuming" not in run_cli(f"{ATTACK} --out=run --overwrite --seed=1")
  assert not (tmp_path / "run/unfinished").exists()


def test_user_directory_named_unfinished_is_kept(run_cli, tmp_path):
  (tmp_path / "run/unfinished").mkdir(parents=True)
  (tmp_path / "run/unfinished/thesis.txt").write_text("user")
  assert "not written by pcjax" in run_cli(f"{ATTACK} --out=run --overwrite", 2)
  assert (tmp_path / "run/unfinished/thesis.txt").read_text() == "user"


@pytest.mark.slow
def test_resume_after_sigkill_lock_conflict_and_write_failure(run_cli, tmp_path):
  line, out = f"{ATTACK} {SLOW_OPTIONS} --out=run", tmp_path / "run"
  with start_cli(line) as process:
    wait_for_file(process, out, "unfinished/2.npz")
    process.send_signal(signal.SIGSTOP)
    assert "Another pcjax process" in run_cli(f"{line} --overwrite", 2)
    process.kill()
  modified_times = {
    batch_file: batch_file.stat().st_mtime_ns
    for batch_file in out.glob("unfinished/*.npz")
  }

  size_limited_program = (
    "import resource, pcjax.cli.main as command; "
    "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); command.main()"
  )
  command = [sys.executable, "-Bc", size_limited_program, *line.split()]
  failure = subprocess.run(command, capture_output=True, text=True)
  assert failure.returncode == 2
  assert failure.stderr.splitlines()[-1].endswith("too large: 'run'")
  assert all(
    batch_file.stat().st_mtime_ns == time for batch_file, time in modified_times.items()
  )

  with start_cli(line) as process:
    wait_for_file(process, out, ".*.partial/adversarial/0003*")
    process.kill()
  assert not (out / "summary.json").exists()
  assert "Resuming after 12 of 12" in run_cli(line)
  run_cli(f"{ATTACK} {SLOW_OPTIONS} --out=uninterrupted")
  assert_same_runs(out, tmp_path / "uninterrupted")


def test_python_objects_are_fingerprinted_by_value(tmp_path, capsys):
  def shift(model, points, label, key, *, offset):
    return points + offset

  model, data = toys.make_smooth_model(), pcjax.load_clouds("clouds.npy", num_points=64)
  offset = np.full((64, 3), 0.25, np.float32)

  def attack(offset):
    options = {"offset": offset}
    return pcjax.run_attack(shift, model, data, "run", options=options, limit=2)

  summary = attack(offset)
  adversarial = pcjax.load_results("run").adversarial
  np.testing.assert_array_equal(adversarial, data.clouds[:2] + offset)
  assert attack(offset.copy()) == summary  # Even `seconds`, so the run was reused.
  offset[32, 1] = 0
  with pytest.raises(pcjax.InputError, match="settings: option offset"):
    attack(offset)
  rescored = pcjax.score_files(model, adversarial="run/adversarial", data=data)
  assert list(rescored["success_rate_counts"]) == summary["success_rate_counts"]
  assert not capsys.readouterr().out
