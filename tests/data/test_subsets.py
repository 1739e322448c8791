"""`limit` selects a sample of the whole data set."""

import h5py
import numpy as np
import pytest
from hypothesis import given, strategies

import pcjax
from pcjax.data import subsets
from tests.support import toys

SORTED = np.repeat(np.arange(10), 10)
ORDERS = {
  "sorted": SORTED,
  "two sorted shards": np.tile(np.repeat(np.arange(10), 5), 2),
  "one row appended": np.append(SORTED, 0),
  "shuffled rows appended": np.append(SORTED, np.tile(np.arange(10), 15)),
  "shards of disjoint classes": np.append(np.arange(100) % 5, np.arange(100) % 5 + 5),
}


def write_shard(path, labels):
  with h5py.File(path, "w") as file:
    file["data"], file["label"] = toys.make_clouds(len(labels), points=32), labels


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("file_stem", ["ply_data_test", "shard"])
def test_limit_covers_every_class_of_an_ordered_set(tmp_path, order, file_stem):
  for index, labels in enumerate(np.array_split(ORDERS[order], 2)):
    write_shard(tmp_path / f"{file_stem}{index}.h5", labels)
  data = pcjax.load_clouds(tmp_path, limit=20)
  assert len(data) == 20
  assert set(data.labels) == set(range(10))


@pytest.mark.parametrize("labels", [[0, 0, 1, 1, 2, 2] * 2, [0, 0, 0, 1, 1, 2, 2, 0]])
def test_small_ordered_sets_are_detected(labels):
  assert subsets.is_ordered_by_class(np.array(labels))


@given(strategies.integers(0, 2**31), strategies.integers(2, 40))
def test_a_shuffled_set_keeps_its_first_clouds(seed, class_count):
  labels = np.random.default_rng(seed).integers(class_count, size=400)
  assert subsets.select_indices(400, labels, 50).tolist() == list(range(50))


@given(
  strategies.lists(strategies.integers(5, 30), min_size=3, max_size=20),
  strategies.integers(1, 4),
  strategies.integers(1, 14),
)
def test_the_sample_is_proportional_to_class_size(class_sizes, shard_count, limit):
  labels = np.tile(np.repeat(np.arange(len(class_sizes)), class_sizes), shard_count)
  indices = subsets.select_indices(len(labels), labels, limit)
  assert len(set(indices)) == limit
  actual = np.bincount(labels[indices], minlength=len(class_sizes))
  assert np.abs(actual - limit * np.divide(class_sizes, sum(class_sizes))).max() < 1


@pytest.mark.parametrize("name", ["modelnet40", "modelnet40_uniform"])
@pytest.mark.parametrize("split", ["test", "train"])
def test_modelnet40_counts_as_shuffled(shared, name, split):
  labels = []
  for path in sorted((shared / "data" / name).glob(f"ply_data_{split}?.h5")):
    with h5py.File(path) as file:
      labels.extend(file["label"][:].ravel())
  assert len(labels) > 2000
  assert not subsets.is_ordered_by_class(np.array(labels))
