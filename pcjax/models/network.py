"""The base classes of networks and of their settings, and conversion for inference."""

import dataclasses
import math
import typing
from typing import Annotated, Any, ClassVar

from flax import nnx
from jaxtyping import Array, Float

from pcjax import options
from pcjax.errors import InputError
from pcjax.models.layers import dense
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.numerics import Numerics, get_fast_numerics
from pcjax.options import Count, NumberRule
from pcjax.types import BatchedCloud


def build_minimum_rule(minimum: int) -> NumberRule:
  """Returns the `Annotated` metadata of an integer setting with a lower bound."""
  return NumberRule(f"an integer of at least {minimum}", minimum, integer=True)


Flag = Annotated[int, NumberRule("0 or 1", 0, 1, integer=True)]
Rate = Annotated[
  float, NumberRule("a number from 0 to below 1", 0, math.nextafter(1, 0))
]


@dataclasses.dataclass(frozen=True)
class Settings:
  """A network's constructor arguments, each validated by its annotation.

  Checkpoints store the fields by name. A float field must not affect a weight's shape.
  """

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      value = options.validate_value(field.name, getattr(self, field.name), field.type)
      object.__setattr__(self, field.name, value)
    self.validate()

  def validate(self) -> None:
    """Raises `InputError` if the fields are inconsistent with each other."""

  def require_minimum(self, name: str, minimum: int) -> None:
    """Raises `InputError` if the field `name` is less than `minimum`."""
    build_minimum_rule(minimum).validate_option(name, getattr(self, name))


@dataclasses.dataclass(frozen=True)
class ClassifierSettings(Settings):
  """The settings that every classifier has.

  Attributes:
    num_classes: The number of logits.
  """

  num_classes: Count = 40


class Network(nnx.Module):
  """A module that a checkpoint can rebuild, as `type(network)(**config, rngs=rngs)`.

  A subclass annotates `settings` with its own dataclass, and defines `create_layers`
  and `__call__`. Checkpoints store the weights by the attribute names of the layers.

  Attributes:
    architecture: The name in checkpoints and commands.
    kind: `classifier`, `autoencoder` or `upsampler`.
    settings: The constructor's arguments, except `rngs`.
    point_fraction: The fraction of each cloud that the current training stage uses.
  """

  architecture: ClassVar[str]
  kind: ClassVar[str] = "classifier"
  settings: Settings

  def __init__(self, *args: Any, rngs: nnx.Rngs, **config: Any) -> None:
    self.settings = self.get_settings_type()(*args, **config)
    self.point_fraction = 1.0
    self.create_layers(self.settings, rngs)

  @classmethod
  def get_settings_type(cls) -> type[Settings]:
    """Returns the dataclass that `settings` is annotated with."""
    return typing.get_type_hints(cls)["settings"]

  @property
  def config(self) -> dict[str, Any]:
    """`settings` as a dict, in the order of its fields."""
    return dataclasses.asdict(self.settings)

  def create_layers(self, settings: Any, rngs: nnx.Rngs) -> None:
    """Assigns the layers as attributes, with random weights."""
    raise NotImplementedError

  def __call__(self, points: BatchedCloud, key: TrainingKey = None) -> Array:
    """Returns the output for each cloud. A `key` enables the randomness of training."""
    raise NotImplementedError

  def apply_with_penalty(
    self, points: BatchedCloud, key: TrainingKey = None
  ) -> tuple[Array, Array | float]:
    """Returns the output, and the regularization term to add to the training loss."""
    return self(points, key), 0.0


def split_normals(
  inputs: Float[Array, "*batch n c"], has_normals: int
) -> tuple[BatchedCloud, Float[Array, "*batch n a"]]:
  """Returns a network's positions, and its normals, which may have no columns."""
  if inputs.shape[-1] != (width := 3 + 3 * has_normals):
    raise InputError(
      f"A network with normals={has_normals} takes clouds [N, {width}], not "
      f"{list(inputs.shape[-2:])}. pcjax trains networks on positions only."
    )
  return inputs[..., :3], inputs[..., 3:]


def set_numerics(module: nnx.Module, numerics: Numerics) -> None:
  """Sets the `numerics` of every layer of `module`, in place."""
  module.set_attributes(numerics=numerics, raise_if_not_found=False)


def freeze_for_inference[ModuleT: nnx.Module](
  module: ModuleT, numerics: Numerics
) -> ModuleT:
  """Returns a copy in evaluation mode, with its batch norms folded into its weights."""
  copy = nnx.clone(module)
  copy.eval()
  set_numerics(copy, numerics)
  for _, layer in list(nnx.iter_modules(copy)):
    if isinstance(layer, dense.Dense):
      layer.fold_norm()
  return copy


def to_fast_inference(model: Any, numerics: Numerics | None = None) -> Any:
  """Freezes an NNX module, by default with the fastest numerics; returns any other."""
  if not isinstance(model, nnx.Module):
    return model
  return freeze_for_inference(model, numerics or get_fast_numerics())
