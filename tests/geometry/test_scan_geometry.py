"""Convex hulls and simulated scans, against Qhull and analytic shapes."""

import functools

import jax
import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy import spatial

from pcjax.geometry import convex_hull, scan_simulation
from tests.support import toys
from tests.support.toys import KEY

CUBE = trimesh.creation.box((1, 1, 1))
compute_hull = jax.jit(convex_hull.compute_convex_hull)


def make_box(size, center):
  return np.float32(trimesh.creation.box(size).apply_translation(center).triangles)


def scan_cube(patch, **changes):
  samples = np.float32(trimesh.sample.sample_surface(CUBE, 2**16, seed=0)[0])
  surface = scan_simulation.Surface.from_samples(samples, CUBE.area)
  settings = {"count": 20_000, "noise": 0.0, "normalized": False} | changes
  return np.asarray(
    jax.jit(functools.partial(scan_simulation.simulate_scan, **settings))(
      surface, patch, KEY
    )
  )


@given(seed=st.integers(0, 2**16))
def test_hull_and_containment_match_qhull(seed):
  corners, queries = toys.make_clouds(2, seed, points=200)
  solid, oracle = compute_hull(corners[:12]), spatial.ConvexHull(corners[:12])
  assert convex_hull.compute_triangle_areas(solid).sum() == pytest.approx(
    oracle.area, rel=1e-4
  )
  assert np.linalg.det(solid).sum() / 6 == pytest.approx(oracle.volume, rel=1e-3)
  inside = spatial.Delaunay(corners[:12]).find_simplex(queries) >= 0
  np.testing.assert_array_equal(convex_hull.contains_points(solid, queries), inside)


def test_scan_samples_a_patch_by_area_and_omits_hidden_surfaces():
  points = scan_cube(make_box((0.8, 0.4, 0.4), (0.5, 0, 0)))  # Half is in the cube.
  on_patch = points[:, 0] > 0.5 + 1e-6
  assert on_patch.mean() == pytest.approx(0.8 / (6 - 0.16 + 0.8), abs=0.01)
  assert (np.abs(points).max(1) > 0.5 - 1e-6).all()
  under_patch = (points[:, 0] > 0) & (np.abs(points[:, 1:]).max(1) < 0.199)
  assert points[under_patch, 0].min() == pytest.approx(0.9)


def test_scan_has_the_requested_noise_and_normalization():
  empty_patch = np.zeros((1, 3, 3), np.float32)
  errors = scan_cube(empty_patch, noise=0.01) - scan_cube(empty_patch)
  assert errors.std() == pytest.approx(0.01, rel=0.03)
  points = scan_cube(empty_patch, normalized=True)
  np.testing.assert_allclose(points.mean(0), 0, atol=1e-5)
  assert np.linalg.norm(points, axis=1).max() == pytest.approx(1)


def test_surface_of_a_cloud_matches_its_sphere():
  points = toys.make_clouds(1, points=1024)[0]
  points /= np.linalg.norm(points, axis=1, keepdims=True)
  surface = jax.jit(scan_simulation.Surface.from_cloud)(points, KEY)
  assert surface.area == pytest.approx(4 * np.pi, rel=0.05)
  np.testing.assert_allclose(np.linalg.norm(surface.samples, axis=1), 1, atol=0.03)
  assert surface.in_view(1.1 * points).all()
  assert surface.in_view(0.6 * points).mean() < 0.02
