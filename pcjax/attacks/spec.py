"""The specification of an attack: what it changes, what it needs, and its origin."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

from pcjax.models.classifier import ModelAccess
from pcjax.options import get_option_parameters, validate_value

Family = Literal["sparse", "dense", "transfer", "physical", "query", "custom"]
ThreatModel = Literal[
  "move_all", "move_some", "remove", "add", "add_solid", "rotate", "unspecified"
]
Access = Literal["labels", "scores", "gradients", "features"]
Origin = Literal["published", "approximation", "pcjax", "custom"]
Asset = Literal["prior", "autoencoder", "surrogate"]

_TITLE_SUFFIXES = {"approximation": " (approximation)", "pcjax": " (pcjax's own)"}


@dataclasses.dataclass(frozen=True)
class AttackSpec:
  """The properties of an attack with its default options.

  Attributes:
    family: The attack's key in `FAMILIES`.
    threat_model: `move_all` may move every point, `move_some` moves a subset, `remove`
      deletes points, `add` appends points, `add_solid` moves points that define a
      printable patch, and `rotate` applies a rigid rotation.
    origin: `published` follows a paper, `approximation` only approximates a method
      without public code, and `pcjax` is from no paper.
    access: What the attack needs from the model: predicted `labels`, `scores` (logits),
      their `gradients` too, or intermediate `features` as well.
    assets: The options that take a pretrained network, which the command line loads.
  """

  family: Family = "custom"
  threat_model: ThreatModel = "unspecified"
  origin: Origin = "custom"
  access: Access = "gradients"
  assets: tuple[Asset, ...] = ()

  def __post_init__(self) -> None:
    for field in dataclasses.fields(self):
      validate_value(field.name, getattr(self, field.name), field.type)
    for asset in self.assets:
      validate_value("asset", asset, Asset)


def attach_spec[F: Callable[..., Any]](spec: AttackSpec) -> Callable[[F], F]:
  """Returns a decorator after which `get_spec` returns `spec` for the function."""

  def decorate(attack: F) -> F:
    vars(attack)["spec"] = spec
    return attack

  return decorate


def has_spec(value: Any) -> bool:
  """Whether `value` is an attack that declares its specification."""
  return isinstance(getattr(value, "spec", None), AttackSpec)


def get_spec(attack: Callable[..., Any]) -> AttackSpec:
  """Returns the specification of an attack, or of a `functools.partial` of one.

  An attack that declares none has the defaults of `AttackSpec`, and its options named
  `prior` or `autoencoder` are its assets.
  """
  function = _unwrap_partial(attack)
  if has_spec(function):
    return function.spec
  options = get_option_parameters(attack)
  names: tuple[Asset, ...] = "prior", "autoencoder"
  return AttackSpec(assets=tuple(name for name in names if name in options))


def is_applicable(attack: Callable[..., Any], access: ModelAccess) -> bool:
  """Whether `access` suffices for `attack`. An attack checks for features itself."""
  levels = get_args(Access)
  required = get_spec(attack).access
  return access == "gradients" or levels.index(required) <= levels.index(access)


def title(attack: Callable[..., Any]) -> str:
  """Returns the attack's name in reports, with its origin unless it is published."""
  name = getattr(_unwrap_partial(attack), "__name__", "attack")
  return name + _TITLE_SUFFIXES.get(get_spec(attack).origin, "")


def _unwrap_partial(attack: Any) -> Any:
  while isinstance(attack, functools.partial):
    attack = attack.func
  return attack
