"""Composite classifiers: with reordered classes, or the mean logits of several."""

import dataclasses
from collections.abc import Sequence
from typing import get_args

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Int, PRNGKeyArray

from pcjax import validation
from pcjax.errors import InputError
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier, ModelAccess
from pcjax.types import Logits


def align_classes(model: Classifier, other: Classifier, role: str) -> Classifier:
  """Returns `model` with `other`'s classes, matched by name. Errors call it `role`."""
  if model.normalization != other.normalization:
    raise InputError(
      f"The {role} has normalization {model.normalization}, not {other.normalization}."
    )
  if model.class_names and other.class_names:
    if model.class_names == other.class_names:
      return model
    indices = validation.get_class_indices(
      other.class_names, model.class_names, owner="model", other=role
    )
    exact = Partial(_select_logits, model.exact, indices)
    fast = None if model.fast is None else Partial(_select_logits, model.fast, indices)
    return dataclasses.replace(
      model, exact=exact, fast=fast, features=None, class_names=other.class_names
    )
  actual, expected = (m.count_classes(other.num_points) for m in (model, other))
  if actual != expected:
    raise InputError(f"The {role} has {actual} classes, but the model has {expected}.")
  return model


def build_ensemble(models: Sequence[Classifier]) -> Classifier:
  """Returns the mean of the logits, in the class order of the first named classes."""
  if not models:
    raise InputError("A list of models must not be empty.")
  if len(modes := set(filter(None, map(normal_inputs.get_mode, models)))) > 1:
    raise InputError(f"The models must agree on normals, but have {sorted(modes)}.")
  first = next((model for model in models if model.class_names), models[0])
  members = [align_classes(model, first, "other model") for model in models]
  names = ", ".join(map(_describe_member, models))
  return dataclasses.replace(
    first,
    exact=Partial(_average_logits, [member.exact for member in members]),
    fast=Partial(_average_logits, [member.fast or member.exact for member in members]),
    features=None,
    twice_differentiable=all(member.twice_differentiable for member in members),
    name=f"ensemble (mean logits) of {names}" if models[1:] else first.name,
    defense=" + ".join(model.defense for model in models if model.defense) or None,
    draws=max(member.draws for member in members),
    access=min((member.access for member in members), key=get_args(ModelAccess).index),
  )


def _describe_member(model: Classifier) -> str:
  name = model.name or "an unnamed model"
  return f"[{name} behind {model.defense}]" if model.defense else name


def _select_logits(
  apply_fn: Partial, indices: Int[Array, " c"], points: Array, key: PRNGKeyArray | None
) -> Logits:
  return apply_fn(points, key)[indices]


def _average_logits(
  apply_fns: Sequence[Partial], points: Array, key: PRNGKeyArray | None
) -> Logits:
  return jnp.stack([apply_fn(points, key) for apply_fn in apply_fns]).mean(0)
