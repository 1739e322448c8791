"""Models that take normals: readers, the surface's normals, and stored predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import pcjax
from pcjax.evaluation import prediction
from pcjax.models import normal_inputs

_RNG = np.random.default_rng(0)
NORMALS = np.float32(trimesh.creation.icosphere(2).vertex_normals[:162])
SPHERE, WEIGHTS = 0.9 * NORMALS, np.float32(_RNG.normal(size=(6, 4)))


def echo_normals(cloud):
  return cloud[:, 3:].ravel()


def classify(cloud):
  return jnp.sin(3 * cloud @ WEIGHTS).mean(0)


def get_normals(points, *reference, **metadata):
  model = pcjax.as_classifier(echo_normals, **{"normals": "follow", **metadata})
  model = model.with_normals(*reference) if reference else model
  return model(points).reshape(-1, 3)


@pytest.mark.parametrize(
  ("name", "header"),
  [
    ("a.txt", ""),
    ("a.csv", "x y z nx ny nz\n"),
    ("a.off", "NOFF\n162 0 0\n"),
    ("a.pcd", "FIELDS x y z normal_x normal_y normal_z\nPOINTS 162\nDATA ascii\n"),
    (
      "a.ply",
      "ply\nformat ascii 1.0\nelement vertex 162\n"
      + "".join(f"property float {n}\n" for n in ("x", "y", "z", "nx", "ny", "nz"))
      + "end_header",
    ),
    ("a.npz", ""),
    ("a.obj", ""),
  ],
)
def test_normals_are_subsampled_and_permuted_with_points(tmp_path, name, header):
  if name == "a.npz":
    np.savez(tmp_path / name, points=5 * NORMALS, normals=2 * NORMALS)
  elif name == "a.obj":
    rows = np.hstack([5 * NORMALS, 2 * NORMALS])
    np.savetxt(tmp_path / name, rows, "v %f %f %f\nvn %f %f %f")
  else:
    rows = np.hstack([5 * NORMALS, NORMALS])
    np.savetxt(tmp_path / name, rows, header=header.strip(), comments="")
  data = pcjax.load_clouds(tmp_path / name, num_points=64, up="z", normalization="none")
  np.testing.assert_allclose(data.normals, data.clouds / 5, atol=1e-5)


def test_invalid_normals_are_estimated_and_inward_ones_are_reported(tmp_path):
  normals = -3 * NORMALS
  normals[:3] = [[np.nan, 0, 1], [0, 0, 0], [np.inf, 0, 0]]
  np.savez(tmp_path / "a.npz", points=SPHERE, normals=normals)
  data = pcjax.load_clouds(tmp_path / "a.npz", num_points=162, normalization="none")
  np.testing.assert_array_equal(data.normals[0, :3], 0)
  cosines = (get_normals(SPHERE, SPHERE, data.normals[0]) * NORMALS).sum(-1)
  np.testing.assert_allclose(cosines, [1] * 3 + [-1] * 159, atol=0.02)
  model = pcjax.as_classifier(echo_normals, normals="follow")
  model = model.with_normals(SPHERE, data.normals[0])
  assert "inwards" in normal_inputs.find_source(model).describe()
  model = pcjax.as_classifier(model, normals="estimate")
  assert (model(SPHERE).reshape(-1, 3) * NORMALS).sum(-1).min() > 0.9


@pytest.mark.parametrize("distinct_count", [162, 81])
def test_estimates_separate_the_sides_of_a_thin_sheet(distinct_count):
  normals = np.float32([[1, 0, 0], [-1, 0, 0]] * 81)
  points = np.random.default_rng(0).uniform(-1, 1, (162, 3)) * [0, 1, 1] + normals / 16
  points, normals = (np.resize(x[:distinct_count], (162, 3)) for x in (points, normals))
  cosines = (get_normals(points, points) * normals).sum(-1)
  assert np.mean(cosines > 0.999) > 0.9


@pytest.mark.parametrize("direction", [[0, 0, 0], [1, 0, 0]])
def test_estimates_of_a_degenerate_cloud_have_unit_length(direction):
  points = np.linspace(-1, 1, 162)[:, None] * direction
  lengths = np.linalg.norm(get_normals(points, points), axis=-1)
  np.testing.assert_allclose(lengths, 1, atol=1e-5)


def test_training_with_normals_is_rejected(tmp_path):
  data, config = pcjax.sample_shapes(num_points=64), {"normals": 1, "transforms": 0}
  with pytest.raises(pcjax.InputError, match="positions only"):
    pcjax.train("pointnet", data, tmp_path / "out", config=config)


def test_colors_are_not_normals(tmp_path):
  np.save(tmp_path / "a.npy", np.hstack([SPHERE, np.eye(3)[np.arange(162) % 3]]))
  assert pcjax.load_clouds(tmp_path / "a.npy", num_points=64).normals is None


@pytest.mark.parametrize(
  ("element", "indices", "expected"),
  [("face", "0 1 2 3", 1), ("face", "2 1 0 3", -1), ("tristrips", "0 1 3 2", 1)],
)
def test_mesh_normals_have_the_winding_of_the_file(
  tmp_path, element, indices, expected
):
  concave, square = "0 0 0\n2 1 0\n4 0 0\n2 4 0\n", "0 0 0\n1 0 0\n1 1 0\n0 1 0\n"
  (tmp_path / "a.ply").write_text(
    "ply\nformat ascii 1.0\nelement vertex 4\n"
    + "".join(f"property float {axis}\n" for axis in "xyz")
    + f"element {element} 1\nproperty list uchar int vertex_indices\nend_header\n"
    + f"{concave if element == 'face' else square}4 {indices}\n"
  )
  normals = pcjax.load_clouds(tmp_path / "a.ply", num_points=64).normals[0]
  np.testing.assert_allclose(normals, np.tile([0, expected, 0], (64, 1)))


@pytest.mark.parametrize("name", ["a.off", "a.stl"])
def test_double_sided_triangles_have_no_normals(tmp_path, name):
  box = trimesh.creation.box()
  top_faces = box.faces[box.face_normals[:, 1] > 0]
  faces = [*box.faces, *top_faces[:, [0, 2, 1]], *box.faces]
  trimesh.Trimesh(box.vertices, faces, process=False).export(tmp_path / name)
  data = pcjax.load_clouds(tmp_path / name, up="y", normalization="none")
  expected = np.trunc(2 * data.clouds)
  expected[expected[..., 1] > 0] = 0
  np.testing.assert_array_equal(data.normals, expected)


def test_normals_follow_a_rotated_plane_unless_fixed():
  plane = np.float32(_RNG.uniform(-0.6, 0.6, (162, 3)) * [1, 0, 1])
  normals = np.float32([[0, 1, 0], [0, -1, 0]] * 81)
  rotation = Rotation.from_rotvec([0.1, 0, 0.1])
  moved = np.float32(rotation.apply(plane))
  np.testing.assert_array_equal(get_normals(plane, plane, normals), normals)
  actual = get_normals(moved, plane, normals)
  np.testing.assert_allclose(actual, rotation.apply(normals), atol=5e-3)
  fixed = get_normals(moved, plane, normals, normals="fixed")
  np.testing.assert_array_equal(fixed, normals)


def test_estimates_point_outwards_and_have_the_numerical_derivative():
  assert (get_normals(SPHERE) * NORMALS).sum(-1).min() > 0.98
  model = pcjax.as_classifier(echo_normals, normals="follow")
  direction = np.float32(_RNG.normal(size=SPHERE.shape))
  points = SPHERE + np.float32(0.01 * _RNG.normal(size=SPHERE.shape))
  actual = jax.jit(lambda: jax.jvp(model.search, (points,), (direction,))[1])()
  expected = (
    model(points + 1e-4 * direction) - model(points - 1e-4 * direction)
  ) / 2e-4
  assert np.quantile(np.abs(actual - expected), 0.9) < 0.01 * np.abs(actual).mean()


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_defended_run_is_reproduced_from_its_files(tmp_path):
  np.save(tmp_path / "a.npy", np.hstack([SPHERE, -NORMALS]))
  model = pcjax.as_classifier(classify, normals="follow", num_points=162, up_axis="z")
  defended, key = pcjax.defenses.srs(model, drop=40, draws=1), jax.random.key(0)
  data, out = pcjax.load_clouds(tmp_path / "a.npy", num_points=162), tmp_path / "run"
  summary = pcjax.run_attack("ifgm", defended, data, out, options="steps=3")
  run = pcjax.load_results(out)
  np.testing.assert_array_equal(run.clean_normals, data.normals)
  assert np.abs(run.adversarial_normals - data.normals).max() > 1e-3
  bound = defended.with_normals(data.clouds, data.normals)
  expected = prediction.predict_logits(bound, run.adversarial, key)
  for path in (out, out / "adversarial"):
    stored = pcjax.load_clouds(path)
    bound = defended.with_normals(stored.clouds, stored.normals)
    actual = prediction.predict_logits(bound, stored.clouds, key)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
  for source in ({"results": out}, {"adversarial": out / "adversarial", "data": data}):
    rescored = pcjax.score_files(defended, **source)
    assert rescored["success_rate_all"] == summary["success_rate_all"]
  with pytest.raises(pcjax.InputError, match="normals of other clouds"):
    pcjax.score(bound, data.clouds, run.adversarial, run.label)


def classify_orientation(cloud):
  """Class 0 has radial outward normals; inward or permuted ones are class 1."""
  cosine = (cloud[:, :3] * cloud[:, 3:]).sum(-1).mean()
  return jnp.stack([cosine, 1.2 - cosine])


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(("up", "axes"), [("x", [0, 1, 2]), ("y", [0, 2, 1])])
def test_score_uses_the_normals_in_the_files_of_another_tool(tmp_path, up, axes):
  points = SPHERE * [0.7, 0.85, 1]
  (directory := tmp_path / "adversarial").mkdir()
  np.save(tmp_path / "clean.npy", [np.hstack([points, NORMALS])] * 2)
  for index, (sign, size) in enumerate([(1, 162), (-1, 150)]):
    rows = np.hstack([points[:, axes], sign * NORMALS[:, axes]])
    np.save(directory / f"{index}.npy", rows[:size])
  model = pcjax.as_classifier(classify_orientation, normals="follow", num_points=162)
  files = {"data": tmp_path / "clean.npy", "adversarial": directory, "up": up}
  for mode, expected in (("follow", 0.5), ("fixed", 0)):
    summary = pcjax.score_files(model, **files, normals=mode, check_pairs=False)
    assert summary["success_rate_all"] == expected
