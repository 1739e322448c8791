"""An output is replaced completely or not at all."""

import contextlib
import errno
import itertools
import os

import pytest

from pcjax.storage import filesystem, layouts, transaction
from tests.support.output_files import (
  NEW_FILES,
  OLD_FILES,
  USER_FILES,
  read_files,
  save_files,
  write_files,
)


class KilledError(BaseException):
  """Simulates SIGKILL: it is raised by every later file operation too."""


@pytest.mark.parametrize("error", [KilledError(), OSError(errno.ENOSPC, "Disk full")])
def test_failure_at_any_operation_leaves_one_complete_output(tmp_path, error):
  outcomes = []
  for failure_index in itertools.count():
    save_files(directory := tmp_path / str(failure_index), OLD_FILES)
    write_files(directory, USER_FILES)
    counter = itertools.count()

    def inject_failure(function, counter=counter, failure_index=failure_index):
      def call(*args, **kwargs):
        if next(counter) >= failure_index:
          raise error
        return function(*args, **kwargs)

      return call

    with (
      filesystem.lock_directory(directory),
      pytest.MonkeyPatch.context() as patch,
      contextlib.suppress(KilledError, OSError),
    ):
      for name in ("replace", "unlink", "rmdir", "mkdir", "fsync"):
        patch.setattr(os, name, inject_failure(getattr(os, name)))
      transaction.replace_output(
        directory, layouts.RESULTS_GROUP, lambda path: write_files(path, NEW_FILES)
      )
    complete_outputs = [OLD_FILES | USER_FILES, NEW_FILES | USER_FILES]
    if (directory / "summary.json").exists():
      assert read_files(directory) in complete_outputs
    transaction.recover_output(directory)
    outcomes.append(complete_outputs.index(read_files(directory)))
    save_files(directory, {"summary.json": "third"})
    assert read_files(directory) == {"summary.json": "third"} | USER_FILES
    if next(counter) <= failure_index:
      break
  assert outcomes == sorted(outcomes)
  assert set(outcomes) == {0, 1}
