"""The PLY files and the CSV table of a run."""

import csv
import json

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax import InputError
from pcjax.data.coordinate_frame import Frame
from pcjax.data.formats import ply
from pcjax.data.formats.base import Origin
from tests.support import toys
from tests.support.evaluation_toys import make_width_model, perturb_two_points
from tests.support.file_builders import POINTS, format_table, write_file

MODEL_FLAG = "--model=tests.support.evaluation_toys:make_width_model"
TOY_FLAGS = f"{MODEL_FLAG} --attack=tests.support.evaluation_toys:perturb_two_points"


@pytest.fixture
def scans(tmp_path):
  """A y-up mesh, a z-up scan at survey coordinates, and a truncated file."""
  (directory := tmp_path / "scans").mkdir()
  trimesh.creation.box((30, 20, 10)).export(directory / "-bracket é.obj")
  rows = format_table(points=40 * POINTS + [512_345, 5_412_345, 300])
  write_file(directory, "site.pcd", f"FIELDS x y z\nPOINTS 64\nDATA ascii\n{rows}")
  write_file(directory, "cut.off", "OFF\n9 9 0\n")
  return directory


@pytest.mark.filterwarnings("ignore:.*remaining out")
def test_ply_files_are_in_each_inputs_frame_with_moved_points_marked(
  run_cli, tmp_path, scans
):
  output = run_cli(f"attack {TOY_FLAGS} --data=scans --out=run")
  assert "Skipped 1 unreadable file: cut.off" in output
  run = pcjax.load_results(tmp_path / "run")
  assert run.name == ("-bracket é.obj", "site.pcd")
  assert list(run.summary["skipped_files"]) == ["cut.off"]
  written = sorted((tmp_path / "run/adversarial").iterdir())
  assert [file.name for file in written] == ["0000_-bracket_é.ply", "0001_site.ply"]
  bracket, site = map(trimesh.load, written)  # Another reader than pcjax's own.
  face_distances = np.abs(bracket.vertices[2:] / [15, 10, 5]).max(1)
  np.testing.assert_allclose(face_distances, 1, atol=1e-6)
  displacements = site.vertices - np.loadtxt(scans / "site.pcd", skiprows=3)
  radius = 40 * np.linalg.norm(POINTS - POINTS.mean(0), axis=1).max()
  np.testing.assert_allclose(
    displacements[1:], [[0, 0, radius / 4], *[[0] * 3] * 62], atol=1e-5
  )
  moved = site.metadata["_ply_raw"]["vertex"]["data"]["moved"]
  assert np.flatnonzero(moved).tolist() == [0, 1]
  np.testing.assert_array_equal(site.colors[:, 0] > site.colors[:, 2], moved)


@pytest.mark.filterwarnings("ignore:.*remaining out")
@pytest.mark.parametrize("options", ["keep=64", "keep=50,target=wide", "target=@c"])
def test_ply_files_score_as_their_run_did(run_cli, tmp_path, scans, options):
  run_cli(f"attack {TOY_FLAGS} --data=scans --out=run --options={options} --seed=3")
  summary = pcjax.load_results(tmp_path / "run").summary
  assert summary["success_rate"] == ("@c" not in options)
  score = f"score {MODEL_FLAG} --json --data=scans --adversarial=run/adversarial"
  rescored = json.loads(run_cli(f"{score} --seed=3"))
  for name in ("success_rate_counts", "success_rate_all_counts"):
    assert rescored[name] == summary[name]
  for name, mean in (summary["distortion"] or {}).items():
    assert rescored["distortion"][name] == (mean and pytest.approx(mean, rel=1e-4))
  assert json.loads(run_cli(f"{score}/0001_site.ply"))["clouds"] == 1
  assert "own --data, --up and --seed" in run_cli(score, 2)
  assert "The data lacks -bracket" in run_cli(score.replace("--data=scans", ""), 2)


@given(
  name=st.text(max_size=20) | st.just("a\nend_header\nelement face 1"),
  radius=st.sampled_from([1e-3, 1, 1e4]),
  offset=st.floats(-1e3, 1e3),
  up=st.sampled_from("xyz"),
)
def test_native_files_are_never_renormalized_or_resampled(
  tmp_path_factory, name, radius, offset, up
):
  cloud, path = np.float32(1.3 * POINTS + 0.2), tmp_path_factory.mktemp("a") / "a.ply"
  frame, mask = Frame((offset, 0, 7), radius, up), np.ones(64, bool)
  ply.write_ply(
    path, cloud, np.zeros((64, 3)), ~mask, Origin(name, frame, "unit_ball", mask)
  )
  np.testing.assert_allclose(pcjax.load_cloud(path), cloud, rtol=0, atol=1e-9)
  assert ply.read_ply(path)[0].origin.name == name
  assert len(trimesh.load(path).vertices) == 64
  with pytest.raises(InputError, match="never altered"):
    pcjax.load_cloud(path, normalization="none")


def test_overwriting_leaves_no_cloud_of_the_earlier_run(run_cli, tmp_path):
  run_cli(f"attack {TOY_FLAGS} --out=run")
  trimesh.PointCloud(POINTS).export(tmp_path / "run/adversarial/0009_mine.ply")
  run_cli(f"attack {TOY_FLAGS} --out=run --limit=1 --overwrite")
  remaining = sorted(file.name for file in (tmp_path / "run/adversarial").iterdir())
  assert remaining == ["0000_chair.ply", "0009_mine.ply"]


def test_python_writes_a_run_whose_table_keeps_names_as_text(tmp_path):
  names = ("=SUM(A1).xyz", ' +"a",b.xyz', "a;=b.xyz", "Größe.xyz")
  (directory := tmp_path / "in").mkdir()
  for name in names:
    write_file(directory, name, format_table())
  data, out = pcjax.load_clouds(directory, num_points=64), directory / "run"
  result = pcjax.run(
    perturb_two_points, make_width_model(), data.clouds, None, toys.KEY
  )
  saved = pcjax.save_results(out, make_width_model(), data, result, attack="poke")
  with (out / "clouds.csv").open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
  expected = ['\' +"a",b.xyz', "'=SUM(A1).xyz", "Größe.xyz", "a;'=b.xyz"]
  assert [row["name"] for row in rows] == expected
  assert {(r["label"], r["prediction"], r["points_changed"]) for r in rows} == {
    ("'=1+1", "wide", "2")
  }
  assert all((out / "adversarial" / row["file"]).exists() for row in rows)

  loaded = pcjax.load_results(out / "results.npz")
  assert loaded.summary == json.loads(json.dumps(saved.summary))
  np.testing.assert_equal(vars(loaded) | {"summary": 0}, vars(saved) | {"summary": 0})
  np.testing.assert_array_equal(pcjax.load_clouds(out).clouds, result.points)
  assert pcjax.load_clouds(directory, num_points=64).names == data.names
  with pytest.raises(InputError, match="not empty"):
    pcjax.save_results(out, make_width_model(), data, result)
