"""ASPRS LAS and its compressed form LAZ, through laspy."""

from pathlib import Path
from typing import Any

import numpy as np

from pcjax.data.formats import base, point_stream
from pcjax.data.formats.base import FileFormat, Shape, Vertices

_REQUIREMENT = "'pcjax[las]'"


def read_las(path: Path) -> list[Shape]:
  laspy = base.import_optional("laspy", _REQUIREMENT)
  with laspy.open(path, read_evlrs=False) as reader:
    if reader.header.are_points_compressed:
      base.import_optional("lazrs", _REQUIREMENT)
    blocks = map(_get_points, reader.chunk_iterator(point_stream.POINTS_PER_BLOCK))
    return [point_stream.collect_points(blocks, reader.header.point_count)]


def _get_points(records: Any) -> Vertices:
  points = np.stack([np.asarray(records[axis]) for axis in base.AXES], 1)
  points[np.asarray(records.withheld, bool)] = np.nan  # The format's mark of deletion.
  return points


FORMAT = FileFormat((".las", ".laz"), read_las, up_axis="z")
