"""`load_onnx`: an ONNX file as a `Classifier`, run by onnxruntime."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcjax import errors
from pcjax.data import discovery
from pcjax.errors import InputError
from pcjax.models.classifier import Classifier
from pcjax.models.external.cloud_function import select_layouts
from pcjax.models.external.numpy_function import NumpyFunction
from pcjax.storage import manifest

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_DTYPES = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(double)": "f8"}
_LOG_FATAL_ONLY = 4  # Errors are raised as exceptions too.


def load_onnx(
  path: str | os.PathLike[str],
  *,
  num_classes: int | None = None,
  class_names: Sequence[str] | None = None,
  channels_first: bool | None = None,
  output: str | None = None,
  num_points: int | None = None,
  batch_size: int | None = None,
  **metadata: Any,
) -> Classifier:
  """Loads an ONNX file with one input, [B, N, 3] or [B, 3, N], or 6 channels.

  The result has no gradients. It requires the extra `pcjax[onnx]`.

  Args:
    path: The file. Its external data must be beside it.
    num_classes: As for `wrap_function`.
    class_names: The name of each class.
    channels_first: Whether it takes [B, 3, N] or [B, N, 3]; by default, both are tried.
    output: The name of the output with the scores or labels; by default as for
      `wrap_torch`.
    num_points: By default the file's N, or 1,024 if that is dynamic.
    batch_size: The maximum B. By default the file's B, or no limit if that is dynamic.
    **metadata: `name`, `access`, `normals`, `up_axis`, `normalization` and `draws`, as
      for `as_classifier`.
  """
  file = Path(path).expanduser()
  graph = _Graph(file)
  fixed_batch_size, *cloud_shape = graph.input_shape
  fixed_num_points = max(cloud_shape)
  if num_points is None:
    num_points = fixed_num_points if fixed_num_points > 6 else Classifier.num_points
  function = NumpyFunction(
    graph, num_classes, class_names, output, fixed_batch_size or batch_size
  )
  metadata = {"name": f"ONNX model {discovery.get_display_name(file)}", **metadata}
  channel_counts = [6] if metadata.get("normals") or 6 in cloud_shape else [3, 6]
  return function.build_classifier(
    num_points, select_layouts(channels_first), channel_counts, **metadata
  )


def is_onnx_path(source: str | os.PathLike[str]) -> bool:
  """Whether `source` has the suffix `.onnx`, and is not a checkpoint directory."""
  path = Path(source).expanduser()
  return path.suffix.lower() == ".onnx" and not path.is_dir()


class _Graph:
  """A function from a batch to the graph's outputs by name.

  Attributes:
    input_shape: The declared shape, with 0 for a dynamic axis.
    file_hashes: Of the graph and its weights, for the fingerprint of a job.
  """

  def __init__(self, file: Path) -> None:
    with errors.wrap_read_errors(file):
      self.file_hashes = list(map(manifest.hash_file, _list_model_files(file)))
      session = _create_session(file)
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 3 or inputs[0].type not in _DTYPES:
      found = ", ".join(f"{each.name}: {each.type} {each.shape}" for each in inputs)
      raise InputError(
        f"{file} must have one floating-point input, [B, N, 3] or [B, 3, N], but has "
        f"{found or 'none'}. Call it from a function, and use pcjax.wrap_function."
      )
    self.input_name, self.dtype = inputs[0].name, _DTYPES[inputs[0].type]
    self.input_shape = [
      size if isinstance(size, int) else 0 for size in inputs[0].shape
    ]
    self.output_names = [each.name for each in session.get_outputs()]
    self._runtime = {"session": session}  # Fingerprints skip private dictionaries.

  def __call__(self, batch: np.ndarray) -> dict[str, Any]:
    inputs = {self.input_name: batch.astype(self.dtype, copy=False)}
    outputs = self._runtime["session"].run(None, inputs)
    return dict(zip(self.output_names, outputs, strict=True))


def _create_session(file: Path) -> Any:
  try:
    import onnxruntime
  except ImportError:
    raise InputError(
      f"Reading {file} requires onnxruntime: pip install 'pcjax[onnx]'."
    ) from None
  onnxruntime.disable_telemetry_events()
  options = onnxruntime.SessionOptions()
  options.log_severity_level = _LOG_FATAL_ONLY
  # Idle threads would otherwise occupy the cores while JAX computes.
  options.add_session_config_entry("session.intra_op.allow_spinning", "0")
  available = onnxruntime.get_available_providers()
  providers = [name for name in _PROVIDERS if name in available]
  return onnxruntime.InferenceSession(file, options, providers)


def _list_model_files(file: Path) -> list[Path]:
  """Returns `file`, and the files beside it that it names as its external data."""
  contents = file.read_bytes()
  if b"location" not in contents:  # The key of an external tensor's file name.
    return [file]
  siblings = sorted(filter(Path.is_file, file.parent.iterdir()))
  return [file, *(each for each in siblings if os.fsencode(each.name) in contents)]
