"""A model's predictions on many clouds, and whether they meet an attack's goal."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pcjax import validation
from pcjax.attacks.criteria import Goal
from pcjax.evaluation.ragged_batches import Batch
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier
from pcjax.runtime import batching, host_functions
from pcjax.types import Cloud, HostClouds, HostLabels, Label, Logits

_PREDICTION_STREAM = 2**31 - 1  # Disjoint from the keys that an attack derives.
_are_goals_met = jax.jit(jax.vmap(Goal.met))


def predict_logits(
  model: Classifier,
  clouds: HostClouds,
  key: PRNGKeyArray,
  indices: Int[np.ndarray, " b"] | None = None,
) -> Float[np.ndarray, "b classes"]:
  """Returns the exact logits of `clouds`, with a separate key for each index."""
  validation.require_eager()
  rows = (np.arange(len(clouds)) if indices is None else indices, clouds)
  batch_size = host_functions.get_batch_size(model)
  return batching.map_rows(
    _compute_logits, rows, shared=(model, key), batch_size=batch_size
  )


def compute_normals(model: Classifier, clouds: HostClouds) -> HostClouds | None:
  """Returns the normals that `model` derives for `clouds`, or None if it takes none."""
  if (source := normal_inputs.find_source(model)) is None:
    return None
  rows = np.arange(len(clouds)), clouds
  # A cloud that is not finite has no normals, and a missing normal is stored as zero.
  return np.nan_to_num(batching.map_rows(_compute_row_normals, rows, shared=source))


def validate_goals(
  model: Classifier, clouds: HostClouds, labels: Any, target: Any
) -> tuple[HostLabels, HostLabels | None]:
  """Returns a valid label for each cloud, and a target unless `target` is None."""
  shape, num_classes = (len(clouds),), model.count_classes(clouds.shape[1])
  labels = validation.validate_labels(labels, shape, num_classes)
  if target is None:
    return labels, None
  target = validation.convert_tensors(target)
  targets = np.broadcast_to(target, shape) if np.ndim(target) == 0 else target
  return labels, validation.validate_labels(targets, shape, num_classes, "target")


def evaluate_success(
  model: Classifier, batches: list[Batch], goals: Goal, key: PRNGKeyArray
) -> tuple[HostLabels, Bool[np.ndarray, " b"]]:
  """Returns the prediction for each cloud, and whether it meets the cloud's goal."""
  cloud_count = sum(len(batch.indices) for batch in batches)
  predictions, success = np.zeros(cloud_count, np.int32), np.zeros(cloud_count, bool)
  for indices, points, _, _ in batches:
    logits = predict_logits(model, points, key, indices)
    batch_goals = jax.tree.map(operator.itemgetter(indices), goals)
    predictions[indices] = logits.argmax(-1)
    success[indices] = _are_goals_met(batch_goals, points, logits)
  return predictions, success


def is_correct(label: Label, points: Cloud, logits: Logits) -> Bool[Array, ""]:
  """Whether `points` fails as an untargeted attack, and has a defined prediction.

  A non-finite cloud is the attack's failure, and NaN logits are the model's.
  """
  is_model_failure = jnp.isnan(logits).any() & jnp.isfinite(points).all()
  return ~Goal(label).met(points, logits) & ~is_model_failure


def _compute_logits(row: Any, shared: Any, _: None) -> Logits:
  (index, points), (model, key) = row, shared
  cloud_key = jax.random.fold_in(jax.random.fold_in(key, index), _PREDICTION_STREAM)
  return normal_inputs.select_cloud(model, index).exact(points, cloud_key)


def _compute_row_normals(
  row: Any, source: normal_inputs.NormalSource, _: None
) -> Cloud:
  index, points = row
  return normal_inputs.select_cloud(source, index)(points)
