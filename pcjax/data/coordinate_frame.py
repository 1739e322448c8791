"""The model's coordinate frame: centered, within the unit ball, and y-up."""

import dataclasses
import typing

import numpy as np

from pcjax import options
from pcjax.errors import InputError
from pcjax.types import HostCloud

# Swaps, not rotations: (x, z, y) is how ModelNet40's HDF5 files were made from its
# meshes, and the orientation matters to a classifier. Each is its own inverse.
AXIS_ORDER = {"x": [1, 0, 2], "y": [0, 1, 2], "z": [0, 2, 1]}
Normalization = typing.Literal["unit_ball", "none"]
NORMALIZATIONS = typing.get_args(Normalization)


def validate_normalization(name: str) -> None:
  """Rejects an unknown normalization. None is not accepted for `none`."""
  options.validate_value("normalization", str(name), Normalization)


def validate_up_axis(name: str) -> None:
  """Rejects an unknown up axis."""
  options.validate_value("up axis", name, typing.Literal["x", "y", "z"])


def require_normalization(stored: str, expected: str, name: str) -> None:
  """Rejects adversarial clouds that were made for a model of another normalization."""
  if stored != expected:
    raise InputError(
      f"{name} has normalization {stored}, but {expected} is needed, and an attack's "
      "results are never altered."
    )


@dataclasses.dataclass(frozen=True)
class Frame:
  """The map between a file's coordinates and the model's.

  Attributes:
    center: The file's coordinates of the model's origin.
    radius: The model's unit of length, in the file's units.
    up: The file's up axis.
  """

  center: tuple[float, ...] = (0.0, 0.0, 0.0)
  radius: float = 1.0
  up: str = "y"

  def __post_init__(self) -> None:
    validate_up_axis(self.up)

  @classmethod
  def fit(cls, points: HostCloud, up: str, name: str) -> "Frame":
    """Returns the frame in which `points` have zero mean and a maximum norm of 1."""
    if (points == points[0]).all():
      raise InputError(f"All points of {name} coincide.")
    with np.errstate(over="ignore", invalid="ignore"):
      center = points.mean(0, dtype=np.float64)
      radius = np.linalg.norm(points - center, axis=1).max()
    if not 0 < radius < np.inf:
      raise InputError(f"The coordinates of {name} are too large or small to scale.")
    return cls(tuple(center.tolist()), float(radius), up)

  @classmethod
  def from_dataset_cloud(cls, points: HostCloud, up: str, name: str) -> "Frame":
    """Like `fit`, but does not rescale a subset of an already normalized cloud."""
    fitted = cls.fit(points, up, name)
    if np.linalg.norm(fitted.center) < 0.15 and 0.8 < fitted.radius < 1.15:
      return cls(up=up)
    return fitted

  def to_model(self, points: HostCloud) -> HostCloud:
    """Returns float32 points in the model's frame."""
    scaled = (np.asarray(points, np.float64) - self.center) / self.radius
    return scaled[:, AXIS_ORDER[self.up]].astype(np.float32)

  def permute_axes(self, normals: HostCloud) -> HostCloud:
    """Maps normals from the file's axes to the model's, or back."""
    return normals[:, AXIS_ORDER[self.up]]

  def to_file(self, points: HostCloud) -> HostCloud:
    """Returns float64 points in the file's axes and units."""
    permuted = np.asarray(points, np.float64)[:, AXIS_ORDER[self.up]]
    return permuted * self.radius + self.center
