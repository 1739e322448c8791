"""Batches in arrays: their labels, sizes and limits."""

import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax import InputError
from pcjax.data.formats import array_layout, base
from tests.support import toys


def save_arrays(path, **arrays):
  if path.suffix == ".h5":
    with h5py.File(path, "w") as file:
      file.update(arrays)
  else:
    np.savez_compressed(path, **arrays)
  return path


@pytest.mark.parametrize(
  ("name", "stored_size", "expected_size"),
  [
    ("a.h5", 256, 256),
    ("a.h5", 1524, 1524),
    ("a.npz", 1074, 1074),
    ("a.h5", 2048, 1024),
    ("add_local_4.h5", 2048, 2048),
  ],
)
def test_labelled_clouds_keep_their_size(tmp_path, name, stored_size, expected_size):
  clouds = toys.make_clouds(2, points=stored_size)
  path = save_arrays(tmp_path / name, data=clouds, label=[[1], [0]])
  np.testing.assert_allclose(
    pcjax.load_dataset(path, normalization="none").clouds, clouds[:, :expected_size]
  )
  assert pcjax.load_dataset(path, num_points=200).clouds.shape == (2, 200, 3)


def test_corrupted_and_adversarial_clouds_keep_their_frame_and_labels(tmp_path):
  clouds, labels = toys.make_clouds(3) * 1.3 + np.float32(0.2), [2, 0, 1]
  save_arrays(tmp_path / "jitter_4.h5", data=clouds, label=labels)
  save_arrays(
    tmp_path / "a.npz", test_pc=clouds, ori_pc=-clouds, test_label=np.float32(labels)
  )
  np.save(tmp_path / "data_shear_5.npy", clouds)
  np.save(tmp_path / "label.npy", np.c_[labels])
  for name in ("jitter_4.h5", "a.npz", "data_shear_5.npy"):
    data = pcjax.load_dataset(tmp_path / name)
    np.testing.assert_array_equal(data.clouds, clouds)
    assert data.labels.tolist() == labels
  assert not pcjax.load_clouds(tmp_path).skipped


def test_labels_of_points_are_ignored_and_one_hot_labels_are_rejected(tmp_path):
  clouds = toys.make_clouds(3)
  path = save_arrays(tmp_path / "a.npz", points=clouds, labels=np.zeros((3, 64), int))
  assert pcjax.load_clouds(path, num_points=64).labels is None
  with pytest.raises(InputError, match="one class index per cloud"):
    pcjax.load_clouds(save_arrays(path, points=clouds, labels=np.eye(3)))


@given(
  seed=st.integers(0, 99),
  limit=st.integers(1, 30),
  name=st.sampled_from(["a.h5", "a.npz"]),
  order=st.sampled_from("CF"),
  channels_first=st.booleans(),
)
def test_slices_give_the_clouds_of_the_whole_array(
  tmp_path_factory, seed, limit, name, order, channels_first
):
  clouds, labels = toys.make_clouds(30, seed), np.arange(30) // 10
  array = np.asarray(clouds.swapaxes(1, 2) if channels_first else clouds, order=order)
  path = save_arrays(tmp_path_factory.mktemp("batch") / name, data=array, label=labels)
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(array_layout, "_BYTES_PER_SLICE", 3000)
    data = pcjax.load_clouds(path, limit=limit, normalization="none")
  indices = np.arange(limit) * 30 // limit
  np.testing.assert_array_equal(data.clouds, clouds[indices])
  np.testing.assert_array_equal(data.labels, labels[indices])


@pytest.mark.parametrize("shape", [(33_000_000, 3, 3), (400_000, 64, 3)])
def test_too_many_clouds_are_rejected_and_limit_reads_only_its_own(tmp_path, shape):
  with h5py.File(path := tmp_path / "a.h5", "w") as file:
    data = file.create_dataset("data", shape, "f4", chunks=(16, *shape[1:]))
    data[:2] = toys.make_clouds(2, points=shape[1])
  tracemalloc.start()
  try:
    with pytest.raises(InputError, match=f"{shape[0]:,} clouds.* limit is 100,000"):
      pcjax.load_clouds(path)
    if shape[1] == 64:
      assert pcjax.load_clouds(path, limit=2).clouds.shape == (2, 64, 3)
    assert tracemalloc.get_traced_memory()[1] < 2**21
  finally:
    tracemalloc.stop()


def test_cloud_limit_covers_all_files(tmp_path, monkeypatch):
  monkeypatch.setattr(base, "MAX_CLOUDS", 5)
  for name in ("a.npz", "b.npz"):
    save_arrays(tmp_path / name, points=toys.make_clouds(3))
  with pytest.raises(InputError, match="6 clouds, but the limit is 5"):
    pcjax.load_clouds(tmp_path)
  assert pcjax.load_clouds(tmp_path, limit=4, num_points=64).names[-1] == "b.npz[0]"


@pytest.mark.filterwarnings("ignore:.*dropped")
@pytest.mark.parametrize("missing", [0, np.nan])
def test_organized_array_is_one_cloud(tmp_path, missing):
  u, v = np.meshgrid(np.linspace(-1, 1, 64), np.linspace(-1, 1, 48))
  image = np.stack([u, v, 3 + u**2 + v**2], -1)
  image[u**2 + v**2 > 0.8] = missing
  np.save(tmp_path / "image.npy", image)
  np.savez(tmp_path / "open3d.npz", positions=image[image[..., 2] > 0], colors=image[0])
  np.testing.assert_array_equal(
    pcjax.load_cloud(tmp_path / "image.npy"), pcjax.load_cloud(tmp_path / "open3d.npz")
  )


def test_versions_of_one_cloud_are_not_an_organized_array(tmp_path):
  np.save(tmp_path / "a.npy", toys.make_clouds(1) + 1e-3 * toys.make_clouds(40))
  assert len(pcjax.load_clouds(tmp_path / "a.npy", num_points=64)) == 40
