"""A PyTorch module that returns class scores, as a `Classifier`."""

import contextlib
import functools
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from pcjax.models.classifier import Classifier
from pcjax.models.external import outputs
from pcjax.models.pytorch import bridge, invocation

Scores = Float[Tensor, "b classes"]

_PROBE_COUNT = 3
_MAX_LIVE_MODULES = 8


def build_classifier(
  module: torch.nn.Module,
  num_points: int,
  *,
  channels_first: bool | None = None,
  output: int | str | None = None,
  takes_normals: bool = False,
  batch_size: int | None = None,
  copy: bool = True,
) -> Classifier:
  """Returns `module` as a `Classifier`. See `pcjax.wrap_torch` for the arguments."""

  def create_function() -> _LogitFunction:
    prepared = invocation.prepare_module(module, make_copy=copy)
    function = _LogitFunction(prepared, output, batch_size)
    function.detect_all(num_points, channels_first, takes_normals)
    return function

  return _convert_to_classifier(bridge.run_on_worker(create_function))


def get_live_classifier(module: torch.nn.Module, num_points: int) -> Classifier:
  """Returns a `Classifier` that calls `module` itself, and reuses compiled programs."""
  entry = _get_cache_entry(module, num_points)

  def get_function() -> _LogitFunction:
    prepared = invocation.prepare_module(module, make_copy=False)
    if not entry or entry[0].module is not prepared or entry[0].has_changed(num_points):
      function = _LogitFunction(prepared, None, None)
      function.detect_all(num_points, None, False)
      entry[:] = [function]
    return entry[0]

  return _convert_to_classifier(bridge.run_on_worker(get_function))


@functools.lru_cache(_MAX_LIVE_MODULES)
def _get_cache_entry(
  module: torch.nn.Module, num_points: int
) -> list["_LogitFunction"]:
  return []


def _convert_to_classifier(function: "_LogitFunction") -> Classifier:
  name = f"PyTorch module {type(function.module).__name__}"
  return function.to_classifier(
    name, "gradients" if function.has_gradient else "scores"
  )


class _LogitFunction(bridge.TorchFunction):
  """Computes logits, also if the module returns probabilities or their logarithms."""

  def __init__(
    self, module: torch.nn.Module, output: int | str | None, batch_size: int | None
  ) -> None:
    super().__init__(module, batch_size)
    self.output, self.num_classes = output, 0
    self.ends_in_softmax = self.returns_probabilities = False

  def detect_all(
    self, num_points: int, channels_first: bool | None, takes_normals: bool
  ) -> None:
    """Probes the module. Normals are added only if it fails without them."""
    self.detect_layout(num_points, channels_first, (6,) if takes_normals else (3, 6))
    probes = [self.make_probes(num_points, index) for index in range(_PROBE_COUNT)]
    with _SoftmaxRecorder() as recorder:
      scores = list(map(self.probe, probes))
    self.num_classes = scores[0].shape[1]
    softmax_size = recorder.last_call and recorder.last_call[1].numel()
    self.ends_in_softmax = softmax_size == self.min_rows * self.num_classes
    self.returns_probabilities = all(map(outputs.are_probabilities, scores))
    self.detect_behavior(num_points)
    self.detect_gradient(num_points)

  def has_changed(self, num_points: int) -> bool:
    """Whether one call contradicts what was detected, as after replacing a layer."""
    try:
      uses_generators, scores = self.detect_randomness(num_points)
    except Exception:  # Probing again reports the cause.
      return True
    return (uses_generators, scores.size) != (self.uses_generators, self.num_classes)

  def compute_tensor(self, clouds: bridge.Clouds) -> Scores:
    recorder = _SoftmaxRecorder()
    with recorder if self.ends_in_softmax else contextlib.nullcontext():
      returned = self.call_module(clouds)
    parts = outputs.split_outputs(returned)
    scores = outputs.find_scores(parts, len(clouds), self.output)
    if not isinstance(scores, Tensor):
      raise outputs.make_output_error(
        "logits [B, C]", returned, len(clouds), self.output
      )
    if (logits := recorder.find_input(scores)) is not None:
      return logits
    if self.returns_probabilities:
      return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
    return scores


class _SoftmaxRecorder(torch.overrides.TorchFunctionMode):
  """Records the last softmax, whose input has a gradient even if it saturates."""

  names = ("softmax", "log_softmax")
  last_call: tuple[Tensor, Tensor] | None = None

  def __torch_function__(
    self, function: Any, types: Any, args: Any = (), kwargs: Any = None
  ) -> Any:
    result = function(*args, **(kwargs or {}))
    if args and getattr(function, "__name__", None) in self.names:
      self.last_call = args[0], result
    return result

  def find_input(self, scores: Scores) -> Scores | None:
    """Returns the softmax's input, if `scores` is its output or the exp of that."""
    if self.last_call is None or self.last_call[1].numel() != scores.numel():
      return None
    inputs, results = (tensor.reshape(scores.shape) for tensor in self.last_call)
    # A NaN in one cloud must not change the outputs of the others.
    is_match = (results == scores) | (results.exp() == scores) | scores.isnan()
    return inputs if is_match.all() else None
