"""Predictions under another up axis, and the check of an assumed one against labels."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import PRNGKeyArray

from pcjax.data.coordinate_frame import Frame
from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.evaluation import prediction, significance
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier
from pcjax.types import HostClouds, HostLabels

_SAMPLE_SIZE = 64  # Clouds of each file format.
_MIN_GAIN = 0.25  # In accuracy, under an axis that is clearly better.
_MIN_ACCURACY = 0.5  # Under it; adversarial clouds gain from any wrong axis.
_SIGNIFICANCE_LEVEL = 0.07  # Five wins without a loss reach it.


def predict_with_axes(
  model: Classifier,
  data: Dataset,
  up_axes: Sequence[str],
  key: PRNGKeyArray,
  indices: np.ndarray | None = None,
) -> HostLabels:
  """Returns the classes of the clouds at `indices`, if their files had `up_axes`."""

  def permute_axes(clouds: HostClouds) -> HostClouds:
    triples = zip(clouds, data.frames, up_axes, strict=True)
    return np.stack([Frame(up=up).to_model(f.permute_axes(c)) for c, f, up in triples])

  model = normal_inputs.map_reference(model, permute_axes)
  clouds = permute_axes(data.clouds)[slice(None) if indices is None else indices]
  return prediction.predict_logits(model, clouds, key, indices).argmax(-1)


def require_plausible_axis(
  model: Classifier, data: Dataset, predictions: HostLabels, key: PRNGKeyArray
) -> None:
  """Raises an `InputError` if the labels of some file format fit another up axis."""
  if data.labels is None or not data.is_up_assumed:
    return
  suffixes = np.array([re.sub(r".*\.|\[\d+\]$", "", n).lower() for n in data.names])
  for suffix in np.unique(suffixes):
    indices = np.flatnonzero(suffixes == suffix)
    if np.mean(predictions[indices] == data.labels[indices]) > 1 - _MIN_GAIN:
      continue
    indices = np.random.default_rng(0).permutation(indices)[:_SAMPLE_SIZE]
    labels, assumed = data.labels[indices], data.frames[indices[0]].up
    was_correct = predictions[indices] == labels
    for up in (axis for axis in "zyx" if axis != assumed):
      is_correct = (
        predict_with_axes(model, data, [up] * len(data), key, indices) == labels
      )
      if _is_clearly_better(is_correct, was_correct):
        remedy = " A data set has one up axis." if len(set(suffixes)) > 1 else ""
        raise InputError(
          f"The .{suffix} clouds appear to be {up}-up: of {len(indices)}, the model "
          f"gets {is_correct.sum()} right with --up={up} and {was_correct.sum()} with "
          f"the assumed --up={assumed}. Pass one of the two.{remedy}"
        )


def _is_clearly_better(is_correct: np.ndarray, was_correct: np.ndarray) -> bool:
  if is_correct.mean() < max(_MIN_ACCURACY, was_correct.mean() + _MIN_GAIN):
    return False
  test = significance.compute_sign_test(is_correct * 1, was_correct * 1)
  return test.p_value < _SIGNIFICANCE_LEVEL
