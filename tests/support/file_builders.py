"""One cloud, and helpers that format it as the contents of a file."""

import numpy as np
import pytest

from pcjax import InputError
from pcjax.data import discovery
from tests.support import toys

POINTS = np.round(np.float64(toys.make_clouds(1)[0]), 4)


def format_table(row="{} {} {}", points=POINTS):
  return "".join(row.format(*point, i=i) + "\n" for i, point in enumerate(points))


def format_ply_header(count, encoding="ascii", kind="double", before="", after=""):
  axes = "".join(f"property {kind} {axis}\n" for axis in "xyz")
  return f"ply\nformat {encoding} 1.0\nelement vertex {count}\n{before}{axes}{after}end_header\n"  # noqa: E501


def format_ply(points):
  return format_ply_header(len(points)) + format_table(points=points)


def write_file(directory, name, contents):
  encoded = contents if isinstance(contents, bytes) else contents.encode()
  (directory / name).write_bytes(encoded)
  return directory / name


def assert_rejected(path, cause):
  with pytest.raises(InputError, match=cause) as caught:
    discovery.read_shapes(path)
  assert path.name in str(caught.value)
  assert "\n" not in str(caught.value)
