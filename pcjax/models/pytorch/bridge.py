"""Any PyTorch module as a differentiable JAX function, with batches under `vmap`.

PyTorch itself runs the module, through a callback. A translation to JAX, as by torchax,
cannot follow compiled extensions or shapes that depend on the data.
"""

import concurrent.futures
import dataclasses
import itertools
import warnings
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from pcjax.models.external import cloud_function, seeding
from pcjax.models.external.cloud_function import (
  Batch,
  CallError,
  CloudFunction,
  Outputs,
  Seeds,
)
from pcjax.models.pytorch import invocation
from pcjax.runtime.host_functions import RowKey, get_row_keys

Clouds = Float[Tensor, "b n channels"]

# An objective may call a model several times before its backward pass.
_MAX_PENDING_BATCHES = 4
# All modules share it, since each further thread would start its own OpenMP team.
_WORKER = concurrent.futures.ThreadPoolExecutor(1, "pcjax-torch")


@dataclasses.dataclass
class _Graph:
  """A forward pass that is kept for its backward passes."""

  row_indices: dict[RowKey, int]
  clouds: Clouds
  outputs: Tensor
  is_used: bool = False


class TorchFunction(CloudFunction):
  """Runs a module in evaluation mode, on its own device and in its own dtype."""

  description = "The module"

  def __init__(self, module: torch.nn.Module, batch_size: int | None) -> None:
    super().__init__(batch_size, _WORKER)
    self.module = module
    self._graphs: dict[int, _Graph] = {}  # By their `id`, from oldest to newest.

  def compute_tensor(self, clouds: Clouds) -> Tensor:
    """Returns one output per cloud. Subclasses compute it with `call_module`."""
    raise NotImplementedError

  def call_module(self, clouds: Clouds) -> Any:
    """Returns the module's raw result."""
    device_index = clouds.device.index if clouds.is_cuda else -1  # -1 has no effect.
    with torch.cuda.device(device_index), invocation.use_evaluation_mode(self.module):
      return invocation.call_module(self.module, clouds, self.layout)

  def detect_layout(
    self, num_points: int, channels_first: bool | None, channel_counts: tuple[int, ...]
  ) -> None:
    """Tries the dense layouts and PyTorch Geometric's."""
    layouts = cloud_function.select_layouts(channels_first)
    # A graph network's `x` need not be normals, so those are never assumed.
    if channels_first is None and invocation.takes_batch_vector(self.module):
      return self.detect_input(num_points, ["flat"], channel_counts[:1])
    try:
      self.detect_input(num_points, layouts, channel_counts)
    except CallError as error:
      if channels_first is not None or not invocation.may_take_data(self.module):
        raise
      try:
        self.detect_input(num_points, ["data"], channel_counts[:1])
      except CallError as data_error:
        raise CallError(f"{error} {data_error}") from error

  def detect_gradient(self, num_points: int) -> None:
    """Sets `has_gradient`, which a module lacks if it detaches or uses NumPy."""
    clouds = self.to_tensor(self.make_probes(num_points, 0)).requires_grad_()
    try:
      with seeding.seed_generators(0):
        total = self.compute_tensor(self.pad_batch(clouds)).sum()
      self.has_gradient = total.requires_grad and (
        torch.autograd.grad(total, clouds, allow_unused=True)[0] is not None
      )
    except Exception as error:  # User code may raise any type.
      cause = cloud_function.summarize_exception(error)
      warnings.warn(f"{self.description} has no gradient ({cause}).", stacklevel=1)

  def describe_batch(self, clouds: Batch) -> str:
    if self.layout not in invocation.GRAPH_INPUTS:
      return super().describe_batch(clouds)
    return f"{invocation.GRAPH_INPUTS[self.layout]} of {clouds[..., 0].size:,} points"

  def compute_outputs(self, clouds: Batch) -> Outputs:
    self._drop_used_graphs()
    with torch.no_grad():
      return to_numpy(self.compute_tensor(self.to_tensor(clouds)))

  def record_forward(self, clouds: Batch, seeds: Seeds) -> Outputs:
    """Returns the outputs, and keeps their graphs for `run_backward`."""
    self._drop_used_graphs()
    return np.concatenate(
      [
        to_numpy(self._record_graph(clouds[rows], seeds[rows]).outputs)
        for rows in self.split_rows(len(clouds))
      ]
    )

  def run_backward(self, clouds: Batch, seeds: Seeds, cotangents: Outputs) -> Batch:
    """Returns the gradient of each cloud's output times its cotangent."""
    gradients = np.empty(clouds.shape, np.float32)
    pending = dict(enumerate(get_row_keys(clouds, seeds)))

    def backpropagate(graph: _Graph) -> None:
      # A Jacobian repeats a cloud with other cotangents, which takes several passes.
      while matches := {
        graph.row_indices[key]: index
        for index, key in pending.items()
        if key in graph.row_indices
      }:
        graph_rows, rows = list(matches), list(matches.values())
        weights = np.zeros(graph.outputs.shape, np.float32)
        weights[graph_rows] = cotangents[rows]
        [gradient] = torch.autograd.grad(
          graph.outputs,
          graph.clouds,
          torch.from_numpy(weights).to(graph.outputs),
          retain_graph=True,
        )
        gradients[rows], graph.is_used = to_numpy(gradient)[graph_rows], True
        for index in rows:
          del pending[index]

    for graph in reversed(list(self._graphs.values())):
      backpropagate(graph)
    while pending:  # Their graphs were dropped, or their outputs came from the cache.
      self._drop_used_graphs()
      distinct = list({key: index for index, key in pending.items()}.values())
      rows = distinct[: self.max_rows]
      backpropagate(self._record_graph(clouds[rows], seeds[rows]))
    return gradients

  def release_memory(self) -> None:
    self._graphs = {}

  def _record_graph(self, clouds: Batch, seeds: Seeds) -> _Graph:
    inputs = self.to_tensor(clouds).requires_grad_()
    with self.seed_call(seeds):
      outputs = self.compute_tensor(self.pad_batch(inputs))[: len(clouds)]
    row_indices = {key: index for index, key in enumerate(get_row_keys(clouds, seeds))}
    graph = _Graph(row_indices, inputs, outputs)
    graphs = [*self._graphs.values(), graph]
    max_rows = max(_MAX_PENDING_BATCHES * self.batch_size, len(clouds))
    while sum(len(each.clouds) for each in graphs) > max_rows:
      del graphs[0]
    self._graphs = {id(each): each for each in graphs}
    return graph

  def _drop_used_graphs(self) -> None:
    self._graphs = {key: each for key, each in self._graphs.items() if not each.is_used}

  def to_tensor(self, clouds: Batch) -> Clouds:
    """Returns a copy with the device and dtype that the module has now."""
    weights = itertools.chain(self.module.parameters(), self.module.buffers())
    reference = next(filter(Tensor.is_floating_point, weights), None)
    if reference is None:
      return torch.tensor(clouds, dtype=torch.float32)
    return torch.tensor(clouds, dtype=reference.dtype, device=reference.device)


def run_on_worker(function: Any, *args: Any) -> Any:
  """Returns `function(*args)`, outside the caller's `no_grad` or `inference_mode`."""
  return _WORKER.submit(function, *args).result()


def to_numpy(tensor: Tensor) -> np.ndarray:
  return tensor.detach().to("cpu", torch.float32).numpy()
