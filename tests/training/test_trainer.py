"""`pcjax.train`: learning, resuming and the stored checkpoint."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import chex
import numpy as np
import pytest

import pcjax
from pcjax import InputError
from pcjax.data.dataset import get_validation_mask
from pcjax.models import checkpoints, registry
from pcjax.models.layers import dense
from pcjax.models.network import (
  ClassifierSettings,
  Network,
)
from pcjax.options import Count
from pcjax.training import presets, trainer
from pcjax.training.presets import PRESETS
from pcjax.training.recipes import Stage
from tests.support import toys
from tests.support.network_references import (
  TINY_CONFIGS,
)

RECIPE = dataclasses.replace(
  PRESETS["pointnet"]["quick"].recipe,
  stages=(Stage(0.5, 4, 3e-3),),
  batch_size=32,
  largest_muon_kernel=10_000,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToySettings(ClassifierSettings):
  width: Count = 16


class Toy(Network):
  """A user's network, without presets."""

  architecture = "toy"
  settings: ToySettings

  def create_layers(self, settings, rngs):
    self.pooled = dense.Dense(3, settings.width, rngs=rngs)
    self.out = dense.build_linear(settings.width, settings.num_classes, rngs=rngs)

  def __call__(self, points, key=None):
    return self.out(self.pooled.apply_and_max_pool(points))


@pytest.fixture(scope="module", autouse=True)
def register_toy():
  with pytest.MonkeyPatch.context() as monkeypatch:
    monkeypatch.setitem(registry.ARCHITECTURES, "toy", Toy)
    yield


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
  directory = toys.write_dataset(
    tmp_path_factory.mktemp("datasets"), train=400, test=30
  )
  return pcjax.load_dataset(directory, "train"), pcjax.load_dataset(directory, "test")


@pytest.fixture(scope="module")
def checkpoint(datasets, tmp_path_factory):
  out = tmp_path_factory.mktemp("checkpoint")
  pcjax.train("toy", datasets[0], out, test_data=datasets[1], recipe=RECIPE)
  return out


def test_record_has_the_accuracy_of_the_stored_weights(datasets, checkpoint):
  model, record = (
    pcjax.load_model(checkpoint),
    checkpoints.load_checkpoint(checkpoint, "classifier")[0],
  )
  accuracy = np.mean(model(datasets[1].clouds).argmax(-1) == datasets[1].labels)
  assert record["test"]["accuracy"] == pytest.approx(float(accuracy))
  assert accuracy > 0.9
  assert (model.class_names, model.num_points) == (("wide", "tall", "deep"), 64)
  assert (record["training_clouds"], record["validation"]["clouds"]) == (380, 20)


def test_checkpoint_does_not_contain_its_path(checkpoint):
  for directory in (
    checkpoint,
    *checkpoints.list_bundled("classifier", "prior").values(),
  ):
    for file in filter(Path.is_file, directory.rglob("*")):
      assert b"/arrays" not in file.read_bytes(), file


def test_interrupted_run_resumes_to_the_same_weights(
  datasets, checkpoint, tmp_path, monkeypatch
):
  save_state, saved_epochs = trainer._save_state, []

  def save_then_interrupt(directory, epochs, state):
    save_state(directory, epochs, state)
    saved_epochs.append(epochs)
    if epochs == 2:
      raise KeyboardInterrupt

  monkeypatch.setattr(trainer, "_save_state", save_then_interrupt)
  with pytest.raises(KeyboardInterrupt):
    pcjax.train("toy", datasets[0], tmp_path, recipe=RECIPE)
  with pytest.raises(InputError, match="not a finished checkpoint"):
    pcjax.load_model(tmp_path)
  with pytest.raises(InputError, match="other data or settings"):
    pcjax.train("toy", datasets[0].take(slice(300)), tmp_path, recipe=RECIPE)
  pcjax.train("toy", datasets[0], tmp_path, recipe=RECIPE)
  assert saved_epochs == [1, 2, 3, 4]
  chex.assert_trees_all_equal(
    *(checkpoints.load_checkpoint(f, "classifier")[1] for f in (tmp_path, checkpoint))
  )


def test_each_epoch_draws_each_shape_from_one_sampling(datasets, tmp_path, monkeypatch):
  data, batches = datasets[0], []
  row_indices = np.arange(len(data), dtype=np.float32)[:, None, None]
  first, second = (
    dataclasses.replace(data, clouds=0 * data.clouds + sign * (row_indices + 1))
    for sign in (1, -1)
  )

  def record_batch(state, clouds, labels, key):
    batches.append((np.asarray(clouds)[:, 0, 0], np.asarray(labels)))
    return state, 0.0

  monkeypatch.setattr(trainer, "_build_step", lambda *_: record_batch)
  recipe = dataclasses.replace(RECIPE, stages=(Stage(0.5, 2, 0.0),), batch_size=38)
  pcjax.train("toy", first, tmp_path, other_samplings=[second], recipe=recipe)
  values, labels = (np.reshape(part, (2, -1)) for part in zip(*batches, strict=True))
  rows = np.abs(values).astype(int) - 1
  np.testing.assert_array_equal(labels, data.labels[rows])
  training_rows = np.flatnonzero(~get_validation_mask(data.labels))
  np.testing.assert_array_equal(np.sort(rows), [training_rows] * 2)
  is_first = np.take_along_axis(values > 0, rows.argsort(), 1)
  assert is_first.mean() == pytest.approx(0.5, abs=0.1)
  assert (is_first[0] != is_first[1]).mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
  ("rows", "message"),
  [(slice(300), "has clouds of shape"), (slice(None, None, -1), "row for row")],
)
def test_unaligned_sampling_is_rejected(datasets, tmp_path, rows, message):
  with pytest.raises(InputError, match=message):
    pcjax.train("toy", datasets[0], tmp_path, other_samplings=[datasets[0].take(rows)])
  assert not list(tmp_path.iterdir())


def test_finished_checkpoint_is_not_overwritten(datasets, checkpoint):
  with pytest.raises(InputError, match="not empty"):
    pcjax.train("toy", datasets[0], checkpoint, recipe=RECIPE)


def test_training_can_start_from_a_checkpoint(datasets, checkpoint, tmp_path):
  recipe = dataclasses.replace(RECIPE, stages=(Stage(0.5, 1, 0.0),))
  record = pcjax.train(
    "toy", datasets[0], tmp_path, recipe=recipe, start=checkpoint, seed=1
  )
  assert record["start"]["name"] == checkpoint.name
  before, after = (
    checkpoints.load_checkpoint(f, "classifier")[1] for f in (checkpoint, tmp_path)
  )
  np.testing.assert_array_equal(after["out.kernel"], before["out.kernel"])


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"format_version": 2}, "upgrade pcjax"),
    ({"kind": "prior"}, "of kind 'prior'"),
    ({"config": {"num_classes": 5}}, r"out.bias has shape \(3,\), not \(5,\)"),
    ({"architecture": "dgcnn", "config": {}}, "lacks edges.0.kernel"),
  ],
)
def test_mismatched_checkpoint_is_rejected(checkpoint, tmp_path, change, message):
  record = json.loads((checkpoint / "record.json").read_text())
  (tmp_path / "record.json").write_text(json.dumps(record | change))
  (tmp_path / "arrays").symlink_to(checkpoint / "arrays")
  with pytest.raises(InputError, match=message):
    pcjax.load_model(tmp_path)


def test_network_without_presets_gets_the_default_recipe():
  name, preset = presets.find_preset("toy")
  assert (name, preset.config, preset.recipe.objective.metric) == (
    "default",
    {},
    "accuracy",
  )
  with pytest.raises(InputError, match="preset of toy 'published'"):
    presets.find_preset("toy", "published")


@pytest.mark.parametrize(("is_cpu", "max_pending_steps"), [(True, 0), (False, 8)])
def test_host_waits_for_a_cpu_but_runs_ahead_of_an_accelerator(
  datasets, tmp_path, monkeypatch, is_cpu, max_pending_steps
):
  losses, pending_counts = [], []

  class Loss(float):
    def block_until_ready(self):
      pending_counts.append(len(losses) - 1 - int(self))

  def run_step(state, *batch):
    losses.append(Loss(len(losses)))
    return state, losses[-1]

  monkeypatch.setattr(trainer, "_build_step", lambda *args: run_step)
  monkeypatch.setattr(trainer, "hardware", mock.Mock(is_cpu=lambda: is_cpu))
  pcjax.train("toy", datasets[0], tmp_path, recipe=RECIPE.with_epochs(1))
  assert pending_counts == [min(step, max_pending_steps) for step in range(380 // 32)]


def test_non_finite_loss_stops_training(datasets, tmp_path, monkeypatch):
  monkeypatch.setattr(
    trainer, "_build_step", lambda *args: lambda state, *batch: (state, np.nan)
  )
  with pytest.raises(InputError, match="diverged in epoch 1/4"):
    pcjax.train("toy", datasets[0], tmp_path, recipe=RECIPE)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
  ("name", "preset", "config", "bound"),
  [
    ("pointnet", "adversarial", {"transforms": 0}, 0.9),
    ("latent_3d", None, {}, 0.012),
    ("point_flow", None, {"encoder_width": 8, "width": 16, "steps": 1}, 0.05),
    ("pu_net", None, {"width": 4, "k": 4}, 0.1),
  ],
)
def test_auxiliary_networks_learn(datasets, tmp_path, name, preset, config, bound):
  recipe = presets.find_preset(name, preset)[1].recipe
  recipe = dataclasses.replace(recipe, stages=(Stage(1, 4, 3e-3),), batch_size=32)
  arguments = {
    "test_data": datasets[1],
    "preset": preset,
    "config": config,
    "recipe": recipe,
  }
  metrics = pcjax.train(name, datasets[0], tmp_path, **arguments)["test"]
  assert metrics["accuracy"] > bound if preset else metrics["chamfer"] < bound


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("architecture", ["pointnet", "dgcnn"])
def test_default_objective_learns_from_subsampled_clouds(
  datasets, tmp_path, architecture
):
  objective = presets.find_preset(architecture)[1].recipe.objective
  arguments = {
    "config": TINY_CONFIGS[architecture],
    "recipe": dataclasses.replace(RECIPE, objective=objective),
  }
  record = pcjax.train(
    architecture, datasets[0], tmp_path, test_data=datasets[1], **arguments
  )
  assert record["test"]["accuracy"] > 0.9
  assert TINY_CONFIGS[architecture].items() <= record["config"].items()


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.CLASSIFIERS)
@pytest.mark.usefixtures("quick_compile")
def test_each_published_recipe_learns_on_two_devices(datasets, tmp_path, name):
  epoch_count = 30 if name == "pointconv" else 12  # Its dropout rate is 0.7.
  recipe = PRESETS[name]["published"].recipe.with_epochs(epoch_count)
  record = pcjax.train(
    name,
    datasets[0],
    tmp_path,
    test_data=datasets[1],
    preset="published",
    config=TINY_CONFIGS[name],
    recipe=recipe,
  )
  # Rotation about y, in PointNet's recipe, makes two of the three classes equal.
  assert record["test"]["accuracy"] > 0.6
  assert record["device"].startswith("2 x")
