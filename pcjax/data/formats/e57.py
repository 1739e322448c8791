"""ASTM E57, through pye57: all scans of a file as one cloud, each in its pose."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from pcjax.data.formats import base, point_stream
from pcjax.data.formats.base import FileFormat, Shape, Vertices

_FIELD_SUFFIXES = {
  "cartesian": ("X", "Y", "Z"),
  "spherical": ("Range", "Azimuth", "Elevation"),
}


def read_e57(path: Path) -> list[Shape]:
  pye57 = base.import_optional("pye57", "'pcjax[e57]'", needs_wheel=True)
  with contextlib.closing(pye57.libe57.ImageFile(str(path), "r")) as file:
    scans = pye57.ScanHeader.from_data3d(file.root()["data3D"])
    blocks = (_iterate_blocks(pye57, file, scan) for scan in scans if scan.point_count)
    count = sum(scan.point_count for scan in scans)
    return [point_stream.collect_points(itertools.chain.from_iterable(blocks), count)]


def _iterate_blocks(pye57: ModuleType, file: Any, scan: Any) -> Iterator[Vertices]:
  """`pye57.E57.read_scan` would hold several copies of the whole scan."""
  system = "cartesian" if "cartesianX" in scan.point_fields else "spherical"
  names = [system + suffix for suffix in _FIELD_SUFFIXES[system]]
  names += {f"{system}InvalidState"} & set(scan.point_fields)
  size = min(scan.point_count, point_stream.POINTS_PER_BLOCK)
  fields, buffers = np.zeros((4, size)), pye57.libe57.VectorSourceDestBuffer()
  for name, field in zip(names, fields, strict=False):
    buffers.append(pye57.libe57.SourceDestBuffer(file, name, field, size, True, True))
  rotation = Rotation.from_quat(_read_pose(scan, "rotation", "xyzw") or [0, 0, 0, 1])
  translation = _read_pose(scan, "translation", "xyz") or 0.0
  with contextlib.closing(scan.points.reader(buffers)) as reader:
    while count := reader.read():
      points = fields[:3, :count].T
      if system == "spherical":
        points = pye57.utils.convert_spherical_to_cartesian(points)
      # Some writers do not flag a missing return, which the pose would then move.
      is_missing = (fields[3, :count] != 0) | ~points.any(1)
      points = rotation.apply(points) + translation
      points[is_missing] = np.nan
      yield points


def _read_pose(scan: Any, part: str, components: str) -> list[float]:
  """Reads by name, since writers differ in the order of the components."""
  if not (scan.has_pose() and scan["pose"].isDefined(part)):
    return []
  return [scan["pose"][part][name].value() for name in components]


FORMAT = FileFormat((".e57",), read_e57, up_axis="z")
