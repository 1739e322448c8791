"""Times the PyTorch baselines, in eager mode and, on a GPU, compiled with bfloat16.

On a CPU, `torch.compile` is slower than eager mode.
"""

import dataclasses
import functools
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from experiments import torch_baseline, torch_scp
from experiments.common import timing
from pcjax.types import HostClouds, HostLabels

Weights = Mapping[str, np.ndarray]

_BATCH_SIZES = {"cpu": (1, 2, 4, 8), "cuda": (32, 128, 256)}
_COMPILED = "compiled_bfloat16"


def time_steps(
  weights: Weights,
  device: str,
  architecture: str,
  clouds: HostClouds,
  labels: HostLabels,
  steps: int,
) -> dict[str, dict[int, float]]:
  """Returns 3D-Adv's milliseconds per cloud and step, by variant and batch size.

  Each is the median of three runs, whose length is proportional to `steps`.
  """
  sizes = [size for size in _BATCH_SIZES[device] if size <= len(clouds)] or [1]
  variants = {"frozen_weights": sizes, "weight_gradients": sizes}
  variants |= {_COMPILED: sizes[-1:]} if device == "cuda" else {}
  network = torch_baseline.build_equivalent(architecture, weights).to(device)
  times: dict[str, dict[int, float]] = {variant: {} for variant in variants}
  for variant, sizes in variants.items():
    network.requires_grad_(variant == "weight_gradients")
    for size in sizes:
      batch = _copy_to_device(clouds[:size], labels[:size], device)
      run_steps = torch_baseline.prepare_steps(network, *batch, variant == _COMPILED)
      run_steps(1)  # Warm-up and compilation.
      count = max(1, steps // (20 if device == "cuda" else 12 * size))
      call = functools.partial(run_steps, count)
      seconds = statistics.median(timing.time_call(call)[1] for _ in range(3))
      times[variant][size] = 1e3 * seconds / (count * size)
  return times


def time_scp(
  weights: Weights,
  device: str,
  clouds: HostClouds,
  labels: HostLabels,
  settings: Mapping[str, Any],
) -> dict[str, tuple[HostClouds, float]]:
  """Returns the adversarial clouds and seconds of the device's faster variant, by name.

  A CPU takes one cloud per two threads, since a batch runs until its last cloud stops.
  """
  names = (field.name for field in dataclasses.fields(torch_scp.Options))
  options = torch_scp.Options(**{name: settings[name] for name in names})
  network = torch_baseline.build_equivalent("pointnet", weights).to(device)
  network.requires_grad_(False)
  cpu_size = max(1, torch.get_num_threads() // 2)
  size = cpu_size if device == "cpu" else _BATCH_SIZES[device][-1]
  tensors = _copy_to_device(clouds, labels, device)
  batches = list(zip(*(tensor.split(size) for tensor in tensors), strict=True))

  attack = torch_scp.Attack(network, compiled=device == "cuda")
  warm_up_options = dataclasses.replace(options, rounds=2, steps=1, candidates=1)
  for clean, classes in {len(batch[0]): batch for batch in batches}.values():
    attack.run(clean, classes, warm_up_options)  # It compiles for each batch size.

  def run_batches() -> HostClouds:
    torch.manual_seed(0)
    results = [attack.run(clean, classes, options) for clean, classes in batches]
    return torch.cat(results).cpu().numpy()

  variant = _COMPILED if attack.compiled else "frozen_weights"
  return {variant: timing.time_call(run_batches)}


def _copy_to_device(
  clouds: HostClouds, labels: HostLabels, device: str
) -> tuple[torch.Tensor, torch.Tensor]:
  return torch.tensor(clouds, device=device), torch.tensor(labels, device=device).long()
