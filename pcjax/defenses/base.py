"""What all defenses share: validated options, a description, and preprocessing."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray

from pcjax.errors import InputError
from pcjax.models import normal_inputs
from pcjax.models.adapters import as_classifier, is_torch_module
from pcjax.models.classifier import Classifier, Model
from pcjax.models.intermediates import Intermediates
from pcjax.options import resolve_options
from pcjax.types import Cloud, Logits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Preprocessor:
  """`function(points, key, *arrays, **settings)`, as a pytree.

  Equal preprocessors share their compiled programs, which two closures would not.
  """

  function: Callable[..., Any] = dataclasses.field(metadata={"static": True})
  arrays: tuple[Any, ...]
  settings: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})

  @classmethod
  def from_function(cls, function: Any, *arrays: Any, **settings: Any) -> Self:
    return cls(function, arrays, tuple(settings.items()))

  def __call__(self, points: Cloud, key: PRNGKeyArray) -> Any:
    return self.function(points, key, *self.arrays, **dict(self.settings))


def defense(body: Callable[..., Classifier]) -> Callable[..., Classifier]:
  """Converts `body(model, *, options)`, which takes a `Classifier`, into a defense.

  The options are validated as an attack's are, and recorded in `Classifier.defense`.
  """
  body.__annotations__ = inspect.get_annotations(body, eval_str=True)

  @functools.wraps(body)
  def apply_defense(model: Model, **options: Any) -> Classifier:
    model, options = as_classifier(model), resolve_options(body, options, skip=1)
    scalars = {n: v for n, v in options.items() if isinstance(v, int | float | str)}
    name = f"{body.__name__}({', '.join(f'{n}={v}' for n, v in scalars.items())})"
    name += f", then {model.defense}" if model.defense else ""
    return dataclasses.replace(body(model, **options), defense=name)

  vars(apply_defense)["is_defense"] = True  # For `DEFENSES`.
  return apply_defense


def preprocessed(
  model: Model,
  exact: Callable[[Cloud, PRNGKeyArray], Any],
  fast: Callable[[Cloud, PRNGKeyArray], Any] | None = None,
  *,
  draws: int = 1,
) -> Classifier:
  """Returns `model` preceded by a function from a cloud and a key to another cloud.

  If that cloud is too small for the model, it is repeated to the input's size.

  Args:
    model: The classifier. Its inner features remain those of the unprocessed cloud.
    exact: The function. It receives a fixed key if the caller passes none. A
      `torch.nn.Module` is passed to `purified`.
    fast: A faster approximation of `exact`, for `Classifier.search`.
    draws: The number of draws that an attack's step averages, if `exact` is random.
  """
  if is_torch_module(exact) and fast is None:
    from pcjax.defenses.purifiers import purified  # It imports this module.

    return purified(model, exact, draws=draws if draws > 1 else None)
  model = as_classifier(model)
  return dataclasses.replace(
    model,
    exact=_prepend_function(exact, model.exact),
    fast=_prepend_function(fast or exact, model.fast or model.exact),
    features=model.features and Partial(_omit_logits, model.features),
    draws=max(draws, model.draws),
  )


def _prepend_function(function: Any, apply_fn: Callable[..., Logits]) -> Partial:
  if not isinstance(function, Preprocessor | Partial):
    function = Preprocessor.from_function(function)
  return Partial(_preprocess_and_apply, function, apply_fn)


def _preprocess_and_apply(
  preprocessor: Preprocessor, apply_fn: Partial, points: Cloud, key: PRNGKeyArray | None
) -> Logits:
  defense_key, key = jax.random.split(jax.random.key(0) if key is None else key)
  cloud = preprocessor(points, defense_key)
  apply_fn = normal_inputs.advance_reference(apply_fn, points)
  if len(cloud) != len(points) and not _accepts_size(apply_fn, cloud, key):
    if len(cloud) > len(points):
      raise InputError(
        f"The defense makes {len(cloud):,} points of {len(points):,}, which the model "
        "does not accept. DUP-Net preserves the number of points with output=fps."
      )
    cloud = jnp.resize(cloud, points.shape)
  return apply_fn(cloud, key)


def _accepts_size(apply_fn: Partial, points: Cloud, key: PRNGKeyArray) -> bool:
  """Whether a model accepts that many points: it may need more, or a fixed number."""
  try:
    jax.eval_shape(apply_fn, points, key)
  except (TypeError, ValueError):
    return False
  return True


def _omit_logits(apply_fn: Partial, *arguments: Any) -> Intermediates:
  return {name: x for name, x in apply_fn(*arguments).items() if name != "logits"}
