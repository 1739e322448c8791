"""Validation of array arguments: always their shapes, and values unless traced."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import numpy as np
from jaxtyping import Int

from pcjax.errors import InputError

MIN_POINTS = 32
MAX_POINTS = 32_768  # Neighbor searches are quadratic.


def is_traced(value: Any) -> bool:
  """Returns whether `value` is a tracer, of which only shape and dtype are known."""
  return isinstance(value, jax.core.Tracer)


def is_eager() -> bool:
  """Returns whether the caller is outside `jit`, `vmap` and other transformations."""
  trace_state = jax.extend.core.get_opaque_trace_state()
  with jax.core.eval_context():
    return trace_state == jax.extend.core.get_opaque_trace_state()


def require_eager() -> None:
  """Raises an `InputError` inside `jit`, `vmap`, `grad` or another transformation."""
  if not is_eager():
    raise InputError(
      "pcjax.run, score, evaluate and the other functions of many clouds compile their "
      "own programs, and cannot be traced. Call them outside jax.jit, vmap and grad, "
      "or transform the attack itself: jax.vmap(pcjax.attacks.pgd, (None, 0, 0, 0))."
    )


def convert_tensors(values: Any) -> Any:
  """Converts a PyTorch tensor of any device, or a list of tensors, to NumPy."""
  torch = sys.modules.get("torch")
  if torch and isinstance(values, list | tuple):
    return list(map(convert_tensors, values))
  if torch and isinstance(values, torch.Tensor):
    # NumPy has no bfloat16.
    return (values.float() if values.is_floating_point() else values).numpy(force=True)
  return values


def convert_like_input[T](outputs: T, clouds: Any) -> T:
  """Converts a pytree to tensors on the device of `clouds`, if they are PyTorch's."""
  torch = sys.modules.get("torch")
  first = clouds[0] if isinstance(clouds, list | tuple) and clouds else clouds
  if not torch or not isinstance(first, torch.Tensor) or not is_eager():
    return outputs

  def convert_array(array: Any) -> Any:
    tensor = torch.tensor(np.asarray(array), device=first.device)
    return tensor.long() if tensor.dtype == torch.int32 else tensor  # As losses expect.

  return jax.tree.map(convert_array, outputs)


def validate_float_array(values: Any, name: str) -> Any:
  """Returns `values`, which may be a PyTorch tensor, as a float32 array or tracer."""
  if is_traced(values):
    return values.astype(np.float32)
  try:
    with np.errstate(over="ignore"):
      return np.asarray(convert_tensors(values), np.float32)
  except (TypeError, ValueError):
    raise InputError(f"{name} must be a regular array of numbers.") from None


def validate_clouds(points: Any, *, batched: bool, name: str = "points") -> Any:
  """Returns `points` as float32 of shape [N, 3], or [B, N, 3] if `batched`."""
  points = validate_float_array(points, name)
  if points.ndim != 2 + batched or points.shape[-1] != 3:
    expected = "[B, N, 3]" if batched else "[N, 3]"
    raise InputError(f"{name} must have shape {expected}, not {list(points.shape)}.")
  if batched and not len(points):
    raise InputError(f"{name} contains no cloud.")
  if not MIN_POINTS <= points.shape[-2] <= MAX_POINTS:
    raise InputError(
      f"{name} has {points.shape[-2]:,} points per cloud, but pcjax takes from "
      f"{MIN_POINTS} to {MAX_POINTS:,}."
    )
  return points


def validate_point_count(count: Any) -> None:
  """Rejects a `num_points` outside the supported range."""
  if not isinstance(count, int | np.integer) or not MIN_POINTS <= count <= MAX_POINTS:
    raise InputError(
      f"num_points must be from {MIN_POINTS} to {MAX_POINTS:,}, not {count!r}."
    )


def require_finite(points: Any, name: str = "points") -> None:
  """Rejects NaN and infinity."""
  if not is_traced(points) and not np.isfinite(points).all():
    index = np.argwhere(~np.isfinite(points))[0, :-1].tolist()
    raise InputError(f"{name} has non-finite coordinates, the first at index {index}.")


def validate_labels(
  values: Any, shape: tuple[int, ...], num_classes: int | None, name: str = "label"
) -> Any:
  """Returns `values` as int32 class indices of `shape`. A column is flattened."""
  if not is_traced(values):
    values = np.asarray(convert_tensors(values))
  if values.shape not in (shape, (*shape, 1)):
    expected = f"one class index per cloud ({shape[0]})" if shape else "one class index"
    raise InputError(f"{name} must be {expected}, not of shape {list(values.shape)}.")
  if not np.issubdtype(values.dtype, np.integer):
    raise InputError(f"{name} must be of an integer type, not {values.dtype}.")
  if not is_traced(values):
    limit = num_classes or np.iinfo(np.int32).max
    invalid = values[(values < 0) | (values.astype(np.int64) >= limit)]
    if invalid.size:
      hint = f": the classes are 0 to {num_classes - 1}" if num_classes else ""
      raise InputError(f"{name} {invalid[0]} is out of range{hint}.")
  return values.reshape(shape).astype(np.int32)


def get_class_indices(
  names: Sequence[str], available: Sequence[str], *, owner: str, other: str
) -> Int[np.ndarray, " names"]:
  """Returns the index of each of `owner`'s `names` in `other`'s `available`."""
  missing = [name for name in names if name not in available]
  if missing:
    examples = ", ".join(map(repr, missing[:5])) + (", ..." if missing[5:] else "")
    raise InputError(f"The {owner} has classes that the {other} lacks: {examples}.")
  return np.array([available.index(name) for name in names], np.int32)
