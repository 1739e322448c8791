"""The reader interface."""

import importlib
import pkgutil

import numpy as np

import pcjax
from pcjax.data import formats
from pcjax.data.formats import registry
from pcjax.data.formats.base import FileFormat, Shape
from tests.support.file_builders import POINTS


def test_every_format_is_registered_with_distinct_suffixes():
  declared = []
  for module in pkgutil.iter_modules(formats.__path__, "pcjax.data.formats."):
    if file_format := getattr(importlib.import_module(module.name), "FORMAT", None):
      declared += file_format.suffixes
  assert sorted(declared) == sorted(registry.FORMATS)


def test_registered_format_is_discovered_and_uses_its_up_axis(tmp_path, monkeypatch):
  def read_raw(path):
    return [Shape(np.fromfile(path).reshape(-1, 3))]

  monkeypatch.setitem(registry.FORMATS, ".raw", FileFormat((".raw",), read_raw, "x"))
  POINTS.tofile(tmp_path / "a.RAW")
  cloud = pcjax.load_cloud(tmp_path, num_points=64, normalization="none")
  np.testing.assert_array_equal(cloud, np.float32(POINTS[:, [1, 0, 2]]))
