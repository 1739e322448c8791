"""Clouds in NPY, NPZ and HDF5 arrays."""

import h5py
import numpy as np
import pytest

from pcjax.data import discovery
from tests.support.file_builders import (
  POINTS,
)

ARRAYS = {
  "plain": POINTS,
  "channels first": POINTS.T,
  "batch of one": POINTS[None],
  "batch, channels first": np.tile(POINTS, 2).T[None],
  "five columns": np.tile(POINTS, 2)[:, :5],
  "big-endian, Fortran": np.asfortranarray(POINTS, ">f8"),
  "records": np.rec.fromarrays([POINTS[:, 0], *POINTS.T[::-1]], names="i,Z,Y,X"),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_common_array_layouts_give_the_same_points(tmp_path, name):
  array = ARRAYS[name]
  np.save(tmp_path / "a.npy", array)
  np.savez(tmp_path / "a.npz", label=3, points=array, normals=-POINTS)
  np.savez_compressed(tmp_path / "b.npz", [3], array)
  for file, key, compression in (
    ("a.h5", "data", "gzip"),
    ("b.HDF5", "scan/cloud", "lzf"),
  ):
    with h5py.File(tmp_path / file, "w") as hdf5_file:
      hdf5_file.create_dataset(key, data=array, compression=compression)
  for path in tmp_path.iterdir():
    [shape] = discovery.read_shapes(path)
    np.testing.assert_array_equal(shape.vertices, POINTS)


def test_npz_with_separate_axes_or_faces(tmp_path):
  np.savez(tmp_path / "axes.npz", **dict(zip("XYZ", POINTS.T, strict=True)))
  np.testing.assert_array_equal(
    discovery.read_shapes(tmp_path / "axes.npz")[0].vertices, POINTS
  )
  faces = [[1, 2, 3], [1, 3, 4]]
  np.savez(tmp_path / "mesh.npz", vertices=POINTS, faces=faces)
  assert discovery.read_shapes(tmp_path / "mesh.npz")[0].faces.tolist() == faces
