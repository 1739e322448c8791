"""The methods of `Dataset`."""

import numpy as np
import pytest

import pcjax
from pcjax import InputError
from tests.support import toys


def test_validation_split_is_a_stratified_training_subset(tmp_path):
  directory = toys.write_dataset(tmp_path, train=120)
  training, validation = pcjax.load_dataset(directory, "train").split_holdout()
  assert (len(training), np.bincount(validation.labels).tolist()) == (114, [2, 2, 2])
  assert not set(training.names) & set(validation.names)
  assert pcjax.load_dataset(directory, "validation").names == validation.names


def test_labels_are_matched_by_name_or_rejected(tmp_path):
  data = pcjax.load_dataset(toys.write_dataset(tmp_path))
  renumbered = data.with_classes(("deep", "flat", "wide", "tall"))
  assert renumbered.labels[:3].tolist() == [2, 3, 0]
  with pytest.raises(InputError, match="the model lacks: 'deep'"):
    data.with_classes(("wide", "tall"))
