"""Two CPU processes on loopback, against one."""

import os
import socket

import chex
import numpy as np
import pytest

from pcjax.models import checkpoints
from tests.support import toys
from tests.support.subprocesses import start_cli, wait_for_file
from tests.support.toy_runs import (
  ATTACK,
  SLOW_OPTIONS,
  assert_same_runs,
  write_attack_inputs,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
  write_attack_inputs(tmp_path)
  monkeypatch.chdir(tmp_path)


def start_two_processes(line, second="", slurm=False):
  with socket.create_server(("127.0.0.1", 0)) as server:
    port = server.getsockname()[1]
  processes = []
  for index in range(2):
    flags = f"--coordinator=127.0.0.1:{port} {second * index}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    if slurm:
      environment |= {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost"}
      environment |= dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), "2")
      environment |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(index))
    else:
      flags += f" --num_processes=2 --process_id={index}"
    processes.append(start_cli(f"{line} {flags}", env=environment))
  return processes


def collect_outputs(processes, status=0):
  try:
    outputs = [process.communicate(timeout=300) for process in processes]
  finally:
    for process in processes:
      process.kill()
  assert [p.returncode for p in processes] == [status] * len(processes), outputs
  return [output[bool(status)] for output in outputs]


def test_two_hosts_attack_as_one_does_and_resume_after_a_kill(run_cli, tmp_path):
  line = f"{ATTACK} {SLOW_OPTIONS} --limit=11"
  first, second = start_two_processes(f"{line} --out=run")
  wait_for_file(first, tmp_path, "run/unfinished/0.npz")
  second.kill()
  second.communicate()
  assert "Another host has stopped" in collect_outputs([first], status=2)[0]
  # The second host has its own directory, as it would without a shared disk.
  output = collect_outputs(
    start_two_processes(f"{line} --out=run", "--out=elsewhere", slurm=True)
  )
  assert "Resuming after" in output[0]
  assert "Success" not in output[1]
  assert not (tmp_path / "elsewhere").exists()
  run_cli(f"{line} --out=alone")
  assert_same_runs(tmp_path / "run", tmp_path / "alone")


def test_hosts_with_other_settings_are_refused():
  for output in collect_outputs(
    start_two_processes(f"{ATTACK} --out=run", "--options=size=1"), status=2
  ):
    assert "The hosts differ in: option size" in output


def test_two_hosts_train_the_weights_that_two_devices_do(run_cli, tmp_path):
  line = f"train --data={toys.write_dataset(tmp_path / 'rods')} --epochs=2 {toys.PLAIN}"
  collect_outputs(start_two_processes(f"{line} --out=shared"))
  run_cli(f"{line} --out=alone")
  shared, alone = (
    checkpoints.load_checkpoint(out, "classifier") for out in ("shared", "alone")
  )
  chex.assert_trees_all_close(shared[1], alone[1], atol=1e-4)
  np.testing.assert_equal(shared[0]["test"], alone[0]["test"])
  assert shared[0]["device"].startswith("2 hosts")
