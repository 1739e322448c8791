"""The commands, end to end."""

import json

import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import pytest
import trimesh

import pcjax
from pcjax.storage import filesystem
from tests.support import toys
from tests.support.subprocesses import STORED_RUNS
from tests.support.toy_runs import ATTACK, write_attack_inputs

pytestmark = pytest.mark.usefixtures("quick_compile")


def read_summary(directory):
  return json.loads((directory / "summary.json").read_text())


def test_attack_writes_results_that_survive_rescoring(
  run_cli, tmp_path, pointnet, shapes
):
  stdout = run_cli(
    "attack --attack=adv3d --options=rounds=1,steps=40 --limit=3 --out=run"
  )
  assert stdout.startswith("Model: pointnet\nClean accuracy: 100.0% (3/3")
  arrays, summary = (
    np.load(tmp_path / "run/results.npz"),
    read_summary(tmp_path / "run"),
  )
  np.testing.assert_array_equal(arrays["clean"], shapes.clouds[:3])
  np.testing.assert_array_equal(arrays["clean_prediction"], arrays["label"])
  np.testing.assert_array_equal(
    arrays["prediction"], pointnet(arrays["adversarial"]).argmax(-1)
  )
  np.testing.assert_array_equal(
    arrays["success"], arrays["prediction"] != arrays["label"]
  )
  assert arrays["mask"].shape == (3, 1024)
  assert summary["success_rate"] == arrays["success"].mean() > 0
  assert summary["settings"]["options"]["steps"] == 40
  rescored = json.loads(run_cli("score --results=run --json"))
  assert rescored.pop("attacked_model") == summary["model"]
  assert rescored == {name: summary[name] for name in rescored}
  stdout = run_cli("predict --data=run/results.npz")
  assert f"chair: {pointnet.class_name(arrays['prediction'][0])} " in stdout
  picture = matplotlib.image.imread(tmp_path / "run/clouds.png")
  assert (picture[..., 0] - picture[..., 2] > 0.4).sum() > 500  # Moved points are red.


def test_output_is_replaced_only_with_overwrite(run_cli, tmp_path):
  (tmp_path / "run").mkdir()
  (tmp_path / "run/notes.txt").write_text("user")
  write_attack_inputs(tmp_path)
  command = f"{ATTACK} --limit=3 --out=run"
  assert "not empty" in run_cli(command, 2)
  with filesystem.lock_directory(tmp_path / "run"):
    assert "Another pcjax process" in run_cli(f"{command} --overwrite", 2)
  assert not (tmp_path / "run/results.npz").exists()
  run_cli(f"{command} --overwrite")
  assert len(np.load(tmp_path / "run/results.npz")["label"]) == 3
  assert (tmp_path / "run/notes.txt").read_text() == "user"


def test_file_is_attacked_in_its_original_units(run_cli, tmp_path, shapes):
  millimetres = 500 * np.float64(shapes.clouds[0][:, [0, 2, 1]]) + [1e4, 0, 300]
  trimesh.PointCloud(millimetres).export(tmp_path / "my $\\chair{$.ply")
  stdout = run_cli(
    r"attack --data='my $\chair{$.ply' --out=run --attack=adv3d "
    "--options=rounds=1,steps=5,epsilon=0.01,target=stool"
  )
  assert "Taking z as up" in stdout
  assert ".ply: chair (" in stdout
  assert "if y is up" in stdout
  arrays = np.load(tmp_path / "run/results.npz")
  displacements = np.linalg.norm(
    arrays["adversarial_in_input_frame"][0] - millimetres, axis=-1
  )
  assert displacements.max() == pytest.approx(5, abs=0.01)
  assert arrays["class_names"][arrays["target"][0]] == "stool"


def test_custom_model_and_attack_load_by_import_path(run_cli, tmp_path):
  (tmp_path / "custom.py").write_text(
    "import pcjax\n"
    "from tests.support import toys\n"
    "def build_model():\n"
    "  return toys.make_smooth_model()\n"
    "def shift(model, points, label, key, *, offset=0.0):\n"
    "  goal = pcjax.attacks.Goal(label)\n"
    "  return pcjax.attacks.conclude(model, goal, points + offset, key)\n"
  )
  run_cli(
    "attack --model=custom:build_model --attack=custom:shift --out=run "
    "--options=offset=0.25"
  )
  arrays = np.load(tmp_path / "run/results.npz")
  np.testing.assert_array_equal(arrays["adversarial"], arrays["clean"] + 0.25)
  np.testing.assert_array_equal(
    arrays["label"], toys.predict_labels(toys.make_smooth_model(), arrays["clean"])
  )


def test_large_file_is_subsampled_with_a_notice(run_cli, tmp_path):
  np.save(tmp_path / "scan.npy", toys.make_clouds(1, points=200_000)[0])
  stdout = run_cli("predict --data=scan.npy")
  assert "200,000 points are sampled down to 1,024" in stdout


@pytest.mark.slow
def test_train_prior_and_cosa_on_a_custom_dataset(run_cli, tmp_path):
  toys.write_dataset(tmp_path / "dataset")
  options = "--options=num_patches=4,num_centers=8,depth=1,width=48,latent_size=16"
  assert "test accuracy" in run_cli("train --data=dataset --out=model --epochs=1")
  run_cli(
    f"train --model=point_mae {options} --data=dataset --out=autoencoder --epochs=1"
  )
  run_cli("prior --data=dataset --autoencoder=autoencoder --prototypes=2 --out=prior")
  assert pcjax.load_prior(tmp_path / "prior").prototypes.shape == (3, 2, 16)
  attack = "attack --attack=cosa --model=model --data=dataset --options=steps=3"
  assert "the prior lacks: 'wide'" in run_cli(f"{attack} --out=rejected", 2)
  run_cli(f"{attack} --prior=prior --out=run")
  assert np.load(tmp_path / "run/results.npz")["adversarial"].shape == (8, 64, 3)
  assert str(tmp_path) not in (tmp_path / "prior/record.json").read_text()


@pytest.mark.parametrize("run", STORED_RUNS, ids=lambda path: path.name)
def test_run_of_every_release_is_rescored(run):
  stored = np.load(run / "results.npz")
  [clean], [label], [prediction] = (stored[n] for n in ("clean", "label", "prediction"))

  def predict_as_stored(points):
    """Stands for the attacked weights, which a later release may have retrained."""
    return jax.nn.one_hot(jnp.where((points == clean).all(), label, prediction), 40)

  rescored = pcjax.score_files(predict_as_stored, results=run)
  assert rescored["success_rate"] == read_summary(run)["success_rate"]
  for name, expected in read_summary(run)["distortion"].items():
    assert rescored["distortion"][name] == pytest.approx(expected, rel=1e-4)
