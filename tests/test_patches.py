"""The solids of physical patches, and their simulated rescans."""

import jax
import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial

import pcjax
from pcjax import InputError
from pcjax.data.coordinate_frame import Frame
from tests.support import toys
from tests.support.toys import KEY

CUBE = trimesh.creation.box((1, 1, 1))


@given(
  seed=st.integers(0, 2**16),
  moved_count=st.integers(1, 12),
  up=st.sampled_from("xyz"),
  is_flat=st.booleans(),
)
def test_solid_is_watertight_in_any_frame_and_contains_its_points(
  seed, moved_count, up, is_flat
):
  clean, perturbation = toys.make_clouds(2, seed) * np.float32([1, 1, not is_flat])
  adversarial = clean + perturbation * (np.arange(len(clean)) < moved_count)[:, None]
  frame = Frame((4e6, -5e6, 90.0), 250.0, up)
  unit_solid, file_solid = (
    pcjax.patches.solid(clean, adversarial, f) for f in (None, frame)
  )
  vertices = np.concatenate([clean[:moved_count], adversarial[:moved_count]])
  assert (
    spatial.Delaunay(file_solid.vertices - frame.center).find_simplex(
      frame.to_file(vertices) - frame.center
    )
    >= 0
  ).all()
  file_solid.apply_translation(-np.array(frame.center))
  assert file_solid.is_volume
  assert file_solid.volume == pytest.approx(250**3 * unit_solid.volume, rel=1e-4)


def test_rescan_counts_only_scans_that_are_correct_without_the_patch(tmp_path):
  def compute_height_logits(points):
    return jax.numpy.stack([0.75, points[:, 1].max()])

  CUBE.export(tmp_path / "cube.obj")
  frame = {"num_points": 256, "normalization": "none"}
  data = pcjax.load_clouds(tmp_path / "cube.obj", **frame).take([0, 0, 0])
  model = pcjax.as_classifier(compute_height_logits, **frame)
  adversarial, top_indices = data.clouds.copy(), np.argsort(-data.clouds[0, :, 1])[:8]
  adversarial[0, top_indices, 1] += 1
  adversarial[1, top_indices, 1] -= 0.5  # Inside the cube, and so occluded.
  scans = pcjax.patches.rescan(model, data, adversarial, KEY, scans=5)
  assert scans.count_outcomes().tolist() == [[5, 5], [0, 5], [0, 5]]
  assert scans.summarize_rates()["rescan_success_rate_counts"] == (5, 15)
  unpatched = pcjax.patches.rescan(model, data, data.clouds, KEY, scans=5, noise=0.0)
  sides = np.abs(data.frames[0].to_file(unpatched.example[0])).max(1)
  np.testing.assert_allclose(sides, 0.5, atol=1e-5)  # On the mesh, including edges.
  with pytest.raises(InputError, match="has shape"):
    pcjax.patches.rescan(model, data, adversarial[:1], KEY)
