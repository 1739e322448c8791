"""Sampling of points on meshes."""

import numpy as np
import pytest
import trimesh

import pcjax
from tests.support.file_builders import write_file


@pytest.mark.parametrize("suffix", ["off", "ply", "obj", "stl"])
def test_meshes_are_sampled_by_area(tmp_path, suffix):
  vertices = [[0, 0, 0], [2, 0, 0], [0, 1, 0], [0, 0, 5], [6, 0, 5], [0, 3, 5]]
  trimesh.Trimesh(vertices, [[0, 1, 2], [3, 4, 5]]).export(
    path := tmp_path / f"a.{suffix}"
  )
  data = pcjax.load_clouds(path, num_points=2000)
  heights = data.frames[0].to_file(data.clouds[0])[:, 2]
  assert set(np.round(heights, 3)) == {0, 5}
  assert 0.87 < np.mean(heights > 1) < 0.93
  np.testing.assert_array_equal(pcjax.load_cloud(path, num_points=2000), data.clouds[0])
  assert not np.allclose(
    pcjax.load_cloud(path, num_points=2000, seed=1), data.clouds[0]
  )


def test_faces_with_a_non_finite_vertex_are_dropped(tmp_path):
  text = "OFF 4 2 0\n0 0 0\n1 0 0\n0 1 0\nnan 0 0\n3 0 1 3\n3 0 1 2\n"
  with pytest.warns(UserWarning, match="dropped 1 non-finite faces"):
    cloud = pcjax.load_cloud(write_file(tmp_path, "a.off", text), normalization="none")
  assert (cloud >= 0).all()
  assert (cloud.sum(1) <= 1).all()


def test_mesh_sampling_matches_trimesh(tmp_path):
  mesh = trimesh.creation.capsule()
  mesh.export(tmp_path / "a.obj", digits=12)
  actual = pcjax.load_cloud(tmp_path / "a.obj", normalization="none", seed=5)
  expected = trimesh.sample.sample_surface(mesh, 1024, seed=5)[0]
  np.testing.assert_allclose(actual, expected, atol=1e-6)
