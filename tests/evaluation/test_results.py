"""`load_results` on the stored runs of every release."""

import json
import shutil

import numpy as np
import pytest

import pcjax
from pcjax import InputError
from tests.support.file_builders import write_file
from tests.support.subprocesses import ROOT, STORED_RUNS


@pytest.mark.parametrize("directory", STORED_RUNS, ids=lambda path: path.name)
def test_load_results_reads_every_stored_array(directory):
  run = pcjax.load_results(directory)
  for name, stored in np.load(directory / "results.npz").items():
    if name != "pcjax_format_version":
      metric = run.distortion.get(name.removeprefix("distortion_"))
      np.testing.assert_array_equal(getattr(run, name, metric), stored)
  assert run.summary == json.loads((directory / "summary.json").read_text())
  for file in directory.glob("adversarial/0000_*.ply"):
    np.testing.assert_array_equal(pcjax.load_cloud(file), run.points[0])


def test_newer_format_version_is_rejected(tmp_path):
  shutil.copy(ROOT / "tests/stored/version_1/summary.json", tmp_path)
  np.savez(tmp_path / "results.npz", pcjax_format_version=99)
  header = "ply\nformat ascii 1.0\ncomment pcjax.format_version 99\nend_header\n"
  with pytest.raises(InputError, match="version 99: upgrade"):
    pcjax.load_results(tmp_path)
  with pytest.raises(InputError, match="version 99: upgrade"):
    pcjax.load_cloud(write_file(tmp_path, "a.ply", header))
