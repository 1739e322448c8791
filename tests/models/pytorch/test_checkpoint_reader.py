"""Reading the files of `torch.save`."""

import argparse
import collections
import os

import numpy as np
import pytest

import pcjax
from pcjax import InputError
from pcjax.models.pytorch import checkpoint_reader

LEARNING3D = "checkpoints/learning3d_pointnet_mn40/best_model.t7"


@pytest.mark.parametrize("byte_count", [0, 1, 100, 5000, -1])
def test_truncated_file_is_rejected(shared, tmp_path, byte_count):
  (tmp_path / "truncated.t7").write_bytes(
    (shared / LEARNING3D).read_bytes()[:byte_count]
  )
  with pytest.raises(InputError, match=r"Cannot read .*truncated\.t7"):
    pcjax.import_torch(tmp_path / "truncated.t7")


class CreatesDirectoryOnLoad:
  def __init__(self, path):
    self.path = path

  def __reduce__(self):
    return os.mkdir, (str(self.path),)


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [True, False])
def test_reader_matches_pytorch_without_executing_code(tmp_path, zipped):
  torch = pytest.importorskip("torch")
  base = torch.randn(6, 5)
  tensors = collections.OrderedDict(
    strided=base.T[1:, ::2],
    shared=base[2],
    parameter=torch.nn.Parameter(base.double()),
    half=base.half(),
    bfloat16=base.bfloat16(),
    count=torch.tensor(7),
    empty=torch.zeros(0, 3),
  )
  extras = {
    "accuracy": np.float64(0.9),
    "history": np.arange(3),
    "arguments": argparse.Namespace(k=20, path=tmp_path, seen={1, 2}),
    "counts": collections.defaultdict(list, a=[1]),
    "device": torch.device("cpu"),
    "callable": CreatesDirectoryOnLoad(tmp_path / "ran"),
  }
  file = tmp_path / "model.pth"
  torch.save({"net": tensors, **extras}, file, _use_new_zipfile_serialization=zipped)
  actual = checkpoint_reader.read_checkpoint(file)
  assert not (tmp_path / "ran").exists()
  assert list(actual) == [f"net/{key}" for key in tensors]
  for key, tensor in tensors.items():
    np.testing.assert_array_equal(
      np.float64(actual[f"net/{key}"]), tensor.detach().double()
    )

  module = torch.nn.DataParallel(
    torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
  )
  torch.save(module, file, _use_new_zipfile_serialization=zipped)
  np.testing.assert_equal(
    checkpoint_reader.read_checkpoint(file),
    {k: v.numpy() for k, v in module.state_dict().items()},
  )


Snapshot = collections.namedtuple("Snapshot", "epoch weights")


class CustomDict(dict):
  pass


class CustomList(list):
  pass


@pytest.mark.slow
@pytest.mark.parametrize(
  ("wrap", "prefix"),
  [
    (lambda weights: {"state_dict": [weights]}, "state_dict/0/"),
    (lambda weights: (weights, 3), "0/"),
    (lambda weights: collections.defaultdict(list, net=weights), "net/"),
    (lambda weights: Snapshot(3, weights), "1/"),
    (lambda weights: argparse.Namespace(net=weights), "net/"),
    (lambda weights: CustomList([3, weights]), "1/"),
    (CustomDict, ""),
  ],
)
def test_weights_are_found_in_any_container(tmp_path, wrap, prefix):
  torch = pytest.importorskip("torch")
  weights = torch.nn.Linear(3, 4).state_dict()
  torch.save(wrap(weights), tmp_path / "model.pth")
  np.testing.assert_equal(
    checkpoint_reader.read_checkpoint(tmp_path / "model.pth"),
    {prefix + key: tensor.numpy() for key, tensor in weights.items()},
  )
