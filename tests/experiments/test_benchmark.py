"""The benchmark, and its PyTorch baselines against pcjax and NumPy."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from experiments import benchmark
from pcjax.errors import InputError
from pcjax.models import checkpoints
from pcjax.options import resolve_options
from pcjax.runtime import hardware
from tests.support.subprocesses import run_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compile")]


@pytest.fixture(scope="module")
def torch():
  """PyTorch on one thread, since its threads busy-wait for cores that workers share."""
  torch = pytest.importorskip("torch")
  thread_count = torch.get_num_threads()
  torch.set_num_threads(1)
  yield torch
  torch.set_num_threads(thread_count)


def build_baseline(name):
  from experiments import torch_baseline

  weights = checkpoints.load_checkpoint(name, "classifier")[1]
  return torch_baseline.build_equivalent(name, weights).requires_grad_(False)


@pytest.mark.parametrize("name", ["pointnet", "dgcnn"])
def test_pytorch_baseline_computes_the_same_logits(torch, name, shapes):
  logits = build_baseline(name)(torch.tensor(shapes.clouds[:2]).mT)
  expected = pcjax.load_model(name)(shapes.clouds[:2])
  np.testing.assert_allclose(logits, expected, atol=5e-3)


@given(seed=st.integers(0, 2**16), limit=st.integers(1, 10))
def test_pytorch_selection_keeps_the_block_positive_definite(torch, seed, limit):
  from experiments.torch_scp import select_positive_definite_subset

  samples = np.random.default_rng(seed).normal(size=(2, 30, 30))
  hessians = samples + samples.mT
  masks = select_positive_definite_subset(torch.tensor(hessians), 6.0, limit)
  for hessian, mask in zip(hessians + 6 * np.eye(30), masks.numpy(), strict=True):
    expected = np.zeros(10, bool)
    for index in range(10):
      rows = np.repeat(expected | (np.arange(10) == index), 3)
      is_positive = np.linalg.eigvalsh(hessian[rows][:, rows])[0] > 0
      expected[index] = is_positive and expected.sum() < limit
    np.testing.assert_array_equal(mask, expected)


def test_pytorch_scp_moves_few_points_and_fools_the_network(torch):
  from experiments import torch_scp

  overrides = {"rounds": 3, "steps": 30, "candidates": 8, "max_points": 8}
  settings = resolve_options(pcjax.attacks.scp, overrides)
  names = (field.name for field in dataclasses.fields(torch_scp.Options))
  options = torch_scp.Options(**{name: settings[name] for name in names})
  network = build_baseline("pointnet")
  clean = torch.tensor(pcjax.sample_shapes(num_points=64).clouds[:2])
  labels = network(clean.mT).argmax(1)
  torch.manual_seed(0)
  points = torch_scp.Attack(network, compiled=False).run(clean, labels, options)
  assert (network(points.mT).argmax(1) != labels).all()
  assert ((points != clean).any(2).sum(1) <= 8).all()


def test_benchmark_runs_the_gpu_code_path(torch, tmp_path):
  # In a subprocess, because --rehearse patches the backend detection.
  flags = "--smoke", "--rehearse", "--points=64", "--clouds=2", f"--out={tmp_path}"
  selection = "--rows=pointnet,scp", "--precisions=float32"
  run_python("-m", "experiments.benchmark", *flags, *selection, OMP_NUM_THREADS="1")
  report = json.loads((tmp_path / "benchmark.json").read_text())
  assert "dgcnn" not in report
  for name in ("pointnet", "scp"):
    assert report[name]["speedup"]["float32"]["frozen_weights"] > 0
  for figures in report["scp"]["pcjax"]["float32"], *report["scp"]["pytorch"].values():
    assert {"seconds_per_cloud", "success_rate", "chamfer"} <= figures.keys()


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_default_precisions_are_those_of_the_device(monkeypatch, has_bfloat16):
  monkeypatch.setattr(hardware, "is_cpu", lambda: True)
  monkeypatch.setattr(hardware, "has_bfloat16", lambda: has_bfloat16)
  precisions = benchmark.parse_flags(["--out=unused"]).precisions
  assert precisions == ["bfloat16"] * has_bfloat16 + ["float32"]
  with pytest.raises(InputError, match=r"--rows must be among .*, not pct"):
    benchmark.parse_flags(["--out=unused", "--rows=scp,pct"])
