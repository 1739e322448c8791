"""`pcjax score` on other tools' files: reading, pairing and frame alignment."""

import json

import h5py
import numpy as np
import pytest
import trimesh

import pcjax
from pcjax import attacks
from tests.support import toys
from tests.support.toys import KEY


@pytest.fixture(scope="module")
def marginal_results(pointnet, shapes):
  """Returns off-center clean clouds, barely adversarial ones, and their summary."""
  clean = 0.98 * shapes.clouds[:2] + np.float32(0.015)
  result = pcjax.run(
    attacks.ifgm, pointnet, clean, shapes.labels[:2], KEY, step_size=0.03
  )
  summary = pcjax.score(pointnet, clean, result.points, shapes.labels[:2])
  assert summary["success_rate"] == 1
  return clean, result.points, summary


def save_clouds(path, clouds):
  if path.suffix == ".h5":
    with h5py.File(path, "w") as file:
      file["data"] = clouds
  elif path.suffix == ".npz":  # As IF-Defense writes them.
    np.savez(path, test_pc=clouds, test_label=[8, 33], target_label=[[1], [2]])
  elif path.suffix == ".npy":
    np.save(path, clouds.transpose(0, 2, 1))
  else:
    path.mkdir()
    for index, cloud in enumerate(clouds):
      if path.name.endswith("ply"):
        trimesh.PointCloud(cloud[:, [0, 2, 1]]).export(path / f"{index}.ply")
      else:
        np.savetxt(path / f"{index}.txt", cloud)


@pytest.mark.parametrize(
  ("clean_suffix", "suffix"),
  [
    *((k, k) for k in (".npy", ".npz", ".h5", "_ply", "_text")),
    (".h5", "_ply"),
    ("_ply", ".npy"),
  ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_files_score_like_their_arrays(
  run_cli, tmp_path, marginal_results, clean_suffix, suffix
):
  clean, adversarial, expected = marginal_results
  save_clouds(tmp_path / f"clean{clean_suffix}", clean)
  save_clouds(tmp_path / f"external{suffix}", adversarial)
  summary = json.loads(
    run_cli(f"score --data=clean{clean_suffix} --adversarial=external{suffix} --json")
  )
  assert summary["success_rate_counts"] == [2, 2]
  assert summary["distortion"] == pytest.approx(expected["distortion"], rel=1e-6)


@pytest.mark.parametrize("frame", ["model", "file"])
@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_model_and_file_frames_are_detected(run_cli, tmp_path, pointnet, frame):
  scan = 700 * np.float64(pcjax.sample_shapes(num_points=3000).clouds[0]) + 5e5
  np.save(tmp_path / "scan.npy", scan)
  data = pcjax.load_clouds(tmp_path / "scan.npy")
  result = pcjax.run(attacks.ifgm, pointnet, data.clouds, None, KEY, step_size=0.03)
  cloud = (
    result.points[0] if frame == "model" else data.frames[0].to_file(result.points[0])
  )
  np.save(tmp_path / "external.npy", cloud)
  summary = json.loads(
    run_cli("score --data=scan.npy --adversarial=external.npy --json")
  )
  assert summary["success_rate"] == 1
  norm = np.linalg.norm(result.points - data.clouds)
  assert summary["distortion"]["l2_frobenius"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_mismatched_files_are_rejected(run_cli, tmp_path, marginal_results):
  clean, adversarial, _ = marginal_results
  files = {"clean": clean, "one": adversarial[:1], "all": adversarial}
  for name, clouds in (files | {"far": 50 * clean}).items():
    np.save(tmp_path / name, clouds)
  trimesh.creation.box().export(tmp_path / "box.stl")
  command = "score --data=clean.npy --adversarial="
  assert "1 clouds, but the data 2" in run_cli(f"{command}one.npy", 2)
  for name in ("one", "all"):
    assert "clean: 100.0% (1/1" in run_cli(f"{command}{name}.npy --limit=1")
  assert "far from the clean" in run_cli(f"{command}far.npy", 2)
  assert "holds a mesh" in run_cli(f"{command}box.stl", 2)
  assert "may or may not" in run_cli(f"{command}all.npy --defense=sor")
  np.save(tmp_path / "reversed.npy", adversarial[::-1])
  assert "cloud 0 matches clean cloud 1" in run_cli(f"{command}reversed.npy", 2)


def test_directory_is_sorted_naturally_and_unreadable_files_are_skipped(
  run_cli, tmp_path
):
  (tmp_path / "toy.py").write_text(
    "import pcjax\nfrom tests.support import toys\n"
    "model = pcjax.as_classifier(toys.make_smooth_model(), num_points=64)\n"
  )
  clean = toys.make_clouds(12)
  np.save(tmp_path / "clean.npy", clean)
  save_clouds(tmp_path / "external_text", clean + 1e-3)
  command = "score --model=toy:model --data=clean.npy --adversarial=external_text"
  assert "correct when clean: 0.0% (0/12" in run_cli(command)
  (tmp_path / "external_text/README.txt").write_text("Not a point cloud.")
  assert "correct when clean: 0.0% (0/12" in run_cli(command)
  (tmp_path / "external_text/README.txt").unlink()
  (tmp_path / "external_text/3.txt").write_text("damaged")
  summary = json.loads(run_cli(f"{command} --json"))
  assert summary["success_rate_counts"] == [0, 11]
  assert list(summary["skipped_files"]) == ["3.txt"]
