"""`TransferMatrix`: scores sets of adversarial clouds on several target models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, PRNGKeyArray

from pcjax import validation
from pcjax.attacks.criteria import Goal
from pcjax.evaluation import prediction, ragged_batches, scoring
from pcjax.evaluation.statistics import Summary
from pcjax.models import adapters, normal_inputs
from pcjax.models.classifier import Classifier, Model
from pcjax.types import HostLabels


class TransferMatrix:
  """Untargeted success: a row per set of adversarial clouds, a column per model.

  Each model classifies the clean clouds once, for all rows. The caller must provide
  adversarial clouds in the order of `clean`.

  Args:
    clean: The clean clouds.
    labels: Their classes.
    key: The random key for stochastic models.
  """

  def __init__(
    self,
    clean: Float[ArrayLike, "b n 3"],
    labels: Int[ArrayLike, " b"],
    key: PRNGKeyArray,
  ) -> None:
    self._clean = validation.validate_clouds(clean, batched=True, name="clean")
    validation.require_finite(self._clean, "clean")
    self._labels, self._key = labels, key
    # By `id`. Each entry keeps its model alive, so that the `id` is not reused.
    self._columns: dict[int, tuple[Model, Classifier, HostLabels]] = {}

  def compute_row(
    self,
    models: Mapping[str, Model],
    adversarial: Any,
    mask: Bool[ArrayLike, "b m"] | None = None,
  ) -> dict[str, scoring.Outcomes]:
    """Returns each model's per-cloud outcomes. Arguments are as for `pcjax.score`."""
    batches = ragged_batches.group_by_size(self._clean, adversarial, mask)
    row = {}
    for name, model in models.items():
      classifier, clean_predictions = self._prepare_column(model)
      labels, _ = prediction.validate_goals(classifier, self._clean, self._labels, None)
      _, success = prediction.evaluate_success(
        classifier, batches, Goal(labels), self._key
      )
      row[name] = scoring.Outcomes.from_predictions(
        labels, clean_predictions, success, None
      )
    return row

  def summarize_row(
    self,
    models: Mapping[str, Model],
    adversarial: Any,
    mask: Bool[ArrayLike, "b m"] | None = None,
  ) -> dict[str, Summary]:
    """Returns the `pcjax.score` summary per model, measuring distortion once."""
    row = self.compute_row(models, adversarial, mask)
    is_fooled = np.zeros(len(self._clean), bool)
    for outcomes in row.values():
      is_fooled |= outcomes.is_adversarial
    batches = ragged_batches.group_by_size(self._clean, adversarial, mask)
    distortion = scoring.measure_distortion(self._clean, batches, is_fooled)
    summaries = {}
    for name, outcomes in row.items():
      classifier, _ = self._prepare_column(models[name])
      summaries[name] = scoring.summarize_outcomes(outcomes, distortion)
      summaries[name] |= {"model": classifier.name, "defense": classifier.defense}
    return summaries

  def _prepare_column(self, model: Model) -> tuple[Classifier, HostLabels]:
    """Returns `model` as a classifier, and its predictions for the clean clouds."""
    if id(model) not in self._columns:
      classifier = adapters.coerce_model(model, self._clean.shape[1])
      classifier = normal_inputs.bind_clean_clouds(classifier, self._clean)
      logits = prediction.predict_logits(classifier, self._clean, self._key)
      self._columns[id(model)] = model, classifier, logits.argmax(-1)
    return self._columns[id(model)][1:]
