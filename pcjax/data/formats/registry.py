"""The file formats by suffix. To add one, list its module in `_MODULE_NAMES`."""

import importlib

from pcjax.data.formats.base import FileFormat

_MODULE_NAMES = (
  *("off", "ply", "obj", "stl", "gltf", "pcd", "las", "e57", "raw_binary"),
  *("delimited", "npy", "hdf5"),
)

FORMATS: dict[str, FileFormat] = {
  suffix: module.FORMAT
  for module in (importlib.import_module(f".{n}", __package__) for n in _MODULE_NAMES)
  for suffix in module.FORMAT.suffixes
}
