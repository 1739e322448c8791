"""A few objects built from boxes and cylinders, for use without a data set."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import trimesh

from pcjax import validation
from pcjax.data import preprocessing
from pcjax.data.dataset import Dataset, concatenate_datasets
from pcjax.data.formats.base import Shape

# Parts are z-up and face -y, as most of ModelNet's meshes do.
Parts = list[trimesh.Trimesh]


def _make_box(size: Sequence[float], center: Sequence[float]) -> trimesh.Trimesh:
  return trimesh.creation.box(size).apply_translation(center)


def _revolve_profile(profile: Sequence[Sequence[float]]) -> trimesh.Trimesh:
  """Returns the surface of revolution of (radius, height) pairs about the z axis."""
  return trimesh.creation.revolve(profile, sections=32)


def _make_legs(x: float, y: float, height: float) -> Parts:
  corners = itertools.product((-x, x), (-y, y))
  return [_make_box((0.06, 0.06, height), (*corner, height / 2)) for corner in corners]


def _make_chair() -> Parts:
  seat = _make_box((0.9, 0.9, 0.08), (0, 0, 0.9))
  back = _make_box((0.9, 0.08, 1.0), (0, 0.41, 1.44))
  return [seat, back, *_make_legs(0.41, 0.41, 0.86)]


def _make_table() -> Parts:
  return [_make_box((1.8, 1.2, 0.06), (0, 0, 0.93)), *_make_legs(0.8, 0.5, 0.9)]


def _make_airplane() -> Parts:
  profile = [(0, -1), (0.07, -0.9), (0.1, -0.7), (0.1, 0.5), (0.03, 1), (0, 1)]
  body = _revolve_profile(profile)
  body.apply_transform(trimesh.transformations.rotation_matrix(-np.pi / 2, (1, 0, 0)))
  wings = _make_box((1.9, 0.26, 0.02), (0, -0.15, 0))
  tail = _make_box((0.65, 0.14, 0.02), (0, 0.85, 0.03))
  for surface, sweep in ((wings, 0.4), (tail, 0.35)):
    surface.vertices, surface.faces = trimesh.remesh.subdivide(
      surface.vertices, surface.faces
    )
    surface.vertices[:, 1] += sweep * np.abs(surface.vertices[:, 0])
  return [body, wings, tail, _make_box((0.02, 0.18, 0.35), (0, 0.88, 0.2))]


def _make_bottle() -> Parts:
  profile = [(0, 0), (0.26, 0), (0.26, 1.15), (0.09, 1.5), (0.09, 2), (0, 2)]
  return [_revolve_profile(profile)]


def _make_cone() -> Parts:
  base = _make_box((1, 1, 0.05), (0, 0, 0))
  return [_revolve_profile([(0.42, 0.05), (0.05, 1.5), (0, 1.5)]), base]


def _make_laptop() -> Parts:
  screen = _make_box((1.4, 0.03, 0.95), (0, 0.5, 0.5))
  return [_make_box((1.4, 1, 0.05), (0, 0, 0)), screen]


_BUILDERS: dict[str, Callable[[], Parts]] = {
  "chair": _make_chair,
  "table": _make_table,
  "airplane": _make_airplane,
  "bottle": _make_bottle,
  "cone": _make_cone,
  "laptop": _make_laptop,
}


def sample_shapes(*, num_points: int = 1024, seed: int = 0) -> Dataset:
  """Returns a labelled chair, table, airplane, bottle, cone and laptop."""
  validation.validate_point_count(num_points)
  meshes: dict[str, Any] = {
    name: trimesh.util.concatenate(build()) for name, build in _BUILDERS.items()
  }
  shapes = {name: Shape(mesh.vertices, mesh.faces) for name, mesh in meshes.items()}
  options = preprocessing.LoadOptions(num_points, "z", seed=seed, prepare=False)
  parts = [
    preprocessing.preprocess_shape(s, name, options) for name, s in shapes.items()
  ]
  data = concatenate_datasets(parts, "the sample shapes")
  labels = np.arange(len(data), dtype=np.int32)
  return dataclasses.replace(data, labels=labels, class_names=data.names)
