"""The one grammar for naming a model, an attack or a defense, and their options.

  model   = member ("," member)*      The mean of the members' logits.
  member  = source ("+" defense)*     As in `dgcnn+sor`, with default options.
  source  = bundled name | checkpoint directory | FILE.onnx | package.module:name
  defense = built-in name | package.module:name; likewise an attack
  options = name=value ("," name=value)*

An existing path is never split. Each resolver also accepts the object itself.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal

from pcjax import attacks, defenses, errors
from pcjax.errors import InputError
from pcjax.models import normal_inputs, zoo
from pcjax.models.adapters import as_classifier, is_torch_module
from pcjax.models.classifier import Classifier, Model
from pcjax.models.normal_inputs import NormalMode
from pcjax.options import resolve_options
from pcjax.storage import redaction

ENSEMBLE_SEPARATOR, DEFENSE_SEPARATOR = ",", "+"
_KEYWORDS = {"true": True, "false": False, "none": None}
_INHERITED_ATTRIBUTES = ("name", "class_names", "num_points", "normalization")

PathLike = str | os.PathLike[str]
FunctionSpec = str | Callable[..., Any]
OptionsSpec = str | Mapping[str, Any]


def resolve_model(
  spec: PathLike | Model,
  load_source: Callable[[Any], Classifier] = zoo.load_model,
  normals: NormalMode | None = None,
) -> Classifier:
  """Returns the classifier of `spec`. `load_source` loads a name or a directory.

  `normals` is as for `as_classifier`, and applies to each member that takes normals.
  """
  return normal_inputs.set_mode(_resolve_member(spec, load_source, normals), normals)


def _resolve_member(
  spec: PathLike | Model,
  load_source: Callable[[Any], Classifier],
  normals: NormalMode | None,
) -> Classifier:
  def convert_model(model: Any) -> Classifier:
    if isinstance(model, Classifier) and not normal_inputs.get_mode(model):
      return model
    return as_classifier(model, normals=normals)

  def resolve_part(part: str) -> Classifier:
    return _resolve_member(part.strip(), load_source, normals)

  if not isinstance(spec, str):
    return convert_model(load_source(spec) if isinstance(spec, os.PathLike) else spec)
  if not os.path.exists(os.path.expanduser(spec)):
    if ENSEMBLE_SEPARATOR in spec:
      return as_classifier(list(map(resolve_part, spec.split(ENSEMBLE_SEPARATOR))))
    if DEFENSE_SEPARATOR in spec:
      source, _, defense = spec.rpartition(DEFENSE_SEPARATOR)
      return apply_defense(resolve_part(source), defense)
  if not is_import_path(spec):
    return convert_model(load_source(spec))
  imported = _import_object(spec)
  model = convert_model(imported() if _is_factory(imported) else imported)
  is_redundant = model.name is None or spec.endswith(f":{model.name}")
  name = spec if is_redundant else f"{spec} ({model.name})"
  return dataclasses.replace(model, name=name)


def resolve_attack(spec: FunctionSpec) -> attacks.Attack:
  """Returns the attack that `spec` names."""
  return resolve_function("attack", spec, attacks.ATTACKS)


def apply_defense(
  model: Classifier,
  spec: FunctionSpec | None,
  options: OptionsSpec = "",
  upsampler: PathLike | None = None,
) -> Classifier:
  """Returns `model` behind the defense `spec`, or `model` itself for None or `none`."""
  if spec is None or spec == "none":
    for name, value in (("defense_options", options), ("upsampler", upsampler)):
      if value:
        raise InputError(f"--{name} needs a --defense.")
    return model
  defense_name = spec if isinstance(spec, str) else getattr(spec, "__name__", "custom")
  if defense_name.lower() in ("at", "adversarial_training"):
    raise InputError("Adversarial training is in the weights: use --model=pointnet_at.")
  defense = resolve_function("defense", spec, defenses.DEFENSES)
  if _is_factory(defense) and is_import_path(spec):
    defense = defense()
  if is_torch_module(defense):
    defense = _bind_purifier(defense)
  options = parse_options(options, defense)
  if isinstance(options.get("upsampler"), str):
    raise InputError("The upsampler is given by --upsampler, not in --defense_options.")
  if upsampler:
    options["upsampler"] = zoo.load_upsampler(upsampler)
  resolve_options(defense, options, skip=1)
  defended = defense(model, **options)
  name = getattr(defended, "defense", None) or ""
  if not name or name == model.defense:  # The user's function did not set a name.
    name = ", then ".join(filter(None, (defense_name, model.defense)))
  name = redaction.redact_text(name)  # An option's value may be a path.
  if upsampler:
    name += f" with {redaction.redact_path(upsampler)}"
  attributes = {field: getattr(model, field) for field in _INHERITED_ATTRIBUTES}
  return as_classifier(defended, defense=name, **attributes)


def resolve_class(model: Classifier, spec: Any) -> Any:
  """Returns the index of the class named `spec`, or `spec` if it is not a string."""
  if not isinstance(spec, str):
    return spec
  if not model.class_names:
    raise InputError("The model's classes have no names, so target must be an index.")
  if spec not in model.class_names:
    raise errors.make_unknown_name_error("class", spec, model.class_names)
  return model.class_names.index(spec)


def parse_options(
  spec: OptionsSpec, function: Callable[..., Any] | None = None
) -> dict[str, Any]:
  """Returns the `name=value` pairs of `spec`, in the types that `function` declares."""
  if not isinstance(spec, str):
    return dict(spec)
  parameters = inspect.signature(function).parameters.values() if function else ()
  annotations = {parameter.name: parameter.annotation for parameter in parameters}
  options = {}
  for pair in filter(str.strip, spec.split(",")):
    name, separator, text = map(str.strip, pair.partition("="))
    if not separator:
      raise InputError(f"Options are written name=value,name=value, not {pair!r}.")
    if name in options:
      raise InputError(f"The option {name!r} is given twice.")
    options[name] = _convert_option(text, list_alternatives(annotations.get(name)))
  return options


def is_import_path(spec: Any) -> bool:
  """Whether `spec` has the form `package.module:name`."""
  return isinstance(spec, str) and bool(re.fullmatch(r"\w[\w.]*:\w[\w.]*", spec))


def _bind_purifier(purifier: Any) -> Callable[..., Classifier]:
  """Returns the defense that applies a PyTorch module, with `purified`'s options."""

  def apply_purifier(model: Classifier, **options: Any) -> Classifier:
    options = resolve_options(defenses.purified, options, skip=2)
    return defenses.purified(model, purifier, **options)

  return apply_purifier


def list_alternatives(annotation: Any) -> list[Any]:
  """Returns the types and literal values that `annotation` is a union of."""
  origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
  if origin is Annotated:
    return list_alternatives(arguments[0])
  if origin in (Literal, typing.Union, UnionType):
    return [each for argument in arguments for each in list_alternatives(argument)]
  return [annotation]


def _convert_option(text: str, alternatives: list[Any]) -> Any:
  """Returns `text` as one of `alternatives`.

  If none applies, as without an annotation, `text` is read as a number, `true`, `false`
  or `none` where possible. Rejecting a value of the wrong type is the validator's job.
  """
  if text in alternatives:
    return text
  if NoneType in alternatives and text.lower() == "none":
    return None
  for option_type in (int, float, str):
    if option_type in alternatives:
      with contextlib.suppress(ValueError):
        return option_type(text)
  for number_type in (int, float):
    with contextlib.suppress(ValueError):
      return number_type(text)
  return _KEYWORDS.get(text.lower(), text)


def resolve_function(
  kind: str, spec: Any, registry: Mapping[str, Any]
) -> Callable[..., Any]:
  """Returns the function that `spec` imports, or names in `registry`."""
  function = _import_object(spec) if is_import_path(spec) else spec
  function = registry.get(function) if isinstance(function, str) else function
  if not callable(function):
    raise errors.make_unknown_name_error(kind, spec, registry)
  return function


def _import_object(import_path: str) -> Any:
  module_name, attributes = import_path.split(":")
  if os.getcwd() not in sys.path:
    sys.path.append(os.getcwd())  # As `python -m` would find the module.
  try:
    module = importlib.import_module(module_name)
    return functools.reduce(getattr, attributes.split("."), module)
  except (ImportError, AttributeError) as error:
    raise InputError(f"Cannot load {import_path}: {error}") from None


def _is_factory(value: Any) -> bool:
  """Whether `value` is a class, or a function without required parameters."""
  if not inspect.isroutine(value):
    return inspect.isclass(value)
  parameters = inspect.signature(value).parameters.values()
  return all(parameter.default is not parameter.empty for parameter in parameters)
