"""Triangulation of polygons."""

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from pcjax.data import discovery
from tests.support.file_builders import (
  format_table,
  write_file,
)


@given(st.lists(st.floats(0.1, 1), min_size=4, max_size=12), st.permutations(range(3)))
def test_triangulation_preserves_the_area_of_star_polygons(
  tmp_path_factory, radii, axes
):
  count = len(radii)
  angles = 2 * np.pi * np.arange(count) / count
  vertices = np.stack([radii * np.cos(angles), radii * np.sin(angles), 0 * angles], 1)
  face = " ".join(map(str, [count, *range(count)]))
  text = f"OFF\n{count} 1 0\n{format_table(points=vertices[:, axes] + 5e6)}{face}\n"
  [shape] = discovery.read_shapes(
    write_file(tmp_path_factory.mktemp("star"), "a.off", text)
  )
  expected_area = np.dot(radii, np.roll(radii, 1)) * np.sin(angles[1]) / 2
  area = trimesh.Trimesh(shape.vertices, shape.faces, process=False).area
  assert area == pytest.approx(expected_area, rel=1e-6)
