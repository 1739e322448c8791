"""Behavior without h5py, which is optional."""

import sys

import pytest

import pcjax
from tests.support import toys
from tests.support.subprocesses import run_python


@pytest.mark.parametrize("data", ["dataset", "dataset/ply_data_test0.h5"])
def test_hdf5_without_h5py_reports_the_remedy_in_one_line(tmp_path, monkeypatch, data):
  toys.write_dataset(tmp_path / "dataset")
  monkeypatch.setitem(sys.modules, "h5py", None)
  for load in (pcjax.load_dataset, pcjax.load_clouds):
    with pytest.raises(pcjax.InputError) as raised:
      load(tmp_path / data)
    [line] = str(raised.value).splitlines()
    assert "ply_data_test0.h5" in line
    assert "`pip install h5py`" in line
    assert line.endswith("no wheel for this version of Python.")


@pytest.mark.slow
def test_every_module_imports_without_h5py_or_imagecodecs():
  program = """
import importlib, pkgutil, sys
sys.modules["h5py"] = sys.modules["imagecodecs"] = None
import pcjax
for module in pkgutil.walk_packages(pcjax.__path__, "pcjax."):
  if not module.name.endswith("__main__"):
    print(importlib.import_module(module.name).__name__)
"""
  assert "pcjax.data.formats.pcd" in run_python("-c", program).split()
