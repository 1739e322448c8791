"""A job's resume state never claims a user's files."""

import pytest

from pcjax import InputError
from pcjax.storage import layouts
from pcjax.storage.output import Output
from pcjax.storage.resumable_job import ResumableJob
from tests.support.output_files import NEW_FILES, read_files, write_files


def test_user_file_in_the_resume_state_survives(tmp_path):
  with ResumableJob(
    Output(tmp_path, layouts.build_run_layout(), False), {"a": 1}
  ) as job:
    job.state.initialize()
    write_files(job.state.directory, {"0.npz": "", "1/data": "", "notes.txt": "user"})
    job.commit(lambda staging: write_files(staging, NEW_FILES))
  assert read_files(tmp_path) == NEW_FILES | {"unfinished/notes.txt": "user"}


def test_user_settings_file_is_not_a_resume_state(tmp_path):
  write_files(tmp_path, files := {"unfinished/settings.json": '{"theme": "dark"}'})
  job = ResumableJob(Output(tmp_path, layouts.CHECKPOINT, True), {"a": 1})
  with pytest.raises(InputError, match="not written by pcjax"), job:
    pass
  assert read_files(tmp_path) == files
