"""Times an attack through `pcjax.run`, as a user would call it."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import pcjax
from experiments.common import harness
from pcjax.evaluation import prediction
from pcjax.runtime import batching, hardware
from pcjax.types import HostClouds


def get_saturating_count(smoke: bool) -> int:
  """Returns the number of clouds that saturates every core or accelerator."""
  if hardware.is_cpu() or smoke:
    return 2 * hardware.get_core_count()
  return batching.MAX_BATCH_SIZE * jax.local_device_count()


def time_call[ResultT](function: Callable[[], ResultT]) -> tuple[ResultT, float]:
  """Returns the result of `function`, and the seconds that it took."""
  start_time = time.perf_counter()
  return function(), time.perf_counter() - start_time


def time_attack(
  attack: Any,
  model: pcjax.Classifier,
  clouds: HostClouds,
  steps: int,
  repeats: int = 3,
  smoke: bool = False,
  **options: Any,
) -> dict[str, float]:
  """Returns milliseconds per cloud and step, with set-up, and compilation seconds."""
  cloud_count = get_saturating_count(smoke)
  clouds = np.resize(clouds, (cloud_count, *clouds.shape[1:]))
  key = harness.create_key()
  labels = prediction.predict_logits(model, clouds, key).argmax(-1)  # None is skipped.
  options |= {"steps": 2 if smoke else steps, "progress": False}
  inputs = attack, model, clouds, labels, key
  call = functools.partial(pcjax.run, *inputs, **options)
  seconds = [time_call(call)[1] for _ in range(2 if smoke else repeats + 1)]
  warm_seconds = statistics.median(seconds[1:])
  return {
    "step_ms": 1e3 * warm_seconds / (options["steps"] * cloud_count),
    "compile_s": seconds[0] - warm_seconds,
  }
