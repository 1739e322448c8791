"""Commands keep their inputs, store no directory, and print names as text."""

import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import pcjax
from pcjax.models import checkpoints
from pcjax.storage import manifest, results_file, signatures
from pcjax.workflows import inputs
from tests.support import toys

pytestmark = pytest.mark.usefixtures("quick_compile")
STORED = Path(__file__).parents[1] / "stored"
MODULE = """
import jax.numpy as jnp, pcjax, network
def build_model():
  names = ("a\\x1b[2Jb", "c\\x1b]0;d\\x07", "e\\x9b2J\\r")
  return pcjax.as_classifier(network.classify, class_names=names, num_points=64)
def shift(model, points, label, key, *, table=None):
  return points + 0.01
"""
NETWORK = "def classify(points): return points.clip(max={limit}).max(0)"
ATTACK = "attack --model=custom:build_model --attack=custom:shift"


@pytest.fixture(autouse=True)
def user_modules(tmp_path):
  (tmp_path / "custom.py").write_text(MODULE)
  (tmp_path / "network.py").write_text(NETWORK.format(limit=5))


@pytest.mark.filterwarnings("ignore:.*is skipped")
def test_run_stores_no_directory_and_is_reused_until_an_import_changes(
  run_cli, tmp_path
):
  (data := tmp_path / "private scans").mkdir()
  np.save(data / "chair.npy", toys.make_clouds(1)[0])
  (data / "broken.h5").write_text("not HDF5")
  command = f"{ATTACK} '--data={data}' --options=table={tmp_path}/custom.py --out=run"
  output = run_cli(command)
  assert all(line.isprintable() for line in output.split("\n"))
  assert "\\x" in output
  files = set(filter(Path.is_file, (tmp_path / "run").rglob("[!.]*")))
  for file in files:
    assert tmp_path.name.encode() not in file.read_bytes(), file
  summary = json.loads((tmp_path / "run/summary.json").read_text())
  assert summary["settings"]["data"] == "private scans"
  assert set(signatures.find_output_files(tmp_path / "run", "results")) == files
  assert len(manifest.find_owned_paths(tmp_path / "run", "results")) == len(files)

  assert "Reused the stored results" in run_cli(command)
  (tmp_path / "run/report.html").unlink()
  assert "report.html is missing" in run_cli(command, 2)
  (tmp_path / "network.py").write_text(NETWORK.format(limit=50))  # The same logits.
  del sys.modules["custom"], sys.modules["network"]
  assert "other data or settings: model" in run_cli(command, 2)


@pytest.mark.parametrize("command", ["attack", "evaluate"])
@pytest.mark.parametrize("data", ["run", "run/results.npz", "run/adversarial"])
def test_command_does_not_replace_its_input(run_cli, tmp_path, command, data):
  shutil.copytree(STORED / "version_1_with_ply", tmp_path / "run")
  output = run_cli(f"{command} --data={data} --out=run --overwrite", 2)
  assert "would replace the input" in output


@pytest.mark.parametrize(
  ("command", "path"),
  [
    ("attack --data=clouds.csv", "clouds.csv"),
    ("attack --data=absent", "summary.json"),
    ("evaluate --data=absent", "by_points/results.npz"),
    ("train --data=absent", "arrays/user.npy"),
    ("prior --data=absent", "record.json"),
    ("import --checkpoint=absent", "arrays/user.npy"),
  ],
)
def test_conflict_is_rejected_before_loading(run_cli, tmp_path, command, path):
  (tmp_path / path).parent.mkdir(exist_ok=True)
  (tmp_path / path).write_text("user")
  [line] = run_cli(f"{command} --out=. --overwrite", 2).splitlines()
  assert Path(path).parts[0] in line
  assert (tmp_path / path).read_text() == "user"


def test_save_results_rejects_clouds_in_another_order(tmp_path):
  data = pcjax.sample_shapes(num_points=toys.POINTS)
  result = types.SimpleNamespace(points=data.clouds[::-1], mask=None)
  with pytest.raises(pcjax.InputError, match="same order"):
    pcjax.save_results(tmp_path / "run", toys.make_smooth_model(), data, result)
  assert not (tmp_path / "run").exists()


def test_build_prior_does_not_replace_its_autoencoder(tmp_path):
  source = checkpoints.find_directory("advpc", "autoencoder")
  directory = shutil.copytree(source, tmp_path / "autoencoder")
  data = pcjax.sample_shapes(num_points=64)
  with pytest.raises(pcjax.InputError, match="would replace the input"):
    pcjax.build_prior(data, directory, autoencoder=directory, overwrite=True)


def test_train_does_not_replace_its_start_checkpoint(tmp_path, shapes):
  source = checkpoints.find_directory("pointnet", "classifier")
  directory = shutil.copytree(source, tmp_path / "model")
  config = checkpoints.read_record(source)["config"]
  del config["num_classes"]
  with pytest.raises(pcjax.InputError, match="would replace the input"):
    pcjax.train(
      "pointnet", shapes, directory, config=config, start=directory, overwrite=True
    )


@pytest.mark.parametrize("workflow", ["save_results", "run_attack", "evaluate"])
@pytest.mark.parametrize(
  ("stored_name", "run_path"), [("version_1", "."), ("audit_version_1", "by_points")]
)
def test_python_call_does_not_replace_the_run_of_its_dataset(
  tmp_path, pointnet, workflow, stored_name, run_path
):
  directory = shutil.copytree(STORED / stored_name, tmp_path / "run")
  data = pcjax.load_clouds(directory / run_path)
  result = types.SimpleNamespace(points=data.clouds, mask=None)
  arguments = {
    "save_results": {"data": data, "found": result},
    "run_attack": {"data": data, "attack": "pgd"},
    "evaluate": {"clouds": data, "surrogate": None},
  }[workflow]
  with pytest.raises(pcjax.InputError, match="would replace the input"):
    getattr(pcjax, workflow)(model=pointnet, out=directory, overwrite=True, **arguments)


def test_clean_clouds_do_not_count_as_loaded_from_a_run(tmp_path):
  clean = toys.make_clouds(2)
  adversarial = np.stack([clean[0], clean[1] + 0.1])  # The first attack failed.
  results_file.save_arrays(tmp_path, {"clean": clean, "adversarial": adversarial})
  assert not inputs.find_source_runs(clean, tmp_path)
  assert inputs.find_source_runs(adversarial[1:], tmp_path) == [
    tmp_path / "results.npz"
  ]
