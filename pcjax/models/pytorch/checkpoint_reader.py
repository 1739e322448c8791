"""Reads the tensors that `torch.save` wrote, without PyTorch or running code.

A pickle may name any function. Here the few that build tensors and mappings are
replaced by local equivalents, and every other name by `_StubObject`.
"""

import collections
import dataclasses
import io
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

import jax.numpy as jnp
import numpy as np

from pcjax import errors
from pcjax.errors import InputError

MAX_FILE_BYTES = 4 * 2**30
MAX_TENSOR_ENTRIES = 2**28

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_NESTING = 12
_DTYPES: dict[str, Any] = {
  "FloatStorage": "float32",
  "DoubleStorage": "float64",
  "HalfStorage": "float16",
  "BFloat16Storage": jnp.bfloat16,
  "LongStorage": "int64",
  "IntStorage": "int32",
  "ShortStorage": "int16",
  "CharStorage": "int8",
  "ByteStorage": "uint8",
  "BoolStorage": "bool",
}


class _StubObject:
  """Replaces an arbitrary pickled object, and keeps only its state and its items."""

  state: Any = None
  items: dict[Any, Any]

  def __new__(cls, *arguments: Any, **_: Any) -> Self:
    stub = super().__new__(cls)
    stub.items = dict(enumerate(arguments))  # Such as the fields of a named tuple.
    return stub

  def __setstate__(self, state: Any) -> None:
    self.state = state

  def __setitem__(self, key: Any, value: Any) -> None:
    self.items[key] = value

  def append(self, value: Any) -> None:
    self.items[len(self.items)] = value

  add = append

  def __call__(self, *_: Any) -> "_StubObject":
    return _StubObject()


@dataclasses.dataclass
class _Storage:
  dtype: np.dtype
  data: bytes = b""


@dataclasses.dataclass
class _Tensor:
  """A view of a storage, whose bytes follow the pickle."""

  storage: _Storage
  offset: int
  shape: tuple[int, ...]
  strides: tuple[int, ...]

  def to_numpy(self) -> np.ndarray:
    if math.prod(self.shape) > MAX_TENSOR_ENTRIES:
      raise ValueError(f"a tensor declares the shape {list(self.shape)}")
    data, dtype = self.storage.data, self.storage.dtype
    strides = [stride * dtype.itemsize for stride in self.strides]
    # NumPy checks that the view stays inside the buffer.
    return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
  def __init__(self, file: BinaryIO, storages: dict[str, _Storage]) -> None:
    super().__init__(file, encoding="latin1")
    self.storages = storages

  def find_class(self, module: str, name: str) -> Any:
    if module == "torch" and name in _DTYPES:
      return np.dtype(_DTYPES[name])
    if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
      return lambda *fields: _Tensor(*fields[:4])
    if module == "torch._utils" and name.startswith("_rebuild_parameter"):
      return lambda tensor, *_: tensor
    if (module, name) == ("collections", "OrderedDict"):
      return collections.OrderedDict
    return type("Stub", (_StubObject,), {})  # A new class, as a pickle can alter one.

  def persistent_load(self, identity: Any) -> Any:
    kind, dtype, key, *_ = identity
    if kind == "module":  # The legacy format's record of a class and its source.
      return dtype
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype("uint8")
    return self.storages.setdefault(key, _Storage(dtype))


def read_checkpoint(path: Path) -> dict[str, Any]:
  """Returns every tensor of a checkpoint file, by its path of keys."""
  with errors.wrap_read_errors(path):
    if path.stat().st_size > MAX_FILE_BYTES:
      raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB.")
    if path.suffix.lower() == ".npz":
      return dict(np.load(path))
    if path.suffix.lower() == ".safetensors":
      from safetensors.numpy import load_file

      return load_file(path)
    with path.open("rb") as file:
      is_zip = file.read(2) == b"PK"
      file.seek(0)
      return collect_tensors(_read_zip(file) if is_zip else _read_legacy(file))


def collect_tensors(contents: Any) -> dict[str, Any]:
  """Returns the tensors of a module, or of containers with keys joined by `/`."""
  return {key: _convert_to_numpy(t) for key, t in _iterate_tensors(contents, "", ())}


def _iterate_tensors(
  node: Any, path: str, ancestor_ids: tuple[int, ...]
) -> Iterator[Any]:
  if hasattr(node, "state_dict"):
    node = node.state_dict()
  if isinstance(node, _Tensor) or hasattr(node, "__array__"):
    yield path[:-1], node
  if len(ancestor_ids) > _MAX_NESTING or id(node) in ancestor_ids:
    return
  children: dict[Any, Any] = {}
  separator = "/"
  if isinstance(node, _StubObject):
    state = node.state if isinstance(node.state, dict) else {}
    if "_modules" in state:  # A module.
      for name in ("_parameters", "_buffers", "_modules"):
        children |= state.get(name, {})
      separator = "."
    else:
      children = state | node.items
  elif isinstance(node, Mapping):
    children = dict(node)
  elif isinstance(node, list | tuple):
    children = dict(enumerate(node))
  ancestor_ids += (id(node),)
  for key, child in children.items():
    yield from _iterate_tensors(child, f"{path}{key}{separator}", ancestor_ids)


def _convert_to_numpy(tensor: Any) -> np.ndarray:
  if isinstance(tensor, _Tensor):
    return tensor.to_numpy()
  if hasattr(tensor, "detach"):  # PyTorch's, on any device and of any precision.
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
  return np.asarray(tensor)


def _read_zip(file: BinaryIO) -> Any:
  storages: dict[str, _Storage] = {}
  with zipfile.ZipFile(file) as archive:
    if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
      raise ValueError(f"it unpacks to more than {MAX_FILE_BYTES // 2**30} GiB")
    root = archive.namelist()[0].split("/")[0]
    if f"{root}/data.pkl" not in archive.namelist():
      raise ValueError("it is a zip archive, but not from torch.save; unpack it first")
    contents = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")), storages).load()
    for key, storage in storages.items():
      storage.data = archive.read(f"{root}/data/{key}")
  return contents


def _read_legacy(file: BinaryIO) -> Any:
  """Reads the format before PyTorch 1.6: five pickles, then each storage's bytes."""
  storages: dict[str, _Storage] = {}
  if file.read(1) != b"\x80":
    raise ValueError("it is not from torch.save (a Git LFS pointer or a web page?)")
  file.seek(0)
  if _Unpickler(file, storages).load() != _LEGACY_MAGIC:
    raise ValueError("it is a pickle, but not from torch.save")
  _, _, contents, keys = (_Unpickler(file, storages).load() for _ in range(4))
  for storage in (storages[key] for key in keys):
    size = int.from_bytes(file.read(8), "little") * storage.dtype.itemsize
    storage.data = file.read(min(size, MAX_FILE_BYTES))
    if len(storage.data) < size:
      raise ValueError("it is truncated")
  return contents
