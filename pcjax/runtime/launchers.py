"""Starts `jax.distributed` under Slurm, Open MPI or by hand, and assigns the GPUs."""

import glob
import os
import re
from typing import NamedTuple

import jax

from pcjax.errors import InputError

_LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
_VISIBLE_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Launch(NamedTuple):
  """The position of this process in a job, as its launcher reports it.

  Attributes:
    launcher: `slurm` or `ompi`.
    process_count: The number of processes of the job.
    process_id: The index of this one among them.
    local_count: The number of processes on this node.
    local_id: The index of this one among those.
  """

  launcher: str
  process_count: int
  process_id: int
  local_count: int
  local_id: int


def detect_launch() -> Launch | None:
  """Returns the `Launch` if `mpirun` or `srun` started several processes."""
  # Open MPI comes first: inside an allocation, Slurm's variables describe its daemons.
  if "OMPI_COMM_WORLD_SIZE" in os.environ:
    size, rank, local_id = (
      _get_integer(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK", "LOCAL_RANK")
    )
    local_count = _get_integer("OMPI_COMM_WORLD_LOCAL_SIZE", local_id + 1)
    return Launch("ompi", size, rank, local_count, local_id) if size > 1 else None
  # Unlike SLURM_NTASKS, this is unset in a batch script that runs the command once.
  if (task_count := _get_integer("SLURM_STEP_NUM_TASKS")) > 1:
    task_id, local_id = _get_integer("SLURM_PROCID"), _get_integer("SLURM_LOCALID")
    local_count = _count_slurm_tasks_on_node() or local_id + 1
    return Launch("slurm", task_count, task_id, local_count, local_id)
  return None


def initialize_distributed(
  coordinator: str | None = None,
  num_processes: int | None = None,
  process_id: int | None = None,
) -> None:
  """Calls `jax.distributed.initialize`, and gives each visible GPU to one process.

  Args:
    coordinator: HOST:PORT of process 0. Optional under `srun`.
    num_processes: The number of processes. Optional under `srun` and `mpirun`.
    process_id: The index of this process. Optional under `srun` and `mpirun`.
  """
  launch = detect_launch()
  coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
  if launch:
    num_processes = num_processes or launch.process_count
    process_id = launch.process_id if process_id is None else process_id
  if num_processes is None or process_id is None or not (coordinator or launch):
    raise InputError("Give all of --coordinator, --num_processes and --process_id.")
  if not coordinator and launch and launch.launcher == "ompi":
    raise InputError(
      "Under mpirun, give --coordinator=HOST:PORT with the host of rank 0, or "
      "--num_processes=1 to run the ranks independently."
    )
  if process_id >= num_processes:
    raise InputError(f"--process_id must be below {num_processes}, not {process_id}.")
  if coordinator and not coordinator.rpartition(":")[2].isdigit():
    raise InputError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")
  is_loopback = (coordinator or "").startswith(_LOOPBACK_PREFIXES)
  # An empty list keeps all devices. With None, JAX would take the local rank's alone.
  device_ids: list[int] | None = []
  if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
    device_ids = None
  elif launch:
    device_ids = _select_gpus(launch.local_id, launch.local_count)
  elif is_loopback and _get_visible_gpus() is None:
    device_ids = _select_gpus(process_id, num_processes)
  jax.distributed.initialize(
    coordinator,
    num_processes,
    process_id,
    local_device_ids=device_ids,
    cluster_detection_method="deactivate" if coordinator else "slurm",
    # JAX would listen on every interface, even for processes of this machine alone.
    coordinator_bind_address=coordinator if is_loopback else None,
  )


def _select_gpus(local_id: int, local_count: int) -> list[int]:
  """Returns this process's share of the visible GPU ordinals, or [] for all of them."""
  visible = _get_visible_gpus()
  gpu_count = len(glob.glob("/dev/nvidia[0-9]*") if visible is None else visible)
  if gpu_count <= 1 or jax.config.jax_platforms == "cpu" or _is_task_bound(gpu_count):
    return []
  gpus_per_process, remainder = divmod(gpu_count, local_count)
  if remainder:
    raise InputError(
      f"{local_count} processes on this node cannot share its {gpu_count} visible GPUs "
      "equally. Start one process per GPU or per node, or set JAX_LOCAL_DEVICE_IDS."
    )
  return list(range(local_id * gpus_per_process, (local_id + 1) * gpus_per_process))


def _get_visible_gpus() -> list[str] | None:
  """Returns the GPUs that the environment lists, or None if it does not limit them."""
  for name in filter(os.environ.__contains__, _VISIBLE_GPU_VARIABLES):
    return list(filter(None, os.environ[name].split(",")))
  return None


def _is_task_bound(gpu_count: int) -> bool:
  """Returns whether Slurm shows this task only its own `gpu_count` GPUs."""
  if "OMPI_COMM_WORLD_SIZE" in os.environ:
    return False
  resources = os.environ.get("SLURM_TRES_PER_TASK", "")
  per_task = re.findall(r"gpu[^,]*[:=](\d+)", resources)
  per_task.append(os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2])
  return str(gpu_count) in per_task or gpu_count < _get_integer("SLURM_GPUS_ON_NODE")


def _count_slurm_tasks_on_node() -> int | None:
  """Returns this node's entry of SLURM_STEP_TASKS_PER_NODE, such as `4(x2),2`."""
  groups = re.findall(
    r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
  )
  counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
  return counts[_get_integer("SLURM_NODEID")] if counts else None


def _get_integer(variable: str, default: int = 0) -> int:
  return int(os.environ.get(variable, default))
