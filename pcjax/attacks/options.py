"""The annotations for an attack's options, including those of `pcjax.options`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax

from pcjax import validation
from pcjax.errors import InputError
from pcjax.models import adapters, zoo
from pcjax.options import (
  Count,
  Fraction,
  MaybeCount,
  MaybeScalar,
  NumberRule,
  Scalar,
  Steps,
  get_option_parameters,
  get_rule,
)

__all__ = [
  "Autoencoder",
  "Budget",
  "Clouds",
  "Count",
  "Fraction",
  "MaybeCount",
  "MaybeScalar",
  "Normals",
  "ProbeCount",
  "QueriesPerStep",
  "Scalar",
  "Steps",
  "Surrogate",
  "Target",
]


@dataclasses.dataclass(frozen=True)
class _PerCloudRule:
  """An array that belongs to one cloud, so that `run` takes a stack of them."""

  rank: int
  has_row_per_point: bool

  def validate_shape(self, name: str, value: Any, points_shape: tuple[int, ...]) -> Any:
    value = validation.validate_float_array(value, name)
    *batch, point_count, _ = points_shape
    shape = list(value.shape)
    if (
      len(shape) != len(batch) + self.rank
      or shape[: len(batch)] != batch
      or shape[-1] != 3
      or 0 in shape
      or (self.has_row_per_point and shape[-2] != point_count)
    ):
      axes = [point_count] if self.has_row_per_point else ["G", "M"]
      expected = ", ".join(map(str, [*batch, *axes, 3]))
      raise InputError(f"{name} must have shape [{expected}], not {shape}.")
    validation.require_finite(value, name)
    return value


class _AutoencoderRule:
  """An object with `encode` and `decode`. None selects the bundled autoencoder."""

  def validate_option(self, name: str, value: Any) -> Any:
    value = _load_bundled_autoencoder() if value is None else value
    if not all(callable(getattr(value, part, None)) for part in ("encode", "decode")):
      raise InputError(f"{name} must be a network, as from pcjax.load_autoencoder().")
    return value


class _SurrogateRule:
  """A model with gradients, which is converted to a `Classifier`."""

  def validate_option(self, name: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
      raise InputError(
        f'{name} must be a model, such as pcjax.load_model("dgcnn"), not {value!r}.'
      )
    surrogate = adapters.coerce_model(value, None)
    if surrogate.access != "gradients":
      raise InputError(f"{name} needs gradients, but offers only {surrogate.access}.")
    return surrogate


def _make_batch_rule(minimum: int) -> NumberRule:
  description = f"an integer from {minimum} to {_MAX_QUERIES_PER_STEP:,}"
  return NumberRule(description, minimum, _MAX_QUERIES_PER_STEP, integer=True)


_MAX_QUERIES_PER_STEP = 1024
_BUDGET = NumberRule("a number of at least 0, or None", 0, math.inf, optional=True)

Budget = Annotated[float | jax.Array | None, _BUDGET]
Target = int | jax.Array | None
Normals = Annotated[jax.Array | None, _PerCloudRule(2, has_row_per_point=True)]
Clouds = Annotated[jax.Array | None, _PerCloudRule(3, has_row_per_point=False)]
Autoencoder = Annotated[Any, _AutoencoderRule()]
Surrogate = Annotated[Any, _SurrogateRule()]
QueriesPerStep = Annotated[int, _make_batch_rule(1)]
ProbeCount = Annotated[int, _make_batch_rule(3)]  # For a gradient estimate.


def validate_per_cloud_options(
  attack: Callable[..., Any], options: Mapping[str, Any], points_shape: tuple[int, ...]
) -> dict[str, Any]:
  """Returns the per-cloud arrays among `options`, validated for `points_shape`."""
  return {
    name: rule.validate_shape(name, options[name], points_shape)
    for name, parameter in get_option_parameters(attack).items()
    if isinstance(rule := get_rule(parameter.annotation), _PerCloudRule)
    and options.get(name) is not None
  }


@functools.cache
def _load_bundled_autoencoder() -> Any:
  with jax.ensure_compile_time_eval():  # The first call may be inside a caller's `jit`.
    return jax.device_get(zoo.load_autoencoder())
