"""Scores adversarial clouds: success rates and mean distortion."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, PRNGKeyArray

from pcjax import metrics, validation
from pcjax.attacks.criteria import Goal
from pcjax.errors import InputError
from pcjax.evaluation import prediction, ragged_batches
from pcjax.evaluation.ragged_batches import Batch
from pcjax.evaluation.statistics import Summary, summarize_rate
from pcjax.geometry.assignment import MAX_MATCHED_POINTS, compute_emd_on_host
from pcjax.models import adapters, classifier, normal_inputs
from pcjax.runtime import batching, hardware
from pcjax.types import HostClouds, HostLabels

Distortion = dict[str, float | None]
MetricValues = Mapping[str, Float[np.ndarray, " b"]]


class Outcomes(NamedTuple):
  """The outcome of an attack on each cloud.

  Attributes:
    correct: Whether it is classified correctly when clean.
    attackable: Whether its target, if it has one, is not its own label.
    success: Whether its adversarial version meets the goal.
  """

  correct: Bool[np.ndarray, " b"]
  attackable: Bool[np.ndarray, " b"]
  success: Bool[np.ndarray, " b"]

  @classmethod
  def from_predictions(
    cls,
    labels: HostLabels,
    clean_predictions: HostLabels,
    success: Bool[np.ndarray, " b"],
    targets: HostLabels | None,
  ) -> Self:
    attackable = np.ones_like(success) if targets is None else targets != labels
    return cls(clean_predictions == labels, attackable, success)

  @property
  def is_adversarial(self) -> Bool[np.ndarray, " b"]:
    """Whether the attack succeeded on a correct and attackable cloud."""
    return self.correct & self.attackable & self.success

  def select_clouds(self, mask: Bool[np.ndarray, " b"]) -> "Outcomes":
    return Outcomes(*(values[mask] for values in self))

  def summarize_rates(self) -> Summary:
    """Returns clean accuracy, and success among the correct clouds and among all."""
    return {
      **summarize_rate("clean_accuracy", self.correct),
      **summarize_rate("success_rate", self.success[self.correct & self.attackable]),
      **summarize_rate("success_rate_all", self.success[self.attackable]),
    }


def score(
  model: classifier.Model,
  clean: Float[ArrayLike, "b n 3"],
  adversarial: Float[ArrayLike, "b m 3"] | Sequence[Float[ArrayLike, "_ 3"]],
  labels: Int[ArrayLike, " b"],
  *,
  mask: Bool[ArrayLike, "b m"] | None = None,
  target: Int[ArrayLike, "*b"] | None = None,
  key: PRNGKeyArray | None = None,
  check_pairs: bool = True,
  adversarial_normals: Float[ArrayLike, "b m 3"] | Sequence[ArrayLike] | None = None,
  pad: bool = True,
) -> Summary:
  """Scores adversarial clouds from any tool on any model, without preprocessing.

  Args:
    model: Any function from points [N, 3] to logits [C], or a `Classifier`, which
      may have a defense.
    clean: The clean clouds.
    adversarial: Their adversarial versions, as an array or a list, of any sizes. A
      non-finite cloud counts as a failure. A cloud that lost points is padded with
      its remaining points, as in pcjax's attacks.
    labels: The clean clouds' classes.
    mask: The remaining points of `adversarial`; by default all.
    target: The target class of all clouds or of each, if any.
    key: A JAX random key, for a random model.
    check_pairs: Raise an `InputError` if an adversarial cloud derives from a clean
      cloud of another index, or if the two sets are unrelated.
    adversarial_normals: The normals of `adversarial`, for a model that takes them. By
      default the model derives them; see `Classifier.with_normals`.
    pad: Pad the clouds that lost points. Otherwise each is classified at its own size.

  Returns:
    The rates `clean_accuracy`, `success_rate` and `success_rate_all` with counts and
    intervals, the mean `distortion`, and the names of the `model` and its `defense`.
  """
  clean = validation.validate_clouds(clean, batched=True, name="clean")
  validation.require_finite(clean, "clean")
  batches = ragged_batches.group_by_size(clean, adversarial, mask, pad)
  model = adapters.coerce_model(model, clean.shape[1])
  model = adversarial_model = normal_inputs.bind_clean_clouds(model, clean)
  if adversarial_normals is not None:
    adversarial_model = _bind_adversarial_normals(
      model, adversarial, adversarial_normals, clean.shape[1]
    )
  labels, targets = prediction.validate_goals(model, clean, labels, target)
  if check_pairs:
    ragged_batches.require_paired(clean, batches)
  key = jax.random.key(0) if key is None else key
  goals = Goal(labels, targets)
  success = prediction.evaluate_success(adversarial_model, batches, goals, key)[1]
  predictions = prediction.predict_logits(model, clean, key).argmax(-1)
  outcomes = Outcomes.from_predictions(labels, predictions, success, targets)
  distortions = measure_distortion(clean, batches, outcomes.is_adversarial)
  summary = summarize_outcomes(outcomes, distortions)
  return summary | {"model": model.name, "defense": model.defense}


def summarize_outcomes(outcomes: Outcomes, distortions: MetricValues) -> Summary:
  """Returns rates as fractions with counts and 95% intervals, and mean distortion.

  `success_rate` is over the clouds that are classified correctly when clean, and
  `success_rate_all` over all; both exclude a cloud whose target is its own label.
  Distortion is over the correct clouds with a success. None means undefined.
  """
  counted = outcomes.is_adversarial
  return {
    "clouds": len(counted),
    **outcomes.summarize_rates(),
    "distortion": _compute_means(distortions, counted) if counted.any() else None,
    "convention": metrics.CONVENTION,
  }


def summarize_queries(outcomes: Outcomes, counts: Int[np.ndarray, " b"]) -> Summary:
  """Returns the total of `counts`, and their statistics over the correct clouds.

  `median` and `mean` are over the successes. `success_rate_within` is the success rate
  by number of queries: 10, 30, 100, 300 and so on, up to the largest count.
  """
  successful = counts[outcomes.is_adversarial]
  attacked = counts[outcomes.correct & outcomes.attackable]
  largest = int(attacked.max(initial=0))
  limits = [factor * 10**exponent for exponent in range(1, 9) for factor in (1, 3)]
  limits = [limit for limit in limits if limit < largest] + [largest] * (largest > 0)
  return {
    "total": int(counts.sum()),
    "median": float(np.median(successful)) if successful.size else None,
    "mean": float(successful.mean()) if successful.size else None,
    "success_rate_within": {
      str(limit): int((successful <= limit).sum()) / len(attacked) for limit in limits
    },
  }


def compute_mean_distortion(clean: HostClouds, adversarial: HostClouds) -> Distortion:
  """Returns the mean of each distortion metric, or None if any value is undefined."""
  selected = np.ones(len(clean), bool)
  batches = ragged_batches.group_by_size(clean, adversarial)
  return _compute_means(measure_distortion(clean, batches, selected), selected)


def measure_distortion(
  clean: HostClouds,
  batches: list[Batch],
  selected: Bool[np.ndarray, " b"],
  with_emd: bool = True,
) -> MetricValues:
  """Returns `metrics.distortion` of each selected finite cloud, and NaN for others."""
  distortions = {
    n: np.full(len(clean), np.nan, np.float32) for n in metrics.METRIC_NAMES
  }
  for indices, points, mask, paired in batches:
    if (is_measured := selected[indices] & np.isfinite(points).all((1, 2))).any():
      rows = clean[indices[is_measured]], points[is_measured], mask[is_measured]
      values = batching.map_rows(_measure_row, rows, static=paired)
      values["emd"] = _compute_emds(*rows[:2], np.isfinite(values["emd"]) & with_emd)
      for name in values:
        distortions[name][indices[is_measured]] = values[name]
  return distortions


def _compute_emds(
  clean: HostClouds, adversarial: HostClouds, is_defined: Bool[np.ndarray, " b"]
) -> list[float]:
  def compute_emd(i: int) -> float:
    return compute_emd_on_host(clean[i], adversarial[i]) if is_defined[i] else np.nan

  byte_count = 16 * min(clean.shape[1], MAX_MATCHED_POINTS) ** 2
  with ThreadPoolExecutor(hardware.get_worker_count(byte_count)) as pool:
    return list(pool.map(compute_emd, range(len(clean))))


def _compute_means(
  distortions: MetricValues, mask: Bool[np.ndarray, " b"]
) -> Distortion:
  means = {name: values[mask].mean(dtype=float) for name, values in distortions.items()}
  return {name: float(m) if np.isfinite(m) else None for name, m in means.items()}


def _measure_row(row: Any, _: None, paired: bool) -> dict[str, jax.Array]:
  return metrics.distortion(*row, paired=paired, with_emd=False)


def _bind_adversarial_normals(
  model: classifier.Classifier, clouds: Any, normals: Any, min_size: int
) -> classifier.Classifier:
  """Returns `model` with `normals` for `clouds`, which may differ in size."""
  if normal_inputs.get_mode(model) is None:
    return model
  clouds = [validation.validate_float_array(cloud, "adversarial") for cloud in clouds]
  normals = [validation.validate_float_array(n, "adversarial_normals") for n in normals]
  if [each.shape for each in normals] != [cloud.shape for cloud in clouds]:
    raise InputError("adversarial_normals must have the shape of adversarial.")
  shape = max(min_size, *map(len, clouds)), 3
  # A repeated row changes no point's normal.
  padded = ([np.resize(each, shape) for each in arrays] for arrays in (clouds, normals))
  model = normal_inputs.set_mode(normal_inputs.clear_reference(model), "follow")
  return normal_inputs.bind_reference(model, *padded)
