"""The one validator for options of attacks and defenses, and for network settings.

An option's annotation declares the values that it accepts, and whether it is static.
`bool` and `Literal` are built in. Any other rule is an object with a method
`validate_option(name, value)`: the annotation itself, or its `Annotated` metadata.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import jax
import numpy as np

from pcjax import errors, validation
from pcjax.errors import InputError

_MAX_COUNT = 10**8  # Loop counters have 32 bits.
_MAX_FLOAT = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class NumberRule:
  """Accepts a number from `minimum` to `maximum`. Only a float may be a tracer.

  Attributes:
    description: The accepted values, as error messages name them.
    minimum: The smallest accepted value.
    maximum: The largest accepted value. A value beyond float32's range becomes None.
    integer: Whether the value must be an integer, which makes the option static.
    optional: Whether None is accepted.
  """

  description: str
  minimum: float = 0
  maximum: float = _MAX_FLOAT
  integer: bool = False
  optional: bool = False

  def validate_option(self, name: str, value: Any) -> Any:
    """Returns `value` as a Python number, None or a tracer."""
    if value is None and self.optional:
      return None
    if validation.is_traced(value) and value.ndim == 0:
      if self.integer:
        raise InputError(f"{name} is a static argument and cannot be traced.")
      return value
    value = _convert_scalar(value)
    has_valid_type = type(value) in ((int,) if self.integer else (int, float))
    if not has_valid_type or not self.minimum <= value <= self.maximum:
      shape = getattr(value, "shape", None)
      actual = repr(value) if shape is None else f"an array of shape {list(shape)}"
      raise InputError(f"{name} must be {self.description}, not {actual}.")
    return value if self.integer else None if value > _MAX_FLOAT else float(value)


_COUNT = NumberRule("an integer from 1 to 100,000,000", 1, _MAX_COUNT, integer=True)
_STEPS = NumberRule("an integer from 0 to 100,000,000", 0, _MAX_COUNT, integer=True)
_SCALAR = NumberRule("a finite number of at least 0")

Count = Annotated[int, _COUNT]
MaybeCount = Annotated[int | None, dataclasses.replace(_COUNT, optional=True)]
Steps = Annotated[int, _STEPS]
Scalar = Annotated[float | jax.Array, _SCALAR]
MaybeScalar = Annotated[
  float | jax.Array | None, dataclasses.replace(_SCALAR, optional=True)
]
Fraction = Annotated[float | jax.Array, NumberRule("a number from 0 to 1", maximum=1)]


def get_option_parameters(
  function: Callable[..., Any], skip: int = 4
) -> dict[str, inspect.Parameter]:
  """Returns the parameters after the first `skip`; by default, an attack's options."""
  parameters = list(inspect.signature(function).parameters.values())[skip:]
  return {parameter.name: parameter for parameter in parameters}


def resolve_options(
  function: Callable[..., Any], provided: Mapping[str, Any], skip: int = 4
) -> dict[str, Any]:
  """Returns every option of `function`, validated, with defaults for the missing."""
  declared = get_option_parameters(function, skip)
  named = {n: p for n, p in declared.items() if p.kind is not p.VAR_KEYWORD}
  if len(named) == len(declared):
    for name in sorted(provided.keys() - named.keys()):
      raise errors.make_unknown_name_error("option", name, named)
  resolved = {}
  for name, parameter in named.items():
    value = provided.get(name, parameter.default)
    if value is parameter.empty:
      raise InputError(f"This call needs the option {name!r}.")
    resolved[name] = validate_value(name, value, parameter.annotation)
  return resolved | {name: v for name, v in provided.items() if name not in named}


def validate_value(name: str, value: Any, annotation: Any) -> Any:
  """Returns `value` in its canonical form, or raises if `annotation` rejects it."""
  if hasattr(rule := get_rule(annotation), "validate_option"):
    return rule.validate_option(name, value)
  if annotation is bool and not isinstance(value := _convert_scalar(value), bool):
    raise InputError(f"{name} must be true or false, not {value!r}.")
  if typing.get_origin(annotation) is Literal:
    choices = typing.get_args(annotation)
    value = "none" if value is None and "none" in choices else value
    if value not in choices:
      raise errors.make_unknown_name_error(name, str(value), map(str, choices))
  return value


def get_rule(annotation: Any) -> Any:
  """Returns the metadata of an `Annotated` type, or else `annotation` itself."""
  return getattr(annotation, "__metadata__", [annotation])[0]


def is_static(parameter: inspect.Parameter) -> bool:
  """Whether the option sets a shape or a branch, so that changing it recompiles."""
  annotation = parameter.annotation
  is_switch = annotation is bool or typing.get_origin(annotation) is Literal
  rule = get_rule(annotation)
  return is_switch or any(getattr(rule, n, False) for n in ("integer", "is_static"))


def is_float_option(parameter: inspect.Parameter, value: Any) -> bool:
  """Whether a resolved option is a float, which may be traced."""
  is_number = isinstance(get_rule(parameter.annotation), NumberRule)
  return is_number and isinstance(value, float)


def _convert_scalar(value: Any) -> Any:
  is_array = isinstance(value, np.generic | np.ndarray | jax.Array)
  is_concrete = is_array and value.ndim == 0 and not validation.is_traced(value)
  return value.item() if is_concrete else value
