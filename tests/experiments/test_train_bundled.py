"""The program that trains the bundled classifiers, and its aligned samplings."""

import dataclasses
import json

import h5py
import numpy as np
import pytest

import pcjax
from experiments import train_bundled
from experiments.common import samplings
from pcjax.models import checkpoints
from pcjax.training import presets
from tests.support import toys

SHAPE_COUNT = 48


@pytest.fixture
def paths(tmp_path):
  """Two data sets, of which the first has mirrored clouds in another order."""
  standard, random = (
    toys.write_dataset(tmp_path / name, SHAPE_COUNT) for name in ("standard", "random")
  )
  order = np.random.default_rng(0).permutation(SHAPE_COUNT)
  with h5py.File(standard / "ply_data_train0.h5", "r+") as file:
    file["data"][...], file["label"][...] = (
      -file["data"][:][order],
      file["label"][:][order],
    )
  for directory, rows in ((standard, order), (random, range(SHAPE_COUNT))):
    names = [f"class/shape_{row}.ply" for row in rows]
    (directory / "ply_data_train_0_id2file.json").write_text(json.dumps(names))
  return standard, random


def test_both_samplings_hold_out_the_same_shapes(paths):
  standard, random = (
    data.split_holdout()[1] for data in samplings.load_aligned_samplings(*paths)
  )
  np.testing.assert_allclose(standard.clouds, -random.clouds, atol=1e-6)
  expected = pcjax.load_dataset(paths[1], "validation")
  np.testing.assert_array_equal(random.clouds, expected.clouds)


def test_samplings_without_shape_names_are_rejected(paths):
  (paths[1] / "ply_data_train_0_id2file.json").unlink()
  with pytest.raises(pcjax.InputError, match="must name the same training shapes"):
    samplings.load_aligned_samplings(*paths)


def test_base_checkpoints_train_once_and_before_their_continuations(
  paths, tmp_path, monkeypatch
):
  out, runs = tmp_path / "out", []

  def record_run(architecture, data, directory, start, other_samplings=(), **_):
    start_name = start and start.relative_to(out).as_posix()
    runs.append(
      (directory.relative_to(out).as_posix(), start_name, len(other_samplings))
    )
    directory.mkdir(parents=True)
    (directory / "record.json").touch()
    return {"validation": None, "test": None}

  monkeypatch.setattr(pcjax, "train", record_run)
  flags = f"--data={paths[0]}", f"--random_data={paths[1]}", f"--out={out}"
  for _ in range(2):
    train_bundled.main([*flags, "--models=pointnet_at,pointnet,curvenet"])
  assert runs == [
    ("base/pointnet", None, 0),
    ("base/pointnet_at", "base/pointnet", 0),
    ("pointnet_at", "base/pointnet_at", 1),
    ("pointnet", "base/pointnet", 1),
    ("curvenet", None, 1),
  ]


def test_program_has_the_size_and_recipe_of_each_bundled_classifier():
  for name, directory in checkpoints.list_bundled("classifier").items():
    record = checkpoints.read_record(directory)
    recipe = dataclasses.asdict(train_bundled.build_recipe(name))
    assert record["recipe"] == json.loads(json.dumps(recipe)), name
    config = presets.find_preset(*train_bundled.get_preset_names(name))[1].config
    assert config.items() <= record["config"].items(), name
    assert ("start" in record) == (name in train_bundled.CONTINUATIONS), name
