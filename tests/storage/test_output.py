"""An output replaces only files that pcjax wrote."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcjax import InputError
from pcjax.models import checkpoints
from pcjax.storage import layouts, manifest
from pcjax.storage.output import Output
from tests.support.output_files import (
  NEW_FILES,
  USER_FILES,
  read_files,
  save_files,
  write_files,
)

STORED = Path(__file__).parents[1] / "stored"
RECORD = {"kind": "classifier", "architecture": "pointnet"}


def save_checkpoint(directory, weights):
  Output(directory, layouts.CHECKPOINT, True).save(
    lambda staging: checkpoints.save_checkpoint(staging, RECORD, {"weights": weights})
  )


def load_weights(directory):
  return checkpoints.load_checkpoint(directory, "classifier")[1]["weights"]


PATHS = st.sets(st.sampled_from(["summary.json", "a", "b/c", "b/d", "e/f/g", "e/h"]))


@given(old_paths=PATHS, user_paths=PATHS, new_paths=PATHS)
def test_user_files_are_never_changed(
  tmp_path_factory, old_paths, user_paths, new_paths
):
  directory = tmp_path_factory.mktemp("output")
  save_files(directory, dict.fromkeys(old_paths, "old"))
  write_files(directory, user_files := dict.fromkeys(user_paths, "user"))
  expected, new_files = read_files(directory), dict.fromkeys(new_paths, "new")
  if user_paths & {"summary.json", *new_paths}:
    with pytest.raises(InputError, match="not written by pcjax"):
      save_files(directory, new_files)
  else:
    save_files(directory, new_files)
    expected = user_files | new_files
  assert read_files(directory) == expected


def test_manifest_cannot_own_a_file_outside_its_directory(tmp_path):
  write_files(tmp_path, {"data/user.txt": "user", "run/notes.txt": "user"})
  (tmp_path / "run/link").symlink_to(tmp_path / "data")
  paths = ["../data/user.txt", "link/user.txt", str(tmp_path / "data/user.txt")]
  files = dict.fromkeys(paths, manifest.hash_file(tmp_path / "data/user.txt"))
  manifest.write_manifest(tmp_path / "run", layouts.RESULTS_GROUP, files)
  save_files(tmp_path / "run", NEW_FILES)
  assert (tmp_path / "data/user.txt").read_text() == "user"


@pytest.mark.parametrize("name", ["version_1", "version_1_with_ply", "audit_version_1"])
def test_output_without_a_manifest_is_replaced_completely(tmp_path, name):
  shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
  write_files(tmp_path, USER_FILES | {"by_points/notes.txt": "user"})
  ply_file = STORED / "version_1_with_ply/adversarial/0000_chair.ply"
  shutil.copy(ply_file, tmp_path / "adversarial/0000_chair_copy.ply")
  save_files(tmp_path, NEW_FILES)
  user_paths = {*USER_FILES, "by_points/notes.txt", "adversarial/0000_chair_copy.ply"}
  assert read_files(tmp_path).keys() == NEW_FILES.keys() | user_paths


def test_part_of_an_audit_is_not_an_output_directory(tmp_path):
  shutil.copytree(STORED / "audit_version_1", tmp_path, dirs_exist_ok=True)
  with pytest.raises(InputError, match="part of the output"):
    save_files(tmp_path / "by_points", NEW_FILES)


@pytest.mark.parametrize("path", ["arrays/user.npy", "arrays", "record.json"])
def test_checkpoint_rejects_a_name_conflict(tmp_path, path):
  write_files(tmp_path, {path: "{}"})
  with pytest.raises(InputError, match="not written by pcjax"):
    save_checkpoint(tmp_path, np.ones(3))
  assert read_files(tmp_path) == {path: "{}"}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_checkpoint_and_results_share_a_directory(tmp_path, has_manifest):
  save_checkpoint(tmp_path, np.zeros(3))
  old_data_files = set(tmp_path.glob("arrays/**/d/*"))
  if not has_manifest:
    manifest.get_manifest_file(tmp_path, layouts.CHECKPOINT_GROUP).unlink()
  write_files(tmp_path, {"arrays/notes.txt": "user"})
  save_files(tmp_path, NEW_FILES)
  save_checkpoint(tmp_path, np.ones(3))
  np.testing.assert_array_equal(load_weights(tmp_path), np.ones(3))
  assert (
    read_files(tmp_path).items() >= (NEW_FILES | {"arrays/notes.txt": "user"}).items()
  )
  assert old_data_files
  assert not any(file.exists() for file in old_data_files)


@pytest.mark.parametrize("name", ["run[1]", "a*b? %20#{c}", "é\\x", "gs:"])
def test_checkpoint_loads_from_a_path_with_special_characters(tmp_path, name):
  save_checkpoint(tmp_path / name / "model", np.arange(2000.0))
  np.testing.assert_array_equal(load_weights(tmp_path / name / "model"), range(2000))
  for text in read_files(tmp_path / name).values():
    assert tmp_path.name not in text
    assert "pcjax-" not in text


def test_checkpoint_that_orbax_left_unmerged_loads(tmp_path):
  directory = tmp_path / "run[1]"  # What 0.5.0 did: Orbax gets the final path.
  directory.mkdir()
  checkpoints._write_with_orbax(directory / "arrays", {"weights": np.arange(2000.0)})
  (directory / "record.json").write_text(json.dumps({"format_version": 1, **RECORD}))
  np.testing.assert_array_equal(load_weights(directory), range(2000))


def test_write_failure_keeps_the_old_checkpoint_and_logs_nothing(tmp_path, caplog):
  save_checkpoint(tmp_path, np.ones(3))
  assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
  limits = resource.getrlimit(resource.RLIMIT_FSIZE)
  resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
  try:
    with pytest.raises(OSError, match="File too large"):
      save_checkpoint(tmp_path, np.random.default_rng(0).random(2**18))
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
  assert not caplog.records
  np.testing.assert_array_equal(load_weights(tmp_path), np.ones(3))
