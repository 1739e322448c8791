"""From a file to a cloud of a fixed size in the model's frame."""

import h5py
import numpy as np
import pytest

import pcjax
from pcjax import InputError
from tests.support import toys
from tests.support.file_builders import POINTS, format_ply, format_table, write_file


def test_default_up_axis_depends_on_the_format(tmp_path):
  scan, xyz = (
    write_file(tmp_path, "a.ply", format_ply(POINTS)),
    write_file(tmp_path, "a.xyz", format_table()),
  )
  y_up = pcjax.load_cloud(xyz, num_points=64)
  np.testing.assert_allclose(pcjax.load_cloud(scan, num_points=64), y_up[:, [0, 2, 1]])
  np.testing.assert_allclose(pcjax.load_cloud(scan, num_points=64, up="y"), y_up)


def test_large_clouds_are_reduced_and_small_ones_repeat(tmp_path):
  np.save(tmp_path / "scan.npy", toys.make_clouds(1, points=200_000)[0])
  assert len(np.unique(pcjax.load_cloud(tmp_path / "scan.npy"), axis=0)) == 1024
  with pytest.warns(UserWarning, match="64 points; they repeat to make 1024"):
    cloud = pcjax.load_cloud(write_file(tmp_path, "a.xyz", format_table()))
  np.testing.assert_array_equal(cloud[:64], cloud[64:128])


@pytest.mark.parametrize("suffix", ["pcd", "ply", "csv", "obj", "npy", "h5"])
def test_non_finite_points_are_dropped_with_a_warning(tmp_path, suffix):
  rows = np.insert(POINTS, [0, 40], [[np.nan] * 3, [1, np.inf, 1]], axis=0)
  path = tmp_path / f"a.{suffix}"
  texts = {
    "pcd": "FIELDS x y z\nWIDTH 33\nHEIGHT 2\nDATA ascii\n" + format_table(points=rows),
    "ply": format_ply(rows),
    "csv": format_table("{},{},{}", rows),
    "obj": format_table("v {} {} {}", rows),
  }
  if suffix == "npy":
    np.save(path, rows)
  elif suffix == "h5":
    with h5py.File(path, "w") as file:
      file["points"] = rows
  else:
    write_file(tmp_path, path.name, texts[suffix])
  with pytest.warns(UserWarning, match="dropped 2 non-finite rows"):
    cloud = pcjax.load_cloud(path, num_points=64, up="y", normalization="none")
  np.testing.assert_array_equal(cloud, np.float32(POINTS))


@pytest.mark.parametrize("layout", ["batch", "labelled", "single"])
def test_hdf5_cloud_in_scan_order_is_sampled_uniformly(tmp_path, layout):
  scan = toys.make_clouds(1, points=20_000)[0]
  scan = scan[np.argsort(scan[:, 0])]
  with h5py.File(tmp_path / "a.h5", "w") as file:
    file["data"] = scan if layout == "single" else scan[None]
    file["label" if layout == "labelled" else "year"] = [3]
  cloud = pcjax.load_cloud(tmp_path / "a.h5", normalization="none")
  np.testing.assert_allclose(cloud.std(0), scan.std(0), rtol=0.1)


@pytest.mark.parametrize(
  ("contents", "cause"),
  [
    (format_table(points=POINTS[:10]), "10 points, but at least 32"),
    (format_table("1 1 1"), "coincide"),
    (format_table("nan {} {}"), "0 points.* 64 non-finite"),
    (format_table("{}e200 {} {}"), "too large or small"),
  ],
)
def test_degenerate_cloud_is_rejected(tmp_path, contents, cause):
  with pytest.raises(InputError, match=rf"(?=.*a\.xyz).*{cause}"):
    pcjax.load_cloud(write_file(tmp_path, "a.xyz", contents), num_points=64)


@pytest.mark.filterwarnings("ignore:.*they repeat")
def test_real_files_are_normalized(shared):
  paths = sorted(set((shared / "files").iterdir()) - {shared / "files/SOURCES.tsv"})
  clouds = np.concatenate([pcjax.load_clouds(path).clouds for path in paths])
  assert clouds.shape == (33, 1024, 3)
  np.testing.assert_allclose(clouds.mean(1), 0, atol=1e-5)
  np.testing.assert_allclose(np.linalg.norm(clouds, axis=-1).max(-1), 1, atol=1e-5)


@pytest.mark.parametrize(
  ("name", "kind"),
  [
    ("modelnet_bed_0001.off", "bed"),
    ("npm3d_chair_0890.ply", "chair"),
    ("resampled_airplane_0627.txt", "airplane"),
  ],
)
def test_real_files_are_classified_correctly(shared, pointnet, name, kind):
  assert (
    pointnet.class_name(pointnet(pcjax.load_cloud(shared / "files" / name)).argmax())
    == kind
  )
