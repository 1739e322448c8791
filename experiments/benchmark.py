"""Times attacks in pcjax beside PyTorch, on the same weights and clouds.

  python -m experiments.benchmark --out=out/benchmark [--rows=scp] [--data=DIR]

The rows `pointnet` and `dgcnn` time one iteration of 3D-Adv on one cloud: forward pass,
loss, input gradient and Adam update. They also time the mean step at the defaults,
which linearize some steps. The rows `scp` and `cosa` time a whole attack on PointNet at
its defaults, without compilation, and report its success and distortion.
CoSA has no PyTorch baseline, and is a default row only on a GPU.

pcjax is timed through `pcjax.run`, on a CPU or on NVIDIA GPUs. PyTorch runs on the
first of those devices, in eager mode and, on a GPU, also compiled with bfloat16. It has
a process of its own, with the allocator settings that suit it best.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.metadata
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pcjax
from experiments.common import assets, harness, timing
from pcjax.errors import InputError
from pcjax.evaluation import prediction, runner
from pcjax.models import checkpoints
from pcjax.options import resolve_options
from pcjax.runtime import batching, hardware
from pcjax.types import HostClouds, HostLabels

_TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
_STEPS = {"pointnet": 500, "dgcnn": 100}
_DEFAULT_STEPS = resolve_options(pcjax.attacks.adv3d, {})["steps"]
_ROWS = (*_STEPS, "scp", "cosa")
_PRECISIONS = ("bfloat16", "float32")
# FLOPs of a forward pass's matrix products at 1,024 points, as pcjax factorizes them.
_FLOPS = {"pointnet": 2 * 0.29e9, "dgcnn": 2 * 0.90e9}

Row = dict[str, Any]


def call_pytorch(function_name: str, network: str, *arguments: Any) -> Row:
  """Calls a function of `torch_timing` for a bundled network, in a new process."""
  device = "cpu" if jax.default_backend() == "cpu" else "cuda"
  weights = checkpoints.load_checkpoint(network, "classifier")[1]
  spawn = multiprocessing.get_context("spawn")
  with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
    call = pool.submit(_import_and_call, function_name, weights, device, *arguments)
    return call.result()


def _import_and_call(function_name: str, *arguments: Any) -> Row:
  from experiments import torch_timing

  return getattr(torch_timing, function_name)(*arguments)


@contextlib.contextmanager
def select_precision(precision: str) -> Iterator[None]:
  """Makes pcjax search as on a device with, or without, fast bfloat16 products."""
  jax.clear_caches()
  with mock.patch.object(hardware, "has_bfloat16", lambda: precision == "bfloat16"):
    yield


def load_clouds(network: str, count: int, args: argparse.Namespace) -> pcjax.Dataset:
  """Returns `count` clouds, labelled with the predictions of `network`."""
  model = pcjax.load_model(network)

  def predict_labels(data: pcjax.Dataset) -> HostLabels:
    logits = prediction.predict_logits(model, data.clouds, harness.create_key())
    return logits.argmax(-1)

  if args.data is None:
    data = pcjax.sample_shapes(num_points=args.points)
  else:
    data = pcjax.load_dataset(
      args.data, "test", num_points=args.points, limit=2 * count
    )
    data = data.with_classes(model.class_names)
    data = data.take(predict_labels(data) == data.labels)
  data = data.take(np.arange(count) % len(data))
  labels = predict_labels(data)
  return dataclasses.replace(data, labels=labels, class_names=model.class_names)


def compare_steps(network: str, args: argparse.Namespace) -> Row:
  """Returns both frameworks' milliseconds per cloud and step, and the speedups."""
  data = load_clouds(network, max(8, timing.get_saturating_count(args.smoke)), args)
  steps = 1 if args.smoke else _STEPS[network]
  pytorch = call_pytorch(
    "time_steps", network, network, data.clouds, data.labels, steps
  )
  row: Row = {"pytorch_step_ms": pytorch, "pcjax": {}}
  for precision in args.precisions:
    with select_precision(precision):
      model = pcjax.load_model(network)
      time_steps = functools.partial(
        timing.time_attack, pcjax.attacks.adv3d, model, data.clouds, rounds=1
      )
      times = time_steps(steps, smoke=args.smoke, evaluation_interval=1)
      gflops = _FLOPS[network] * args.points / 1024 / times["step_ms"] / 1e6
      row["pcjax"][precision] = times | {"gflops": gflops}
      if not args.smoke:
        row["pcjax"][f"{precision}, linearized"] = time_steps(_DEFAULT_STEPS, repeats=1)
  row["speedup"] = {
    label: {
      variant: min(by_batch_size.values()) / times["step_ms"]
      for variant, by_batch_size in pytorch.items()
    }
    for label, times in row["pcjax"].items()
  }
  return row


def compare_attacks(name: str, args: argparse.Namespace) -> Row:
  """Returns the time, success and distortion of the attack `name` on PointNet."""
  data, attack = load_clouds("pointnet", args.clouds, args), pcjax.attacks.ATTACKS[name]
  options = assets.load_required_options(attack)
  options |= assets.get_smoke_options(attack, args.smoke)
  row: Row = {"clouds": len(data), "pytorch": {}, "pcjax": {}, "speedup": {}}
  if name == "scp":
    settings = resolve_options(attack, options)
    runs = call_pytorch("time_scp", "pointnet", data.clouds, data.labels, settings)
    row["pytorch"] = {variant: score_run(data, *run) for variant, run in runs.items()}
  for precision in args.precisions:
    with select_precision(precision):
      model = pcjax.load_model("pointnet")
      inputs = attack, model, data.clouds, data.labels, harness.create_key()
      # The stream compiles when it is created, and computes when it is iterated.
      compile_attack: Callable = functools.partial(
        runner.stream_results, *inputs, options, progress=False
      )
      compile_seconds = timing.time_call(compile_attack)[1]
      run_attack = functools.partial(pcjax.run, *inputs, progress=False, **options)
      result, seconds = timing.time_call(run_attack)
    figures = score_run(data, np.asarray(result.points), seconds)
    row["pcjax"][precision] = figures | {"compile_s": compile_seconds}
    row["speedup"][precision] = {
      variant: baseline["seconds_per_cloud"] / figures["seconds_per_cloud"]
      for variant, baseline in row["pytorch"].items()
    }
  return row


def score_run(data: pcjax.Dataset, adversarial: HostClouds, seconds: float) -> Row:
  """Returns the figures of a run of either framework, on pcjax's exact PointNet."""
  model = pcjax.load_model("pointnet")
  summary = pcjax.score(model, data.clouds, adversarial, data.require_labels())
  distortion = summary["distortion"] or {}
  return {
    "seconds_per_cloud": seconds / len(data),
    "success_rate": summary["success_rate"],
    **{name: distortion.get(name, np.nan) for name in ("chamfer", "hausdorff")},
  }


def _multiply_repeatedly(x: jax.Array, kernel: jax.Array, repeats: int) -> jax.Array:
  def multiply_once(_: Any, x: jax.Array) -> jax.Array:
    return jnp.matmul(
      x, kernel, precision="highest", preferred_element_type="float32"
    ).astype(x.dtype)

  return jax.lax.fori_loop(0, repeats, multiply_once, x)[0, 0]


def measure_peak_gflops(dtype: str, smoke: bool) -> float:
  """The rate of large matrix products alone, on all cores or devices."""
  size, repeats = (1024, 40) if jax.default_backend() == "cpu" else (4096, 400)
  size = 32 if smoke else size
  count = hardware.get_core_count() if hardware.is_cpu() else jax.local_device_count()
  rows, kernel = np.ones((count, size, size), dtype), np.eye(size, dtype=dtype)
  call = functools.partial(
    batching.map_rows, _multiply_repeatedly, rows, shared=kernel, static=repeats
  )
  seconds = min(timing.time_call(call)[1] for _ in range(4))
  return 2 * size**3 * repeats * count / seconds / 1e9


def print_row(name: str, row: Row) -> None:
  """Prints a line for each precision of pcjax and each variant of PyTorch."""
  print(name)
  for section, entries in row.items():
    for label, figures in entries.items() if isinstance(entries, dict) else ():
      values = ", ".join(f"{key}: {value:.3g}" for key, value in figures.items())
      if values:
        print(f"  {section}, {label}: {values}", flush=True)


def parse_flags(argv: Sequence[str]) -> argparse.Namespace:
  """Returns the flags, with the defaults that depend on the device filled in."""
  parser = harness.create_report_parser(__doc__, has_data=False)
  parser.add_argument(
    "--data",
    type=harness.parse_path,
    help="A dataset, whose test clouds replace the six procedural shapes.",
  )
  is_cpu = hardware.is_cpu()
  precisions = _PRECISIONS if hardware.has_bfloat16() else _PRECISIONS[1:]
  harness.add_list_flag(parser, "rows", _ROWS[:-1] if is_cpu else _ROWS)
  harness.add_list_flag(parser, "precisions", precisions if is_cpu else precisions[:1])
  harness.add_count_flag(parser, "points", 1024, "points per cloud")
  cloud_count = timing.get_saturating_count(smoke=False)
  harness.add_count_flag(parser, "clouds", cloud_count, "clouds of a whole attack")
  parser.add_argument(
    "--rehearse", action="store_true", help="Run the GPU code path on the CPU."
  )
  args = parser.parse_args(argv)
  for flag, choices in (("rows", _ROWS), ("precisions", precisions)):
    if unknown := [name for name in vars(args)[flag] if name not in choices]:
      raise InputError(
        f"--{flag} must be among {', '.join(choices)}, not {unknown[0]}."
      )
  return args


def main(argv: Sequence[str]) -> None:
  os.environ.update(_TUNED_ALLOCATOR)  # Read at start-up, so by PyTorch's process.
  os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the GPU.
  args = parse_flags(argv)
  if args.rehearse:
    vars(hardware)["is_cpu"] = lambda: False
  with harness.open_report("benchmark", args) as report:
    report["peak_gflops"] = {
      dtype: measure_peak_gflops(dtype, args.smoke) for dtype in args.precisions
    }
    report["torch"], report["points"] = importlib.metadata.version("torch"), args.points
    report["data"] = args.data.name if args.data else "procedural shapes"
    for name in args.rows:
      report[name] = (compare_steps if name in _STEPS else compare_attacks)(name, args)
      print_row(name, report[name])


if __name__ == "__main__":
  harness.run_program(main)
