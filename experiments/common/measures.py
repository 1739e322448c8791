"""A run's measurements: each has a `value`, and most have a 95% `interval`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial import KDTree

from experiments.common.runs import RunCache, RunOutput
from pcjax import metrics
from pcjax.evaluation import ragged_batches, scoring, significance
from pcjax.evaluation.statistics import Rate
from pcjax.evaluation.transfer_matrix import TransferMatrix

Measurement = dict[str, Any]
Measurements = dict[str, Measurement]


def measure_rate(outcomes: Bool[np.ndarray, " trials"]) -> Measurement:
  """Returns the fraction of true `outcomes`, with counts and the Wilson interval."""
  rate = Rate.from_outcomes(outcomes)
  return {
    "value": rate.fraction,
    "interval": rate.interval,
    "counts": (rate.count, rate.total),
  }


def measure_mean(values: Float[np.ndarray, " b"]) -> Measurement:
  """Returns the mean with a bootstrap interval, or None if any value is not finite."""
  if not len(values) or not np.isfinite(values).all():
    return {"value": None}
  interval = significance.compute_bootstrap_interval(values)
  return {"value": float(values.mean()), "interval": interval, "clouds": len(values)}


def average_rates(rates: Sequence[Measurement]) -> Measurement:
  """Returns the mean of several models' rates on the same clouds.

  Their outcomes are correlated, so the interval uses one model's number of clouds.
  """
  if not rates or any(rate["value"] is None for rate in rates):
    return {"value": None}
  fraction = float(np.mean([rate["value"] for rate in rates]))
  count, total = np.sum([rate["counts"] for rate in rates], 0).tolist()
  cloud_count = total / len(rates)
  interval = metrics.wilson_interval(fraction * cloud_count, cloud_count)
  return {"value": fraction, "interval": interval, "counts": (count, total)}


def measure_run(
  cache: RunCache,
  output: RunOutput,
  target_models: Sequence[str] = (),
  with_emd: bool = False,
) -> Measurements:
  """Measures the success rate on each model, the distortion and the time.

  `fooled/METRIC` is the mean over the clouds that the source model classifies correctly
  when clean and incorrectly when attacked. `all/METRIC` is the mean over all clouds,
  and `worst/METRIC` the maximum. A rate's `outcomes` has one character per cloud, for
  sign tests: 1 if it is fooled, 0 if not, and - if it is misclassified when clean.
  """
  run, data, result, seconds_per_cloud = output
  models = {name: cache.assets.load_model(name) for name in (run.model, *target_models)}
  row = _get_transfer_matrix(cache, len(data)).compute_row(
    models, result.points, result.mask
  )
  measurements: Measurements = {"seconds": {"value": seconds_per_cloud}}
  for name, (correct, _, success) in row.items():
    outcomes = "".join(np.where(correct, np.where(success, "1", "0"), "-"))
    measurements[name] = measure_rate(success[correct]) | {"outcomes": outcomes}
  measurements["success"] = measurements[run.model]

  batches = ragged_batches.group_by_size(data.clouds, result.points, result.mask)
  distortion = dict(
    scoring.measure_distortion(data.clouds, batches, np.ones(len(data), bool), with_emd)
  )
  distortion["one_way_hausdorff"] = np.array(
    [
      KDTree(clean).query(adversarial)[0].max() ** 2
      for clean, adversarial in zip(data.clouds, result.points, strict=True)
    ]
  )
  for name, values in distortion.items():
    measurements[f"fooled/{name}"] = measure_mean(values[row[run.model].is_adversarial])
    measurements[f"all/{name}"] = measure_mean(values)
    measurements[f"worst/{name}"] = {"value": float(values.max())}
  return measurements


@functools.cache
def _get_transfer_matrix(cache: RunCache, cloud_count: int) -> TransferMatrix:
  data = cache.assets.test.take(slice(cloud_count))
  return TransferMatrix(data.clouds, data.require_labels(), cache.key)
