"""Detects a model that predicts one class for every input."""

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.spatial.transform import Rotation

from pcjax.data.dataset import Dataset
from pcjax.data.synthetic import sample_shapes
from pcjax.evaluation import prediction
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier
from pcjax.types import HostClouds, HostLabels

_PROBE_COUNT = 48
_MIN_AXIS_SCALE = 0.1


def is_constant_model(
  model: Classifier, data: Dataset, predictions: HostLabels, key: PRNGKeyArray
) -> bool:
  """Whether `model` predicts a single class for clouds that should differ in class.

  If the labels of `data` are all equal, as for one cloud or for labels that are the
  model's own `predictions`, then other shapes serve as those clouds.
  """
  if (predictions != predictions[0]).any():
    return False
  if len(np.unique(data.require_labels())) > 1:
    return True
  model = normal_inputs.clear_reference(model)
  probe_logits = prediction.predict_logits(model, _make_probes(data.clouds), key)
  return bool((probe_logits.argmax(-1) == predictions[0]).all())


def _make_probes(clouds: HostClouds) -> HostClouds:
  """Returns the sample shapes, and rotated and flattened copies of them and `clouds`.

  All have the largest norm of `clouds`, so that they are in the model's input range.
  """
  rng = np.random.default_rng(0)
  shapes = sample_shapes(num_points=clouds.shape[1]).clouds
  sources = np.concatenate([shapes, clouds[: len(shapes)]])
  matrices = Rotation.random(_PROBE_COUNT, rng).as_matrix()
  matrices *= _MIN_AXIS_SCALE ** rng.uniform(size=(_PROBE_COUNT, 1, 3))
  copies = sources[np.arange(_PROBE_COUNT) % len(sources)] @ matrices
  probes = np.concatenate([shapes, copies])
  radii = np.linalg.norm(probes, axis=-1).max(-1)[:, None, None]
  radius = np.linalg.norm(clouds, axis=-1).max()
  return (radius * probes / np.where(radii > 0, radii, 1)).astype(np.float32)
