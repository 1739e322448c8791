"""The commands on scans, on labelled files of another up axis, and on other sizes."""

import json

import h5py
import numpy as np
import pytest
import trimesh

import pcjax
from tests.support import toys

MODELS = """
import jax.numpy as jnp, pcjax
def build(function):
  names = ("wide", "tall", "deep")
  return pcjax.as_classifier(function, num_points=64, class_names=names)
longest = build(lambda points: 9 * jnp.ptp(points, axis=0))
fixed = build(lambda points: 9 * jnp.ptp(points.reshape(64, 3), axis=0))
counting = build(lambda points: jnp.eye(3)[int(len(points) != 64)] + 0 * points[0])
"""
LABELS = np.arange(18) % 3
CLOUDS = np.random.default_rng(0).uniform(-1, 1, (18, 64, 3))
CLOUDS *= 0.2 + 0.6 * np.eye(3)[LABELS, None]


@pytest.fixture(autouse=True)
def write_models(tmp_path):
  (tmp_path / "toy.py").write_text(MODELS)


def write_class_directories(root, suffix, clouds):
  for index, (cloud, label) in enumerate(zip(clouds, LABELS, strict=True)):
    path = root / ("wide", "tall", "deep")[label] / f"{index}.{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if suffix == "ply":
      trimesh.PointCloud(cloud).export(path)
    else:
      np.save(path, cloud)


def write_hdf5(path, clouds, labels):
  with h5py.File(path, "w") as file:
    file["data"], file["label"] = clouds, labels


def test_labels_expose_a_wrong_up_axis(run_cli, tmp_path):
  write_class_directories(tmp_path / "data", "ply", CLOUDS)
  data = pcjax.load_clouds(tmp_path / "data", num_points=64)
  np.save(tmp_path / "adversarial.npy", data.clouds)
  for command in (
    "predict",
    "attack --out=run",
    "evaluate --out=audit",
    "score --adversarial=adversarial.npy",
  ):
    message = run_cli(f"{command} --model=toy:longest --data=data", 2)
    assert "18 right with --up=y and 6 with the assumed --up=z" in message
  with pytest.raises(pcjax.InputError, match="appear to be y-up"):
    pcjax.evaluate(__import__("toy").longest, data)
  for up, accuracy in (("y", "100.0%"), ("z", "33.3%")):
    assert accuracy in run_cli(f"predict --model=toy:longest --data=data --up={up}")


def test_data_set_of_two_formats_has_one_up_axis(run_cli, tmp_path):
  for suffix in ("ply", "npy"):
    write_class_directories(tmp_path / "data", suffix, CLOUDS)
  output = run_cli("predict --model=toy:longest --data=data")
  assert "Taking y as up in 36 of 36" in output
  assert "Accuracy: 100.0%" in output
  write_class_directories(tmp_path / "data", "ply", CLOUDS[..., [0, 2, 1]])
  message = run_cli("predict --model=toy:longest --data=data", 2)
  assert "The .ply clouds appear to be z-up" in message


@pytest.mark.parametrize("size", [40, 90])
def test_benchmark_clouds_are_classified_at_their_size(run_cli, tmp_path, size):
  resized = CLOUDS[:2, np.arange(size) % 64]
  write_hdf5(tmp_path / "clean.h5", CLOUDS[:2], [0, 0])
  write_hdf5(tmp_path / "add_local_0.h5", resized, [1, 1])
  assert "100.0%" in run_cli("predict --model=toy:counting --data=add_local_0.h5")
  command = "score --data=clean.h5 --adversarial=add_local_0.h5 --json"
  assert json.loads(run_cli(f"{command} --model=toy:counting"))["success_rate"] == 1


@pytest.mark.filterwarnings("ignore:The model does not take 40 points")
@pytest.mark.parametrize("size", [40, 90])
def test_model_of_a_fixed_size_gets_that_size(run_cli, tmp_path, size):
  write_hdf5(tmp_path / "a.h5", CLOUDS[:3, np.arange(size) % 64], LABELS[:3])
  output = run_cli("predict --model=toy:fixed --data=a.h5")
  assert "Accuracy: 100.0%" in output
  assert ("90 points are sampled down to 64" in output) == (size == 90)


def test_score_uses_the_labels_of_the_adversarial_file(run_cli, tmp_path):
  clean = toys.make_clouds(2) * np.float32([1, 0.1, 0.1])
  np.save(tmp_path / "clean.npy", clean)
  np.savez(tmp_path / "a.npz", test_pc=clean, test_label=[0, 2])
  command = "score --model=toy:longest --data=clean.npy --adversarial=a.npz --json"
  assert json.loads(run_cli(command))["clean_accuracy"] == 0.5


@pytest.mark.filterwarnings("default:scan.txt")
def test_preparation_is_stored_and_adversarial_files_are_not_prepared(
  run_cli, tmp_path
):
  scan = np.concatenate([CLOUDS[1] + 3, np.zeros((5, 3)), [[9, 9, 9]]])
  np.savetxt(tmp_path / "scan.txt", np.c_[np.arange(70) / 7, scan])
  flags = "--model=toy:longest --data=scan.txt --columns=1,2,3"
  run_cli(f"attack {flags} --attack=ifgm --options=steps=1 --out=run")
  stored = pcjax.load_results(tmp_path / "run").summary
  found = stored["preparation"]["scan.txt"]
  assert (found["examined"], found["at_origin"], found["strays"]) == (70, 5, 1)
  assert stored["settings"]["columns"] == "1,2,3"
  assert "1 stray point of 70" in (tmp_path / "run/report.html").read_text()
  np.savetxt(tmp_path / "external.txt", [*scan[:64], [7, 3, 3]])
  summary = json.loads(run_cli(f"score {flags} --adversarial=external.txt --json"))
  assert (summary["success_rate"], summary["preparation"]) == (1, stored["preparation"])
