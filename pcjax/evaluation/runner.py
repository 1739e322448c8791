"""Runs an attack over many clouds, on every core or accelerator."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from pcjax import validation
from pcjax.attacks import base
from pcjax.attacks import options as attack_options
from pcjax.attacks.criteria import Goal
from pcjax.attacks.result import AttackResult, conclude
from pcjax.attacks.spec import get_spec, title
from pcjax.errors import InputError
from pcjax.evaluation import prediction
from pcjax.models import normal_inputs
from pcjax.models.classifier import Model
from pcjax.options import get_option_parameters, is_float_option, resolve_options
from pcjax.runtime import batching, host_functions


def run(
  attack: base.Attack,
  model: Model,
  clouds: Float[ArrayLike, "b n 3"],
  labels: Int[ArrayLike, " b"] | None,
  key: PRNGKeyArray,
  *,
  target: Int[ArrayLike, "*b"] | None = None,
  batch_size: int | None = None,
  progress: bool = True,
  **options: Any,
) -> AttackResult:
  """Attacks every cloud. Cloud i gets the key `jax.random.fold_in(key, i)`.

  Args:
    attack: A function of `(model, points, label, key, **options)`, which returns an
      `AttackResult`, or just the adversarial points.
    model: Any function from points [N, 3] to logits [C], or a `Classifier`.
    clouds: The clean clouds, in the model's frame.
    labels: Their classes. With None, the model's own predictions.
    key: A JAX random key.
    target: The target class: one for all clouds, or one for each.
    batch_size: Clouds per core or device at a time; by default 1 on a CPU, or else
      as many as fit in memory. A PyTorch module has its own default, as in
      `wrap_torch`.
    progress: Show a progress bar.
    **options: The attack's options. `normals` and `guides` have a row for each cloud.

  Returns:
    NumPy arrays, with a row per cloud in input order. If `clouds` is a PyTorch tensor,
    they are tensors on its device.
  """
  all_options = {"target": target, **options}
  batches = stream_results(
    attack, model, clouds, labels, key, all_options, batch_size, progress
  )
  return validation.convert_like_input(batching.concatenate_batches(batches), clouds)


def stream_results(
  attack: base.Attack,
  model: Model,
  clouds: Float[ArrayLike, "b n 3"],
  labels: Int[ArrayLike, " b"] | None,
  key: PRNGKeyArray,
  options: Mapping[str, Any],
  batch_size: int | None = None,
  progress: bool = True,
  start: int = 0,
) -> Iterator[AttackResult]:
  """Yields the results of `run` batch by batch, from cloud index `start`."""
  validation.require_eager()
  options = dict(options)
  target = options.pop("target", None)
  clouds = validation.validate_clouds(clouds, batched=True, name="clouds")
  model = base.prepare_model(model, clouds, key)
  base.require_access(attack, model)
  if get_spec(attack).access not in ("labels", "scores"):  # These batch their queries.
    batch_size = (
      host_functions.get_batch_size(model) if batch_size is None else batch_size
    )
  resolved = resolve_options(
    attack, options if target is None else {**options, "target": 0}
  )
  if labels is None:
    labels = prediction.predict_logits(model, clouds, key).argmax(-1)
  labels, targets = prediction.validate_goals(model, clouds, labels, target)

  per_cloud = attack_options.validate_per_cloud_options(attack, options, clouds.shape)
  options = {name: value for name, value in options.items() if name not in per_cloud}
  dynamic = {}
  for name, parameter in get_option_parameters(attack).items():
    value = resolved.get(name)
    is_unset = name not in per_cloud and options.get(name, parameter.default) is None
    # As arguments, default weights are no constants, and floats cause no recompilation.
    if (is_unset and _has_arrays(value)) or (
      name in options and is_float_option(parameter, value)
    ):
      dynamic[name] = value

  # Arrays are traced; other values are static, so that the attack can validate them.
  dynamic |= {name: value for name, value in options.items() if _has_arrays(value)}
  static_names = sorted(options.keys() - dynamic.keys())
  static = tuple((name, _make_hashable(options[name])) for name in static_names)
  return batching.stream_rows(
    _attack_cloud,
    (np.arange(len(clouds)), clouds, labels, targets, per_cloud),
    shared=(model, key, dynamic),
    static=(attack, static),
    batch_size=batch_size,
    progress=title(attack) if progress else None,
    start=start,
  )


def _has_arrays(value: Any) -> bool:
  return any(np.ndim(leaf) > 0 for leaf in jax.tree.leaves(value))


def _make_hashable(value: Any) -> Any:
  if isinstance(value, np.ndarray | jax.Array):
    return value.item()
  return tuple(map(_make_hashable, value)) if isinstance(value, list) else value


def _attack_cloud(row: Any, shared: Any, static: Any) -> AttackResult:
  index, points, label, target, per_cloud = row
  (model, key, dynamic), (attack, static_options) = shared, static
  model = normal_inputs.select_cloud(model, index)
  options = {**dynamic, **dict(static_options), **per_cloud}
  options |= {} if target is None else {"target": target}
  key = jax.random.fold_in(key, index)
  result = attack(model, points, label, key, **options)
  if isinstance(result, jax.Array | np.ndarray):
    cloud = validation.validate_clouds(
      result, batched=False, name="The attack's result"
    )
    return conclude(model, Goal(label, target), cloud, key)
  if not hasattr(result, "points"):
    raise InputError(
      f"An attack must return an AttackResult or points, not a {type(result).__name__}."
    )
  return result
