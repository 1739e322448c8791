"""Finds the class scores among a model's outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from pcjax.errors import InputError


def split_outputs(returned: Any) -> dict[Any, Any]:
  """Returns the arrays of a tuple or mapping by key. Any other array has the key 0."""
  if isinstance(returned, Mapping):
    parts = dict(returned)
  elif isinstance(returned, tuple | list):
    parts = dict(enumerate(returned))
  else:
    parts = {0: returned}
  if hasattr(returned, "logits"):
    parts = {"logits": returned.logits} | parts
  return {key: part for key, part in parts.items() if hasattr(part, "shape")}


def find_scores(
  parts: Mapping[Any, Any], row_count: int, output: int | str | None
) -> Any | None:
  """Returns the part with a score per class for each of `row_count` clouds, if any."""
  shapes = {key: list(part.shape) for key, part in parts.items()}
  batch_shapes = ([1], []) if row_count == 1 else ([row_count],)
  widths = {
    key: shape[-1]
    for key, shape in shapes.items()
    if shape and shape[:-1] in batch_shapes and shape[-1] > 1
  }
  if output is None and "logits" in widths:
    output = "logits"
  elif output is None and widths:
    output = next(iter(widths))
    if widths[output] > min(widths.values()):  # Features may come before the logits.
      raise InputError(
        f"The model returns {shapes}: select the logits by passing output=."
      )
  return parts[output].reshape(row_count, -1) if output in widths else None


def make_output_error(
  expected: str, returned: Any, row_count: int, output: int | str | None = None
) -> InputError:
  """Returns the error for a model that `returned` no output of the `expected` form."""
  shapes = {key: list(part.shape) for key, part in split_outputs(returned).items()}
  suffix = "" if output is None else f" as output {output!r}"
  return InputError(
    f"The model must return {expected}{suffix}, but for a batch of {row_count} it "
    f"returns {shapes or type(returned).__name__}."
  )


def are_probabilities(scores: Float[np.ndarray, "b classes"]) -> bool:
  """Whether every row is non-negative and sums to 1."""
  return bool((scores >= 0).all() and (np.abs(scores.sum(-1) - 1) < 1e-2).all())
