"""Missing returns, strays and ground planes in raw scans."""

import warnings

import h5py
import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import pcjax
from pcjax import InputError
from pcjax.data import scan_preparation
from pcjax.data.scan_preparation import Preparation

pytestmark = pytest.mark.filterwarnings("ignore:.*(dropped|ground plane)")
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def objects():
  return np.float64(pcjax.sample_shapes().clouds)


def load_points(directory, points, **options):
  np.save(directory / "scan.npy", points)
  return pcjax.load_clouds(directory / "scan.npy", **options)


def make_ground(rng, height, count=1500, noise=0.0):
  ground = rng.uniform(-1.6, 1.6, (count, 3))
  ground[:, 1] = rng.normal(height, noise, count)
  return ground


def test_clean_clouds_are_unchanged_and_cause_no_warning(tmp_path, objects):
  voxels = np.argwhere(np.ones((11, 11, 11)))  # One is at the origin.
  repeated_vertices = np.repeat(voxels, 6, axis=0)
  gaussian = np.random.default_rng(0).normal(size=(20_000, 3))
  for points in (*objects, voxels, repeated_vertices, gaussian):
    with warnings.catch_warnings(action="error"):
      warnings.filterwarnings("ignore", ".*ground plane")  # The cone has a base.
      actual = load_points(tmp_path, points)
    expected = load_points(tmp_path, points, prepare=False)
    np.testing.assert_array_equal(actual.clouds, expected.clouds)


@given(
  seed=SEEDS,
  origin_count=st.sampled_from([0, 2, 20, 9000]),
  stray_count=st.sampled_from([0, 1, 30]),
  placeholder=st.sampled_from([None, -9999, 3.4e38, 1e300]),
  scale=st.sampled_from([1e-3, 1, 1e3]),
)
def test_artifacts_leave_the_clean_cloud(
  tmp_path_factory, objects, seed, origin_count, stray_count, placeholder, scale
):
  rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("scan")
  clean = rng.choice(objects)
  strays = Rotation.random(30, rng=rng).apply([1, 0, 0]) * rng.uniform(2.5, 9, (30, 1))
  clean, strays = (scale * np.add(p, [0, 0, 3]) for p in (clean, strays[:stray_count]))
  if placeholder:
    strays = np.concatenate([strays, np.full((400, 3), placeholder * max(scale, 1))])
  artifacts = np.concatenate([strays, np.zeros((origin_count, 3))])
  scan = np.insert(clean, rng.integers(1024, size=len(artifacts)), artifacts, axis=0)
  data = load_points(directory, scan)
  np.testing.assert_array_equal(data.clouds, load_points(directory, clean).clouds)
  found = data.preparations[0] or Preparation(len(scan))
  assert (found.at_origin, found.strays) == (origin_count, len(strays))


def test_dense_noise_and_a_distant_cluster_do_not_set_the_frame():
  rng = np.random.default_rng(0)
  surface = Rotation.random(50_000, rng=rng).apply([1, 0, 0])
  noise, cluster = rng.uniform(-4, 4, (1000, 3)), rng.normal(3, 0.02, (500, 3))
  points = np.concatenate([surface, noise, cluster])
  is_stray = scan_preparation.find_strays(points)
  assert not is_stray[:50_000].any()
  assert np.linalg.norm(points[~is_stray], axis=1).max() < 1.5


@given(seed=SEEDS, degrees=st.floats(-10, 10), up=st.sampled_from("yz"))
def test_ground_is_named_and_removed_on_request(
  tmp_path_factory, objects, seed, degrees, up
):
  rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("scan")
  chair = objects[0]
  scan = np.concatenate([chair, make_ground(rng, chair[:, 1].min(), noise=0.003)])
  scan = Rotation.from_euler("x", degrees, degrees=True).apply(scan) + 100
  scan = scan[:, [0, 2, 1]] if up == "z" else scan
  with pytest.warns(UserWarning, match=r"(59|6\d)% .* ground plane.*--remove_ground"):
    assert not load_points(directory, scan, up=up).preparations[0].is_ground_removed
  kept, found = scan_preparation.prepare_scan(scan, up, remove_ground=True)
  assert not kept[1024:].any()
  assert kept[:1024][chair[:, 1] > chair[:, 1].min() + 0.025].all()
  assert found == Preparation(2524, ground=(~kept).sum(), is_ground_removed=True)


def test_ground_below_a_flat_object_is_found():
  rng = np.random.default_rng(0)
  keyboard = rng.uniform([-0.9, 0.06, -0.3], [0.9, 0.07, 0.3], (1000, 3))
  scan = np.concatenate([keyboard, make_ground(rng, 0, noise=0.002)])
  kept, _ = scan_preparation.prepare_scan(scan, "y", remove_ground=True)
  np.testing.assert_array_equal(kept, np.arange(2500) < 1000)


def test_laptop_and_table_have_no_ground(tmp_path, objects):
  for points in objects[[1, 5]]:
    with pytest.warns(UserWarning, match="found no ground plane"):
      data = load_points(tmp_path, points, remove_ground=True)
    np.testing.assert_allclose(data.clouds[0], points, atol=1e-6)


def test_ground_of_a_mesh_is_removed(tmp_path):
  corners = [[-3, -1, -3], [3, -1, -3], [3, -1, 3], [-3, -1, 3]]
  ground = trimesh.Trimesh(corners, [[0, 1, 2], [0, 2, 3]])
  (trimesh.creation.icosphere() + ground).export(tmp_path / "a.obj")
  data = pcjax.load_clouds(tmp_path / "a.obj", normalization="none", remove_ground=True)
  np.testing.assert_allclose(np.linalg.norm(data.clouds, axis=-1), 1, atol=0.01)
  assert data.meshes == (None,)


@pytest.mark.parametrize(
  "name", ["test0.h5", "attack.npz", "attack.npy", "data_background_1.npy"]
)
def test_benchmarks_and_adversarial_arrays_keep_their_outliers(tmp_path, objects, name):
  clouds, labels = objects[:2].copy(), [0, 1]
  clouds[:, 0], clouds[:, 1:9] = [3, 0, 0], 0
  with h5py.File(tmp_path / "test0.h5", "w") as file:
    file["data"], file["label"] = clouds, labels
  np.savez(tmp_path / "attack.npz", test_pc=clouds)
  for stem, array in {
    "attack": clouds,
    "data_background_1": clouds,
    "label": labels,
  }.items():
    np.save(tmp_path / stem, array)
  data = pcjax.load_clouds(tmp_path / name, normalization="none")
  np.testing.assert_array_equal(data.clouds, np.float32(clouds))


def test_unlabelled_batch_in_a_sensors_frame_is_prepared(tmp_path, objects):
  padded = np.pad(np.add(objects[:2], [0, 0, 3]), ((0, 0), (0, 50), (0, 0)))
  np.testing.assert_allclose(
    load_points(tmp_path, padded).clouds, objects[:2], atol=1e-6
  )


def test_findings_of_many_clouds_are_summarized(tmp_path, objects):
  for index in range(8):
    np.save(tmp_path / f"{index}.npy", [*objects[0], [9, 9, 9]])
  with pytest.warns(UserWarning, match="stray|more") as caught:
    data = pcjax.load_clouds(tmp_path)
  messages = [str(warning.message) for warning in caught]
  assert messages[0] == "0.npy: dropped 1 stray point of 1,025."
  assert messages[5:] == ["3 more clouds have such points."]
  assert data.take([3]).preparations == (Preparation(1025, strays=1),)


def test_contradictory_options_and_empty_scans_are_rejected(tmp_path, objects):
  with pytest.raises(InputError, match="cannot be combined"):
    load_points(tmp_path, objects[0], prepare=False, remove_ground=True)
  with pytest.raises(InputError, match=r"has 9 points.* 99 missing returns"):
    load_points(tmp_path, np.pad(objects[0, :9], ((0, 99), (0, 0))))
