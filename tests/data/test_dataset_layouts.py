"""Each directory layout of a data set."""

import json

import h5py
import numpy as np
import pytest
import trimesh

import pcjax
from pcjax import InputError
from pcjax.data.class_names import PUBLIC_CLASS_NAMES
from pcjax.data.coordinate_frame import Frame
from tests.support import toys


def normalize_clouds(points):
  centered = points - points.mean(-2, keepdims=True)
  return centered / np.linalg.norm(centered, axis=-1).max(-1)[..., None, None]


def get_label_names(data):
  return [data.class_names[label] for label in data.labels]


def write_resampled(root):
  lists = {
    "modelnet40_shape_names": ["airplane", "bed", "night_stand"],
    "modelnet40_train": ["airplane_0001", "bed_0001"],
    "modelnet40_test": ["night_stand_0002", "airplane_0002"],
    "modelnet10_shape_names": ["bed", "night_stand"],
    "modelnet10_test": ["night_stand_0002"],
  }
  for name, lines in lists.items():
    (root / f"{name}.txt").write_text("\r\n".join(lines) + "\r\n", "utf-8-sig")
  (root / "modelnet40_train_8192pts_fps.dat").write_bytes(b"\x80 a cache")
  rng, written = np.random.default_rng(0), {}
  for shape in lists["modelnet40_train"] + lists["modelnet40_test"]:
    directory = root / shape.rpartition("_")[0]
    directory.mkdir(exist_ok=True)
    written[shape] = rng.uniform(-0.5, 0.6, (100, 6))
    np.savetxt(directory / f"{shape}.txt", written[shape], delimiter=",")
  return written


def write_boxes(root, *paths):
  """Writes meshes whose longest axis is z."""
  for path in paths:
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    trimesh.creation.box((1, 2, 30)).export(root / path)


def test_scanobjectnn_variants_are_detected_and_normalized(tmp_path):
  written = toys.write_scans(tmp_path)
  cases = [(tmp_path, name.lower(), name) for name in toys.SCAN_FILES] + [
    (tmp_path, None, "PB_T50_RS"),
    (tmp_path / "h5_files", None, "PB_T50_RS"),
    (tmp_path / "h5_files/main_split", "OBJ_BG", "OBJ_BG"),
    (tmp_path / "h5_files/main_split_nobg", None, "OBJ_ONLY"),
    (tmp_path / "h5_files" / toys.SCAN_FILES["PB_T25"].format("test"), None, "PB_T25"),
  ]
  for path, variant, expected in cases:
    data = pcjax.load_dataset(path, variant=variant, num_points=64)
    np.testing.assert_allclose(
      data.clouds, normalize_clouds(written[expected][:, :64]), atol=1e-6
    )
    assert get_label_names(data)[8:11] == ["shelf", "table", "bed"]
  stored = pcjax.load_dataset(tmp_path, normalization="none")
  np.testing.assert_allclose(stored.clouds, written["PB_T50_RS"], atol=1e-6)
  assert len(pcjax.load_dataset(tmp_path, "train")) == 60
  with pytest.raises(InputError, match="Did you mean 'OBJ_ONLY'"):
    pcjax.load_dataset(tmp_path, variant="OBJONLY")


def test_resampled_modelnet_normalizes_the_first_rows(tmp_path):
  written = write_resampled(tmp_path)
  data = pcjax.load_dataset(tmp_path, num_points=64)
  assert get_label_names(data) == ["night_stand", "airplane"]
  expected = normalize_clouds(written["night_stand_0002"][:64, :3])
  np.testing.assert_allclose(data.clouds[0], expected, atol=1e-6)
  modelnet10 = pcjax.load_dataset(tmp_path, variant="modelnet10", num_points=64)
  assert modelnet10.labels.tolist() == [1]
  assert modelnet10.with_classes(PUBLIC_CLASS_NAMES["modelnet40"]).labels.tolist() == [
    23
  ]
  (tmp_path / "bed/bed_0001.txt").unlink()
  with pytest.warns(UserWarning, match=r"bed_0001\.txt is listed in its split"):
    remaining = pcjax.load_dataset(tmp_path, "train", num_points=64)
  assert (get_label_names(remaining), list(remaining.skipped)) == (
    ["airplane"],
    ["bed/bed_0001.txt"],
  )


@pytest.mark.parametrize(
  "pattern", ["{name}/{split}", "{split}/{name}", "ModelNet10/{name}/{split}"]
)
def test_mesh_directories_become_y_up_and_keep_every_class(tmp_path, pattern):
  shapes = [("bed", "train"), ("night_stand", "train"), ("night_stand", "test")]
  directories = [pattern.format(name=name, split=split) for name, split in shapes]
  write_boxes(tmp_path, *(f"{directory}/a.off" for directory in directories))
  (tmp_path / directories[2] / "._a.off").write_bytes(b"\0\5")
  (tmp_path / "__MACOSX/bed/test").mkdir(parents=True)
  (tmp_path / directories[0]).parents[1].joinpath("README.txt").write_text("ModelNet10")
  for load in (pcjax.load_dataset, pcjax.load_clouds):
    data = load(tmp_path)
    assert (data.class_names, data.labels.tolist()) == (("bed", "night_stand"), [1])
    assert np.ptp(data.clouds[0], axis=0).argsort().tolist() == [0, 2, 1]
  assert pcjax.load_dataset(tmp_path, "train").names == (
    "bed/a.off",
    "night_stand/a.off",
  )


def test_class_directories_without_splits(tmp_path):
  write_boxes(tmp_path, "tall things/a.STL", "tall things/b.ply")
  (tmp_path / "écrou").mkdir()
  (tmp_path / "empty").mkdir()
  np.save(tmp_path / "écrou/batch.npy", toys.make_clouds(2))
  (tmp_path / "notes.txt").write_text("Scanned on Monday.")
  data = pcjax.load_clouds(tmp_path, num_points=64)
  assert get_label_names(data) == ["tall things"] * 2 + ["écrou"] * 2
  assert data.source == "a folder per class, no splits"
  (tmp_path / "shape_names.txt").write_text("écrou\nabsent\ntall things\n", "utf-8")
  assert pcjax.load_clouds(tmp_path, num_points=64).labels.tolist() == [2, 2, 0, 0]


def test_directory_of_files_ignores_subdirectories(tmp_path):
  write_boxes(tmp_path, "a.off", "old/b.off")
  data = pcjax.load_clouds(tmp_path)
  assert (data.names, data.labels) == (("a.off",), None)


def test_clouds_outside_both_splits_are_rejected(tmp_path):
  write_boxes(tmp_path, "bed/train/a.off", "bed/test/b.off", "sofa/c.off")
  with pytest.raises(InputError, match="sofa has clouds that are in neither split"):
    pcjax.load_dataset(tmp_path)


def test_limit_reads_only_the_selected_files(tmp_path):
  write_boxes(tmp_path, *(f"{name}/{n}.off" for name in "abc" for n in range(4)))
  (tmp_path / "a/1.off").write_text("corrupt")
  assert get_label_names(pcjax.load_dataset(tmp_path, limit=3)) == ["a", "b", "c"]
  interleaved = toys.write_dataset(tmp_path / "shuffled")
  assert (
    pcjax.load_dataset(interleaved, limit=2).names
    == pcjax.load_dataset(interleaved).names[:2]
  )


def test_validation_split_of_class_directories_equals_the_holdout(tmp_path):
  for name in "ab":
    (tmp_path / name).mkdir()
    for number, cloud in enumerate(toys.make_clouds(21)):
      np.save(tmp_path / f"{name}/{number}.npy", cloud)
  validation = pcjax.load_dataset(tmp_path, "train", num_points=64).split_holdout()[1]
  assert (
    pcjax.load_dataset(tmp_path, "validation", num_points=64).names == validation.names
  )


def test_results_with_another_normalization_are_rejected(run_cli, tmp_path):
  written = toys.write_scans(tmp_path)
  (tmp_path / "raw_model.py").write_text(
    "import pcjax\n"
    "def unit():\n"
    "  return pcjax.as_classifier(lambda p: p[:5].ravel(), num_points=128)\n"
    "def raw():\n"
    "  return pcjax.as_classifier(unit(), normalization='none')\n"
  )
  run_cli(
    "attack --model=raw_model:raw --data=h5_files --variant=OBJ_BG --out=run "
    "--attack=adv3d --options=rounds=1,steps=2"
  )
  clean = np.load(tmp_path / "run/results.npz")["clean"]
  np.testing.assert_allclose(clean, written["OBJ_BG"], atol=1e-6)
  summary = json.loads((tmp_path / "run/summary.json").read_text())
  assert summary["data"] == "ScanObjectNN OBJ_BG, test split"
  run_cli("score --model=raw_model:raw --results=run")
  message = run_cli("score --model=raw_model:unit --results=run", 2)
  assert "normalization none" in message


def test_hdf5_shards_are_read_unmodified_in_numeric_order(tmp_path):
  directory = toys.write_dataset(tmp_path)
  for number in (10, 2):
    with h5py.File(directory / f"ply_data_test{number}.h5", "w") as file:
      file["data"], file["label"] = toys.make_clouds(1, number), [number % 3]
  data = pcjax.load_dataset(directory)
  with h5py.File(directory / "ply_data_test0.h5") as file:
    np.testing.assert_array_equal(data.clouds[:8], file["data"])
  assert data.labels.tolist() == [0, 1, 2, 0, 1, 2, 0, 1, 2, 1]
  assert data.class_names == ("wide", "tall", "deep")


def test_missing_dataset_error_lists_the_layouts(tmp_path):
  for path in (tmp_path, tmp_path / "absent"):
    with pytest.raises(InputError, match="ply_data_test"):
      pcjax.load_dataset(path)


def test_modelnet40_loads_unmodified(shared):
  data = pcjax.load_dataset(shared / "data/modelnet40", split="test")
  assert data.clouds.shape == (2468, 1024, 3)
  assert (len(data.class_names), data.class_names[-1]) == (40, "xbox")
  assert set(data.frames) == {Frame()}
  assert data.class_names == PUBLIC_CLASS_NAMES["modelnet40"]
