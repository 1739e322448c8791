"""`wrap_function`: any Python function of a NumPy batch as a `Classifier`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from pcjax import validation
from pcjax.errors import InputError
from pcjax.models import adapters
from pcjax.models.classifier import Classifier
from pcjax.models.external import outputs
from pcjax.models.external.cloud_function import Batch, CloudFunction, Outputs
from pcjax.models.normal_inputs import NormalMode
from pcjax.options import MaybeCount, validate_value

_PROBE_COUNT = 3


def wrap_function(
  function: Callable[[np.ndarray], Any],
  *,
  num_classes: int | None = None,
  class_names: Sequence[str] | None = None,
  access: Literal["labels", "scores"] | None = None,
  output: int | str | None = None,
  num_points: int = 1024,
  batch_size: int | None = None,
  normals: NormalMode | None = None,
  **metadata: Any,
) -> Classifier:
  """Wraps any Python function from a float32 NumPy batch [B, N, 3] to scores or labels.

  The result has no gradients. A few calls on synthetic clouds detect what `function`
  returns, and whether it is random. Probabilities are converted to their logarithms.

  Args:
    function: Returns scores [B, C], or labels [B] as indices or as `class_names`.
    num_classes: Required if it returns labels and there are no `class_names`.
    class_names: The name of each class.
    access: `labels` hides the scores from attacks. By default, what `function` returns.
    output: The index or key of the result in a returned tuple or mapping.
    num_points: The size of the clouds that it was trained on.
    batch_size: The maximum B. By default there is none, except that a function that
      uses a global random generator receives one cloud at a time.
    normals: As for `as_classifier`. If set, the batches have shape [B, N, 6].
    **metadata: `name`, `up_axis`, `normalization` and `draws`, as for `as_classifier`.
  """
  if not callable(function):
    raise InputError(
      f"wrap_function takes a function, not a {type(function).__name__}."
    )
  if adapters.is_torch_module(function):
    raise InputError("Wrap a torch.nn.Module with pcjax.wrap_torch.")
  wrapper = NumpyFunction(function, num_classes, class_names, output, batch_size)
  metadata = {"name": adapters.get_name(function), **metadata}
  metadata |= {} if access is None else {"access": access}
  return wrapper.build_classifier(
    num_points, ["channels_last"], [6 if normals else 3], normals=normals, **metadata
  )


class NumpyFunction(CloudFunction):
  """Computes logits with a function that returns scores or labels."""

  def __init__(
    self,
    function: Callable[[np.ndarray], Any],
    num_classes: int | None,
    class_names: Sequence[str] | None,
    output: int | str | None,
    batch_size: int | None,
  ) -> None:
    super().__init__(batch_size)
    self.function, self.output = function, output
    self.class_names = adapters.validate_class_names(class_names)
    self.num_classes = validate_value("num_classes", num_classes, MaybeCount)
    self.num_classes = self.num_classes or len(self.class_names or ())
    self.returns_labels = self.returns_probabilities = False

  def build_classifier(
    self,
    num_points: int,
    layouts: Sequence[str],
    channel_counts: Sequence[int],
    **metadata: Any,
  ) -> Classifier:
    """Probes the function, and returns it with the `metadata` of `as_classifier`."""
    validation.validate_point_count(num_points)
    self.run_on_worker(self.detect_input, num_points, layouts, channel_counts)
    self.run_on_worker(self.detect_behavior, num_points)
    probes = [self.make_probes(num_points, index) for index in range(_PROBE_COUNT)]
    self.returns_probabilities = not self.returns_labels and all(
      outputs.are_probabilities(self.run_on_worker(self.probe, each)) for each in probes
    )
    access: Any = "labels" if self.returns_labels else "scores"
    model = adapters.as_classifier(
      self.to_classifier(metadata["name"], access),
      class_names=self.class_names,
      num_points=num_points,
      **metadata,
    )
    count = model.count_classes(num_points)
    if self.num_classes not in (0, count):
      raise InputError(
        f"num_classes is {self.num_classes}, but there are {count} scores."
      )
    return model

  def compute_outputs(self, clouds: Batch) -> Outputs:
    batch = clouds.mT if self.layout == "channels_first" else clouds
    returned = _convert_to_arrays(self.function(np.ascontiguousarray(batch)))
    parts = outputs.split_outputs(returned)
    scores = outputs.find_scores(parts, len(clouds), self.output)
    self.returns_labels = scores is None
    if scores is not None:
      scores = scores.astype(np.float32)
      if self.returns_probabilities:
        return np.log(np.maximum(scores, np.finfo(np.float32).tiny))
      return scores
    for key, part in parts.items():
      if self.output in (None, key) and part.size == len(clouds):
        return self._encode_labels(part.reshape(-1))
    expected = "scores [B, C] or labels [B]"
    raise outputs.make_output_error(expected, returned, len(clouds), self.output)

  def _encode_labels(self, labels: np.ndarray) -> Outputs:
    """Returns one-hot logits."""
    if labels.dtype.kind == "f" and (labels % 1 != 0).any():
      raise InputError(
        f"The model returns one number per cloud, such as {labels[0]:g}, which is not "
        "a class index. Return a score for each class, also if there are only two."
      )
    if labels.dtype.kind not in "biuf":
      if not self.class_names:
        raise InputError("The model returns names, so class_names must be given.")
      names = list(map(str, labels))
      labels = validation.get_class_indices(
        names, self.class_names, owner="model", other="argument class_names"
      )
    if not self.num_classes:
      raise InputError("The model returns labels, so num_classes must be given.")
    indices = validation.validate_labels(
      labels.astype(np.int64), labels.shape, self.num_classes, "The model's label"
    )
    return (indices[:, None] == np.arange(self.num_classes)).astype(np.float32)


def _convert_to_arrays(returned: Any) -> Any:
  """Converts a result, or each part of a tuple or mapping. A list is one array."""
  if isinstance(returned, Mapping):
    return {key: _convert_to_arrays(part) for key, part in returned.items()}
  if isinstance(returned, tuple):
    return tuple(map(_convert_to_arrays, returned))
  if isinstance(returned, list) and all(np.ndim(part) > 1 for part in returned[:1]):
    return _convert_to_arrays(tuple(returned))  # As from onnxruntime's `run`.
  return None if returned is None else np.asarray(validation.convert_tensors(returned))
