"""The decorators that give attacks their common signature and input validation."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from pcjax import validation
from pcjax.attacks.criteria import Goal
from pcjax.attacks.logit_scale import create_goal, normalize_logits
from pcjax.attacks.options import Target, validate_per_cloud_options
from pcjax.attacks.result import AttackResult, FinalCloud, conclude
from pcjax.attacks.spec import (
  AttackSpec,
  attach_spec,
  get_spec,
  has_spec,
  is_applicable,
)
from pcjax.errors import InputError
from pcjax.models import adapters, normal_inputs
from pcjax.models.classifier import Classifier, Model
from pcjax.options import get_option_parameters, is_static, resolve_options
from pcjax.runtime.host_functions import call_synchronously
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud, Label

Attack = Callable[..., AttackResult]


def attack(body: Attack) -> Attack:
  """Converts `body(model, points, label, key, *, options)` into a public attack.

  The attack accepts any kind of model, validates its input, is compiled once per
  combination of static options, and has no gradient. `body` always receives a
  `Classifier` and JAX arrays.
  """
  body.__annotations__ = inspect.get_annotations(body, eval_str=True)
  static_names = [n for n, p in get_option_parameters(body).items() if is_static(p)]

  @functools.partial(jax.jit, static_argnames=static_names)
  def run_compiled(*arguments: Any, **options: Any) -> AttackResult:
    traced = {name: options.pop(name) for name in options.keys() - static_names}
    inputs = jax.lax.stop_gradient((arguments, traced))
    arguments, traced = mark_varying_like(inputs, inputs)
    return jax.lax.stop_gradient(body(*arguments, **traced, **options))

  @functools.wraps(body)
  def validate_and_run(
    model: Model, points: Any, label: Any, key: Any, **options: Any
  ) -> AttackResult:
    input_points, points = points, validation.validate_clouds(points, batched=False)
    model = prepare_model(model, points, key)
    require_access(validate_and_run, model)
    num_classes = model.count_classes(len(points))
    label = validation.validate_labels(label, (), num_classes)
    options = resolve_options(body, options)
    options |= validate_per_cloud_options(body, options, points.shape)
    if (target := options.get("target")) is not None:
      options["target"] = validation.validate_labels(target, (), num_classes, "target")
    result = call_synchronously(run_compiled, model, points, label, key, **options)
    return validation.convert_like_input(result, input_points)

  return validate_and_run


def define_attack(
  spec: AttackSpec, *, normalized_logits: bool = False
) -> Callable[[Callable[..., FinalCloud]], Attack]:
  """Returns a decorator for `search(model, goal, points, key, *, options)`.

  The resulting attack has the signature and validation of `attack`, and the option
  `target`. It builds `goal` from `label`, `target` and the scale of the logits, and
  passes the `FinalCloud` that `search` returns to `conclude`.

  Args:
    spec: What `get_spec` returns for the attack.
    normalized_logits: Whether `search` receives the model from `normalize_logits`.
      If `search` declares the option `raw_logits`, a true value disables that.
  """

  def decorate(search: Callable[..., FinalCloud]) -> Attack:
    def run_search(
      model: Classifier,
      points: Cloud,
      label: Label,
      key: PRNGKeyArray,
      *,
      target: Target = None,
      **options: Any,
    ) -> AttackResult:
      if normalized_logits and not options.get("raw_logits"):
        model, goal = normalize_logits(model, points), Goal(label, target)
      else:
        goal = create_goal(model, points, label, target)
      return conclude(model, goal, *search(model, goal, points, key, **options))

    signature = inspect.signature(run_search)
    *arguments, target, _ = signature.parameters.values()
    options = [*inspect.signature(search, eval_str=True).parameters.values()][4:]
    options.insert(len(spec.assets), target)  # The assets are declared first.
    functools.update_wrapper(run_search, search)
    vars(run_search)["__signature__"] = signature.replace(
      parameters=arguments + options
    )
    return attach_spec(spec)(attack(run_search))

  return decorate


def require_access(attack: Attack, model: Classifier) -> None:
  """Rejects a model that offers less than the specification of `attack` declares."""
  if has_spec(attack) and not is_applicable(attack, model.access):
    required = "scores" if get_spec(attack).access == "scores" else "gradients"
    raise InputError(
      f"{attack.__name__} needs {required}, but {describe_access(model)}"
    )


def describe_access(model: Classifier) -> str:
  """Returns the end of an error message: `model.access`, and the applicable attacks."""
  from pcjax.attacks import ATTACKS  # The registry imports this module.

  names = [name for name, each in ATTACKS.items() if is_applicable(each, model.access)]
  return (
    f"the model offers only {model.access}. These attacks work on it: "
    f"{', '.join(names)}."
  )


def prepare_model(model: Model, points: Any, key: Any) -> Classifier:
  """Validates an attack's `points` and `key`, and returns `model` as a `Classifier`."""
  validation.require_finite(points)
  is_typed = hasattr(key, "dtype") and jax.dtypes.issubdtype(
    key.dtype, jax.dtypes.prng_key
  )
  if not hasattr(key, "dtype") or key.shape != (() if is_typed else (2,)):
    raise InputError("key must be one JAX random key, such as jax.random.key(0).")
  model = adapters.coerce_model(model, points.shape[-2])
  if model.normalization == "unit_ball" and not validation.is_traced(points):
    radii = np.linalg.norm(points, axis=-1).max(-1)
    if radii.max() > 2 or radii.min() < 0.25:
      warnings.warn(
        "A cloud is far from filling the unit ball, which the model and the attack's "
        "distances assume. pcjax.load_cloud centers and scales clouds.",
        stacklevel=3,
      )
  return normal_inputs.bind_clean_clouds(model, points)
