"""Calls a module on a batch of clouds, in the layout that its `forward` takes."""

import contextlib
import copy
import inspect
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from pcjax.models.external.cloud_function import summarize_exception

# PyTorch Geometric's layouts, in which the clouds of a batch are concatenated.
GRAPH_INPUTS = {"flat": "(pos, batch)", "data": "a Batch with pos"}


def takes_batch_vector(module: nn.Module) -> bool:
  """Whether `forward` has a parameter `batch` after its first one."""
  return "batch" in list(_get_parameters(module))[1:]


def may_take_data(module: nn.Module) -> bool:
  """Whether `module` may take PyTorch Geometric's `Batch`."""
  return "torch_geometric" in sys.modules and len(_get_parameters(module)) > 0


def call_module(module: nn.Module, clouds: Float[Tensor, "b n c"], layout: str) -> Any:
  """Returns the result of `module`, which may modify `clouds` in place."""
  if layout == "channels_first":
    return module(clouds.mT.contiguous())
  if layout == "channels_last":
    return module(clouds)
  rows = clouds.flatten(0, 1)
  positions = rows[:, :3].contiguous()
  normals = rows[:, 3:] if rows.shape[1] > 3 else None
  if layout == "data":
    from torch_geometric.data import Batch, Data

    fields = {"pos": positions, "x": normals, "normal": normals}
    size = clouds.shape[1]
    return module(
      Batch.from_data_list(
        [
          Data(**{n: x[i : i + size] for n, x in fields.items() if x is not None})
          for i in range(0, len(rows), size)
        ]
      )
    )
  indices = torch.arange(len(clouds), device=clouds.device)
  batch = indices.repeat_interleave(clouds.shape[1])
  if {"x", "pos"} <= _get_parameters(module).keys():
    return module(x=normals, pos=positions, batch=batch)
  return module(rows, batch=batch)


@contextlib.contextmanager
def use_evaluation_mode(module: nn.Module) -> Iterator[None]:
  """Puts `module` in evaluation mode, and then restores each submodule's own mode."""
  modes = {submodule: submodule.training for submodule in module.modules()}
  if not any(modes.values()):
    yield
    return
  module.eval()
  try:
    yield
  finally:
    module.train(modes[module])  # A subclass may override it.
    for submodule, is_training in modes.items():
      if submodule.training != is_training:
        submodule.training = is_training


def prepare_module(module: nn.Module, *, make_copy: bool) -> nn.Module:
  """Returns the module to call: itself, or a frozen copy in evaluation mode."""
  if isinstance(module, nn.parallel.DistributedDataParallel):
    module = module.module  # Its own forward pass would wait for the other processes.
  # Autograd cannot use weights that were created under `torch.inference_mode()`.
  if not make_copy and not any(map(Tensor.is_inference, module.parameters())):
    return module
  try:
    with _DetachOnCopy():
      frozen = copy.deepcopy(module)
  except Exception as error:  # An attribute, such as a lock, may raise any type.
    warnings.warn(
      f"The module cannot be copied ({summarize_exception(error)}), so it is called "
      "directly, as with copy=False.",
      stacklevel=1,
    )
    return module
  for weight in frozen.parameters():
    weight.requires_grad_(False)
  return frozen.eval()


class _DetachOnCopy(torch.overrides.TorchFunctionMode):
  """Lets `deepcopy` copy stored activations, which it rejects if they have a graph."""

  def __torch_function__(
    self, function: Any, types: Any, args: Any = (), kwargs: Any = None
  ) -> Any:
    if function is Tensor.__deepcopy__ and not args[0].is_leaf:
      return args[0].detach().clone()
    return function(*args, **(kwargs or {}))


def _get_parameters(module: nn.Module) -> dict[str, inspect.Parameter]:
  module = getattr(module, "_orig_mod", module)  # The argument of `torch.compile`.
  try:
    return dict(inspect.signature(module.forward).parameters)
  except (AttributeError, ValueError):  # TorchScript's methods have no signature.
    return {}
