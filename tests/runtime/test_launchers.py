"""GPU assignment under mocked launchers. JAX's runtime is mocked: no socket opens."""

import argparse
import contextlib
import glob
import os
from unittest import mock

import jax
import pytest
from hypothesis import given, strategies
from jax._src import distributed

from pcjax import InputError
from pcjax.cli import distributed_flags

COORDINATOR = "--coordinator=127.0.0.1:7777"


class RuntimeReachedError(Exception):
  """Raised by the mock runtime instead of connecting."""


def join_cluster(environment, *arguments, device_file_count=0):
  """Returns the process ID and `jax_cuda_visible_devices` that JAX would run with."""
  distributed_flags.add_flags(parser := argparse.ArgumentParser())
  args = parser.parse_args(arguments)
  runtime, state = mock.Mock(), distributed.State()
  runtime.get_distributed_runtime_client.side_effect = RuntimeReachedError
  with contextlib.ExitStack() as stack:
    for patch in (
      mock.patch.dict(os.environ, environment, clear=True),
      mock.patch.object(distributed, "_jax", runtime),
      mock.patch.object(distributed, "global_state", state),
      mock.patch.object(glob, "glob", return_value=["gpu"] * device_file_count),
      mock.patch("jax._src.xla_bridge.backends_are_initialized", return_value=False),
    ):
      stack.enter_context(patch)
    for name, value in jax.config.values.items():
      if name.endswith("_visible_devices"):
        stack.callback(jax.config.update, name, value)
    with pytest.raises(RuntimeReachedError), distributed_flags.join_cluster(args):
      pass
    return state.process_id, jax.config.values["jax_cuda_visible_devices"]


def create_slurm_environment(task_id, tasks_per_node, visible_count, **variables):
  return {
    **dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"), str(2 * tasks_per_node)),
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_TASKS_PER_NODE": f"{tasks_per_node}(x2)",
    "SLURM_PROCID": str(task_id),
    "SLURM_NODEID": str(task_id // tasks_per_node),
    "SLURM_LOCALID": str(task_id % tasks_per_node),
    "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible_count))),
    **variables,
  }


def create_open_mpi_environment(rank, ranks_per_node):
  local_rank = rank % ranks_per_node
  values = {"SIZE": 2 * ranks_per_node, "RANK": rank}
  values |= {"LOCAL_SIZE": ranks_per_node, "LOCAL_RANK": local_rank}
  return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@given(
  strategies.sampled_from(["slurm", "ompi", "ompi in slurm", "flags"]),
  strategies.integers(2, 4),
  strategies.integers(1, 3),
)
def test_each_gpu_of_a_node_is_used_once(launcher, local_count, share):
  gpu_count, ordinals = local_count * share, []
  first_id = 0 if launcher == "flags" else local_count
  for process_id in range(first_id, first_id + local_count):
    environment, arguments = {}, [COORDINATOR]
    if launcher == "slurm":
      environment = create_slurm_environment(process_id, local_count, gpu_count)
    elif launcher == "flags":
      arguments += [f"--num_processes={local_count}", f"--process_id={process_id}"]
    else:
      environment = create_open_mpi_environment(process_id, local_count)
    if launcher == "ompi in slurm":
      environment |= create_slurm_environment(1, 1, gpu_count)
    actual_id, visible = join_cluster(
      environment, *arguments, device_file_count=gpu_count
    )
    assert actual_id == process_id
    ordinals += map(int, visible.split(","))
  assert ordinals == list(range(gpu_count))


@pytest.mark.parametrize(
  ("tasks_per_node", "visible_count", "variables", "expected"),
  [
    (1, 4, {}, "0,1,2,3"),
    (4, 0, {}, "all"),
    (4, 1, {}, "all"),
    (2, 2, {"SLURM_GPUS_PER_TASK": "a100:2"}, "all"),
    (2, 2, {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=2"}, "all"),
    (2, 2, {"SLURM_GPUS_ON_NODE": "4"}, "all"),
    (2, 2, {"SLURM_GPUS_PER_TASK": "1"}, "1"),  # --gpu-bind=none
    (2, 4, {"SLURM_STEP_TASKS_PER_NODE": "1,2,1(x3)"}, "2,3"),
    (3, 4, {"JAX_LOCAL_DEVICE_IDS": "3"}, "3"),
  ],
)
def test_slurm_gpu_binding(tasks_per_node, visible_count, variables, expected):
  task_id = 2 * tasks_per_node - 1
  environment = create_slurm_environment(
    task_id, tasks_per_node, visible_count, **variables
  )
  assert join_cluster(environment) == (task_id, expected)


@pytest.mark.parametrize(
  ("environment", "message"),
  [
    (create_slurm_environment(1, 3, 4), "3 processes .* 4 visible GPUs"),
    (create_open_mpi_environment(1, 2), "give --coordinator"),
  ],
)
def test_an_unusable_launch_names_the_remedy(environment, message):
  with pytest.raises(InputError, match=message):
    join_cluster(environment)
