"""`wrap_torch`: any PyTorch module as a `Classifier`."""

from typing import Any

from pcjax import validation
from pcjax.errors import InputError
from pcjax.models import adapters
from pcjax.models.classifier import Classifier
from pcjax.models.normal_inputs import NormalMode


def wrap_torch(
  module: Any,
  *,
  channels_first: bool | None = None,
  output: int | str | None = None,
  num_points: int = 1024,
  normals: NormalMode | None = None,
  batch_size: int | None = None,
  copy: bool = True,
  **metadata: Any,
) -> Classifier:
  """Wraps a `torch.nn.Module` that maps a batch of clouds to class scores.

  It runs in PyTorch, in evaluation mode, on its own device and on whole batches. Its
  random numbers are seeded from the caller's key. Probabilities and log-probabilities
  are converted back to logits.

  Args:
    module: Takes a dense batch, or PyTorch Geometric's `(pos, batch)` or `Batch`.
    channels_first: Whether it takes [B, 3, N] or [B, N, 3]; by default, both are tried.
    output: The index or key of the scores in a returned tuple or mapping. By default
      `logits`, or else the first of shape [B, C], unless a later one is narrower.
    num_points: The size of the clouds that it was trained on.
    normals: As for `as_classifier`. By default, the module receives normals as
      channels 3 to 5 only if it fails without them.
    batch_size: The maximum number of clouds in one call, and the default of `run`. If
      None, `run` passes 32, and a random module receives one cloud at a time.
    copy: Whether to run a copy. If false, each call uses the current weights of
      `module`, without recompilation.
    **metadata: `class_names`, `up_axis`, `normalization`, `draws` and `access`, as for
      `as_classifier`.
  """
  if not adapters.is_torch_module(module):
    actual = type(module).__name__
    raise InputError(f"wrap_torch takes a torch.nn.Module, not a {actual}.")
  from pcjax.models.pytorch import module_classifier  # PyTorch is optional.

  validation.validate_point_count(num_points)
  model = module_classifier.build_classifier(
    module,
    num_points,
    channels_first=channels_first,
    output=output,
    takes_normals=bool(normals),
    batch_size=batch_size,
    copy=copy,
  )
  model = adapters.as_classifier(
    model, num_points=num_points, normals=normals, **metadata
  )
  model.count_classes(num_points)
  return model
