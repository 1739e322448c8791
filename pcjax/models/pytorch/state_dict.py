"""Converts a PyTorch state dict to the weights of a pcjax network."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from pcjax.errors import InputError
from pcjax.models import checkpoints
from pcjax.models.pytorch.key_maps import FAMILIES, ConfigAndKeys, KeyMap

_LEAF_NAMES = {
  "kernel": "weight",
  "scale": "weight",
  "bias": "bias",
  "mean": "running_mean",
  "var": "running_var",
}
# The prefixes that DataParallel and torch.compile add to keys, at any level.
_WRAPPERS = re.compile(r"(?<![^./])(?:module|_orig_mod)\.")
_WRAP_HINT = "For a network of another shape, use pcjax.wrap_torch."


class StateDict:
  """The tensors of the one network in a checkpoint, under their canonical keys.

  Args:
    tensors: The result of `checkpoint_reader`.
    prefix: The prefix of the network's keys. If given, other keys are ignored.
  """

  def __init__(self, tensors: Mapping[str, np.ndarray], prefix: str | None) -> None:
    unwrapped = {_WRAPPERS.sub("", key): key for key in tensors}
    self.architecture, root = _detect_architecture(list(unwrapped), prefix)
    self._original_keys = {
      k.removeprefix(root): v for k, v in unwrapped.items() if k.startswith(root)
    }
    self._tensors = {key: tensors[v] for key, v in self._original_keys.items()}
    # Other tensors in the same state dict may be layers that the user added.
    scope = root[: root.rfind("/") + 1] if prefix is None else root
    self._unused = {
      original
      for key, original in unwrapped.items()
      if key.startswith(scope)
      and "/" not in key.removeprefix(scope)
      and not key.endswith("num_batches_tracked")
      and tensors[original].ndim
    }

  def has_prefix(self, prefix: str) -> bool:
    return any(key.startswith(prefix) for key in self._tensors)

  def count_blocks(self, prefix_pattern: str) -> int:
    """Counts numbered blocks. `prefix_pattern` has `{}` for the block's index."""
    indices = range(len(self._tensors) + 1)
    return next(i for i in indices if not self.has_prefix(prefix_pattern.format(i)))

  def get_size(self, key: str, axis: int = 0) -> int:
    if key not in self._tensors:
      raise self._make_missing_key_error(key)
    shape = self._tensors[key].shape
    return shape[axis] if axis < len(shape) else 1

  def infer_config(self, settings: Mapping[str, Any]) -> ConfigAndKeys:
    """Returns the network's settings, with the given `settings`, and its key map."""
    family = FAMILIES[self.architecture]
    config, key_map = family.build_key_map(self)
    widths = [self.get_size(k, 1) for k in family.input_keys if k in self._tensors]
    if 6 in widths and not settings.get("coordinate_features"):
      config["normals"] = 1
    return {**config, **settings}, key_map

  def convert_weights(self, network: nnx.Module, key_map: KeyMap) -> checkpoints.Arrays:
    """Returns the arrays of `network`, which may be abstract, using every tensor."""
    arrays = {}
    for path, variable in nnx.to_flat_state(nnx.state(network)):
      name = checkpoints.format_key(path)
      keys, shape = _get_torch_keys(name, key_map), variable.get_value().shape
      arrays[name] = self._consume_tensor(keys, shape, path[-1] == "kernel")
    if self._unused:
      raise InputError(
        f"{self.architecture} has no layer for {min(self._unused)} "
        f"({len(self._unused)} unused keys). If it is not part of the network, pass "
        f"the network's prefix. {_WRAP_HINT}"
      )
    return arrays

  def _consume_tensor(
    self, keys: list[str], shape: tuple[int, ...], is_kernel: bool
  ) -> np.ndarray:
    present = [key for key in keys if key in self._tensors]
    if not present:
      raise self._make_missing_key_error(keys[0])
    self._unused -= {self._original_keys[key] for key in present}
    name, tensor = self._original_keys[present[0]], self._tensors[present[0]]
    expected = shape[::-1] if is_kernel else shape
    if _squeeze_shape(tensor.shape) != _squeeze_shape(expected):
      raise InputError(
        f"{name} has shape {list(tensor.shape)}, but {self.architecture} needs "
        f"{list(expected)}. {_WRAP_HINT}"
      )
    if not np.isfinite(tensor.astype(np.float32)).all():
      raise InputError(f"{name} has values that are not finite.")
    for alias in present[1:]:
      if not np.array_equal(tensor, self._tensors[alias]):
        raise InputError(
          f"{name} and {self._original_keys[alias]} differ, but they are one tensor in "
          f"{self.architecture}. {_WRAP_HINT}"
        )
    return tensor.reshape(expected).T if is_kernel else tensor.reshape(expected)

  def _make_missing_key_error(self, key: str) -> InputError:
    return InputError(
      f"The checkpoint is a {self.architecture}, but lacks {key}. It must contain a "
      f"complete network, not a backbone or a pre-training run. {_WRAP_HINT}"
    )


def _detect_architecture(keys: list[str], prefix: str | None) -> tuple[str, str]:
  """Returns the architecture and the prefix of its keys."""
  matches = {
    key.removesuffix(marker): architecture
    for architecture, family in FAMILIES.items()
    for marker in family.markers
    for key in keys
    if f"/{key}".endswith((f"/{marker}", f".{marker}"))
  }
  if not matches:
    examples = ", ".join(keys[:3])
    detail = f"Its first keys are {examples}." if keys else "It has no tensor."
    raise InputError(
      f"The checkpoint is none of {', '.join(FAMILIES)}. {detail} {_WRAP_HINT}"
    )
  choices = ", ".join(repr(root.rstrip("./")) for root in sorted(matches))
  if prefix is not None:
    dotted = _WRAPPERS.sub("", prefix.rstrip("./") + ".").replace("/", ".").lstrip(".")
    matches = {s: a for s, a in matches.items() if s.replace("/", ".") == dotted}
    if not matches:
      raise InputError(f"No network has the prefix {prefix!r}. Choices: {choices}.")
  if len(matches) > 1:
    raise InputError(f"The checkpoint has several networks. Give a prefix: {choices}.")
  [(root, architecture)] = matches.items()
  return architecture, root


def _get_torch_keys(name: str, key_map: KeyMap) -> list[str]:
  if name in key_map:
    return [key_map[name]]
  layer, _, leaf = name.rpartition(".")
  is_batch_norm = layer not in key_map
  pairs = key_map[layer.removesuffix(".norm") if is_batch_norm else layer].split("|")
  return [f"{pair.split('+')[is_batch_norm]}.{_LEAF_NAMES[leaf]}" for pair in pairs]


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
  return [length for length in shape if length != 1]
