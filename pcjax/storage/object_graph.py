"""Hashes the code and data that are reachable from a Python object.

Pickle-based hashes record a function or class by name, and so miss a change in it.
"""

import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pcjax.storage import manifest
from pcjax.storage.fingerprint import DIGEST_LENGTH, compute_digest

# Their code is identified by name. All other code is user code.
_FRAMEWORKS = {"pcjax", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "torch"}
_LIBRARIES = _FRAMEWORKS | sys.stdlib_module_names
_SCALAR_TYPES = (str, bytes, int, float, complex, type(None))


class GraphDigest(NamedTuple):
  """The hashes of an object graph.

  Attributes:
    values: Of the bytecode, arrays and other values.
    source_files: Of the files that define its user code; None without user code.
  """

  values: str
  source_files: str | None


def hash_object_graph(root: Any) -> GraphDigest:
  """Follows attributes, closures, and the globals and imports that user code names.

  The result is independent of memory addresses and of the directory of the code.
  """
  hasher, module_names = hashlib.sha256(), set[str]()
  visited: dict[int, tuple[int, Any]] = {}  # Keeps values alive, so ids stay unique.
  stack = [root]
  children: list[Any]
  while stack:
    value = stack.pop()
    if isinstance(value, _SCALAR_TYPES):
      label, children = repr(value), []
    elif id(value) in visited:
      label, children = f"reference {visited[id(value)][0]}", []
    else:
      if not isinstance(value, tuple):  # Python may or may not share equal tuples.
        visited[id(value)] = len(visited), value
      label, children = _expand_value(value)
      module_names.add(_get_module_name(value))
    hasher.update(f"{label!a} {len(children)}\n".encode())
    stack += children
  user_modules = set(filter(_is_user_module, module_names))
  files = {file for name in user_modules for file in _list_source_files(name)}
  file_hashes = np.array(sorted(map(manifest.hash_file, files)))
  source_digest = compute_digest(file_hashes) if user_modules else None
  return GraphDigest(hasher.hexdigest()[:DIGEST_LENGTH], source_digest)


def format_value(value: Any) -> str:
  """Returns `repr(value)` without memory addresses."""
  return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _expand_value(value: Any) -> tuple[str, list[Any]]:
  """Returns a label for `value`, and the objects that it refers to."""
  torch = sys.modules.get("torch")
  match value:
    case np.ndarray() if value.dtype.hasobject:
      return "array", [value.tolist()]
    case np.ndarray() | np.generic() | jax.Array():
      return compute_digest(value), []
    case dict() | types.MappingProxyType():
      return "mapping", [type(value), *value.items()]
    case list() | tuple():
      return "sequence", [type(value), *value]
    case set() | frozenset():
      return "set", sorted(value, key=format_value)
    case types.ModuleType():
      return value.__name__, []
    case types.CodeType():
      return "code", [value.co_code, value.co_consts, value.co_names]
    case types.FunctionType():
      return value.__qualname__, list(_list_function_references(value))
    case types.MethodType():
      return "method", [value.__func__, value.__self__]
    case functools.partial():
      return "partial", [value.func, value.args, value.keywords]
    case staticmethod() | classmethod():
      return "descriptor", [value.__func__]
    case property():
      return "property", [value.fget]
    case type() if _is_local_module(value.__module__):
      members = {k: v for k, v in vars(value).items() if _is_class_member(k, v)}
      return value.__qualname__, [members, value.__bases__]
    case type():
      return f"{value.__module__}.{value.__qualname__}", []
    case _ if torch and isinstance(value, torch.Tensor):
      tensor = value.detach().cpu().to_dense().contiguous()
      tensor = tensor.dequantize() if tensor.is_quantized else tensor
      contents = tensor.reshape(-1).view(torch.uint8).numpy()
      return f"{value.dtype}{list(value.shape)}", [contents]
    case _ if torch and isinstance(value, torch.nn.Module):
      activation_names = _list_forward_assignments(type(value))
      state = {k: v for k, v in vars(value).items() if k not in activation_names}
      is_scripted = isinstance(value, torch.jit.ScriptModule)
      return "module", [type(value), value.state_dict() if is_scripted else state]
  return _expand_instance(value)


def _expand_instance(value: Any) -> tuple[str, list[Any]]:
  package = _get_module_name(value).partition(".")[0]
  if callable(value) and "__wrapped__" in dir(value):
    return "wrapper", [type(value), value.__wrapped__]
  # The attributes of a logger or a thread pool reach unrelated, changing state.
  state = None if package in sys.stdlib_module_names else object.__getstate__(value)
  if package in ("types", "argparse"):  # Namespaces.
    state = getattr(value, "__dict__", None)
  if package == "pcjax" and isinstance(state, dict):
    state = {name: item for name, item in state.items() if not _is_cache(name, item)}
  return format_value(value) if state is None else "instance", [type(value), state]


def _list_forward_assignments(module_type: type) -> set[str]:
  """Returns the attributes that a torch module's `forward` assigns on each call."""
  functions = (vars(base).get("forward") for base in module_type.__mro__)
  return {
    instruction.argval
    for function in functions
    if isinstance(function, types.FunctionType)
    for instruction in dis.get_instructions(inspect.unwrap(function))
    if instruction.opname == "STORE_ATTR"
  }


def _is_cache(name: str, value: Any) -> bool:
  """Whether an attribute of a pcjax object changes with use, but no result does."""
  is_private_container = name.startswith("_") and isinstance(value, dict | set)
  return is_private_container or name.startswith("_pytree__")


def _list_function_references(function: types.FunctionType) -> Iterator[Any]:
  for cell in function.__closure__ or ():
    if cell != types.CellType():  # It is not empty.
      yield cell.cell_contents
  yield function.__defaults__, function.__kwdefaults__
  if not _is_local_module(_get_module_name(function)):
    return
  yield function.__code__
  code_objects = list(_list_code_objects(function.__code__))
  names = sorted({name for code in code_objects for name in code.co_names})
  yield from _list_named_values(function.__globals__, names, set())
  # A module that is imported inside the function is not among its globals.
  package = function.__globals__.get("__package__")
  imports = {
    name: sys.modules[qualified_name]
    for name in names
    for qualified_name in (name, f"{package}.{name}")
    if qualified_name in sys.modules and _is_user_module(qualified_name)
  }
  yield from _list_named_values(imports, names, set())
  for code in code_objects:
    yield from map(manifest.hash_file, _find_pending_imports(code))


def _list_named_values(
  namespace: dict[str, Any], names: list[str], visited_modules: set[str]
) -> Iterator[Any]:
  """Yields the values of `names` in `namespace`, and in the modules among them."""
  for name in names:
    if name in namespace and not name.startswith("__"):
      yield name, (value := namespace[name])
      if (
        isinstance(value, types.ModuleType)
        and value.__name__ not in visited_modules
        and _is_local_module(value.__name__)
      ):
        visited_modules.add(value.__name__)
        yield from _list_named_values(vars(value), names, visited_modules)


def _list_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
  yield code
  for constant in code.co_consts:
    if isinstance(constant, types.CodeType):
      yield from _list_code_objects(constant)


def _find_pending_imports(code: types.CodeType) -> Iterator[Path]:
  """Yields the files of the top-level user modules that `code` has yet to import."""
  for instruction in dis.get_instructions(code):
    if instruction.opname == "IMPORT_NAME":
      name = instruction.argval.partition(".")[0]
      if name and name not in sys.modules and _is_user_module(name):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).is_file():
          yield Path(spec.origin)


def _is_class_member(name: str, value: Any) -> bool:
  """Excludes what the interpreter and metaclasses add, such as `__firstlineno__`."""
  is_special = name.startswith(("__", "_abc_", "_pytree__"))
  return not is_special or isinstance(value, types.FunctionType)


def _get_module_name(value: Any) -> str:
  if isinstance(value, types.ModuleType):
    return value.__name__
  if isinstance(value, types.FunctionType):  # `functools.wraps` changes `__module__`.
    return value.__globals__.get("__name__", "__main__")
  return str((value if isinstance(value, type) else type(value)).__module__)


def _is_user_module(name: str) -> bool:
  return name == "__main__" or name.partition(".")[0] not in _LIBRARIES


def _is_local_module(name: str) -> bool:
  """Whether the module is user code that is not in an installed package."""
  file = getattr(sys.modules.get(name), "__file__", None) or ""
  is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
  return name == "__main__" or (_is_user_module(name) and not is_installed)


def _list_source_files(module_name: str) -> list[Path]:
  """Returns the file of a local module, or all files of an installed package."""
  if module_name == "__main__":  # The rest of a script is not a part of its model.
    return []
  package = sys.modules.get(module_name.partition(".")[0])
  if not _is_local_module(module_name) and hasattr(package, "__path__"):
    roots = map(Path, getattr(package, "__path__", ()))
    return [file for root in roots for file in root.rglob("*.py")]
  file = getattr(sys.modules.get(module_name), "__file__", None)
  return [Path(file)] if file and Path(file).is_file() else []
