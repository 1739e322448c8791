"""A PyTorch module that maps clouds to clouds, as a JAX function."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pcjax.errors import InputError
from pcjax.models.external import outputs
from pcjax.models.external.cloud_function import Batch, Outputs
from pcjax.models.pytorch import bridge, invocation

_PROBE_COUNT = 4


def build_purifier(
  module: torch.nn.Module,
  num_points: int,
  channels_first: bool | None,
  batch_size: int | None,
  copy: bool,
) -> bridge.TorchFunction:
  """Probes `module`. See `pcjax.defenses.purified` for the arguments."""

  def create_function() -> _Purifier:
    function = _Purifier(invocation.prepare_module(module, make_copy=copy), batch_size)
    function.detect_all(num_points, channels_first)
    return function

  return bridge.run_on_worker(create_function)


class _Purifier(bridge.TorchFunction):
  """Computes clouds of a static size, by repeating the points of smaller ones."""

  description = "The purifier"

  def __init__(self, module: torch.nn.Module, batch_size: int | None) -> None:
    super().__init__(module, batch_size)
    self._output_sizes: dict[int, int] = {}  # By input size.

  def detect_all(self, num_points: int, channels_first: bool | None) -> None:
    """Probes the module."""
    self.detect_layout(num_points, channels_first, (3,))
    self._detect_output_size(num_points)
    self.detect_behavior(num_points)
    self.detect_gradient(num_points)

  def get_output_shape(self, num_points: int) -> tuple[int, ...]:
    if num_points not in self._output_sizes:
      self.run_on_worker(self._detect_output_size, num_points)
    return self._output_sizes[num_points], 3

  def compute_outputs(self, clouds: Batch) -> Outputs:
    # Autograd stays enabled, since a purifier may optimize its output.
    return bridge.to_numpy(self.compute_tensor(self.to_tensor(clouds)))

  def compute_tensor(self, clouds: bridge.Clouds) -> bridge.Clouds:
    results = self._split_clouds(self.call_module(clouds), len(clouds))
    sizes = [len(cloud) for cloud in results]
    size = self._output_sizes.get(clouds.shape[1], max(sizes))
    if min(sizes) == 0 or max(sizes) > size:
      raise InputError(
        f"The purifier returns {max(sizes) if min(sizes) else 0:,} points for a cloud, "
        f"but must return from 1 to {size:,}."
      )
    return torch.stack(
      [cloud[torch.arange(size, device=cloud.device) % len(cloud)] for cloud in results]
    )

  def _detect_output_size(self, num_points: int) -> None:
    probes = self.make_probes(num_points, *range(_PROBE_COUNT))
    probes[-1, :2] = np.eye(3)[:2]  # Outliers, which a filter would remove.
    sizes = {self.probe(cloud[None]).shape[1] for cloud in probes}
    if len(sizes) > 1:  # The size depends on the data. A filter may keep every point.
      sizes.add(num_points)
    self._output_sizes[num_points] = max(sizes)

  def _split_clouds(self, returned: Any, row_count: int) -> list[Tensor]:
    """Returns each cloud [M, 3] of a batch, of a list, or of concatenated clouds."""
    if hasattr(returned, "pos"):  # PyTorch Geometric's `Batch`.
      returned = returned.pos, returned.batch
    parts = list(outputs.split_outputs(returned).values())
    is_flat = self.layout in invocation.GRAPH_INPUTS
    if is_flat and parts and parts[0].ndim == 2:
      positions, *others = parts
      for batch in others:
        if batch.shape == positions.shape[:1] and not batch.is_floating_point():
          return [positions[batch == index] for index in range(row_count)]
      parts = [positions.unflatten(0, (row_count, -1))]
    batches = [list(part) for part in parts if part.ndim == 3]
    for clouds in itertools.chain(batches, [parts]):
      if self.layout == "channels_first":
        clouds = [cloud.t() for cloud in clouds if cloud.ndim == 2]
      if len(clouds) == row_count and all(c.shape[1:] == (3,) for c in clouds):
        return clouds
    shapes = [list(part.shape) for part in parts]
    raise InputError(
      "A purifier must return clouds in the layout of its input, but for a batch of "
      f"{row_count} it returns {shapes or type(returned).__name__}."
    )
