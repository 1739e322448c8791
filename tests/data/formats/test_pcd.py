"""LZF-compressed PCD."""

import struct

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax.data import discovery


def write_compressed_pcd(path, payload, point_count):
  header = f"FIELDS x y z\nPOINTS {point_count}\nDATA binary_compressed\n".encode()
  path.write_bytes(
    header + struct.pack("<II", len(payload), 12 * point_count) + payload
  )
  return path


def compress_with_h5py(array):
  """LZF from an encoder that is independent of the reader's codec."""
  with h5py.File.in_memory() as file:
    dataset = file.create_dataset(
      "a", data=array, chunks=array.shape, compression="lzf"
    )
    skipped_filters, payload = dataset.id.read_direct_chunk((0,) * array.ndim)
  assert not skipped_filters
  return payload


@given(seed=st.integers(0, 2**32 - 1), point_count=st.integers(64, 3000))
def test_compressed_pcd_round_trips_only_at_its_declared_size(
  tmp_path_factory, seed, point_count
):
  points = np.random.default_rng(seed).integers(0, 3, (point_count, 3)).astype("<f4")
  payload, path = compress_with_h5py(points.T), tmp_path_factory.mktemp("pcd") / "a.pcd"
  [shape] = discovery.read_shapes(write_compressed_pcd(path, payload, point_count))
  np.testing.assert_array_equal(shape.vertices, points)
  for wrong_count in (point_count - 1, point_count + 1):
    with pytest.raises(pcjax.InputError, match=f"not decode to {wrong_count:,} points"):
      discovery.read_shapes(write_compressed_pcd(path, payload, wrong_count))
