"""A journal returns what was stored, whatever the batch sizes."""

from typing import NamedTuple

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pcjax.storage.journal import Journal
from pcjax.storage.resume_state import ResumeState


class Batch(NamedTuple):
  values: np.ndarray
  mask: np.ndarray


@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=12))
def test_reopened_journal_has_the_stored_rows_in_order(tmp_path_factory, sizes):
  directory, values = tmp_path_factory.mktemp("job"), np.arange(float(sum(sizes)))

  def open_journal():
    return Journal(ResumeState(directory, {"seed": 0}, overwrite=False), Batch)

  for part in np.split(values, np.cumsum(sizes)[:-1]):
    open_journal().extend([Batch(part, part > 2)])
  assert open_journal().get_start_index() == len(values)
  np.testing.assert_equal(open_journal().concatenate(), Batch(values, values > 2))
