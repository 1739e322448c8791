"""`Dataset`: clouds of one size, with their labels, names and frames."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from pcjax import validation
from pcjax.data.coordinate_frame import Frame
from pcjax.data.scan_preparation import Preparation
from pcjax.errors import InputError
from pcjax.types import HostClouds, HostLabels

_VALIDATION_STRIDE = 20


@dataclasses.dataclass(frozen=True)
class Dataset:
  """Clouds in the model's frame.

  Attributes:
    clouds: The points.
    labels: Class indices, if there are any.
    class_names: The name of each class index, if known.
    names: A name for each cloud: its file, and its index if the file has several.
    frames: For each cloud, the transform to its file's axes and units.
    normalization: `unit_ball`, or `none` if the clouds keep their files' units.
    source: A description of the data set's layout, variant and split.
    reduced_from: The size of the largest cloud that was subsampled, or 0.
    skipped: The files that could not be read, each with the cause.
    meshes: For each cloud, the mesh file that it was sampled from, or None.
    normals: Each point's unit normal, from its file or its mesh's face, or zero if it
      has none. None if no point has one.
    preparations: For each cloud, the artifacts that were found in its file, or None.
    is_up_assumed: Whether the up axis is the formats' default, and not the caller's.
  """

  clouds: HostClouds
  labels: HostLabels | None
  class_names: tuple[str, ...] | None
  names: tuple[str, ...]
  frames: tuple[Frame, ...]
  normalization: str = "unit_ball"
  source: str = ""
  reduced_from: int = 0
  skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)
  meshes: tuple[Path | None, ...] = ()
  normals: HostClouds | None = None
  preparations: tuple[Preparation | None, ...] = ()
  is_up_assumed: bool = False

  def __post_init__(self) -> None:
    for name in ("meshes", "preparations"):
      if len(getattr(self, name)) != len(self):
        object.__setattr__(self, name, (None,) * len(self))
    if self.normals is not None and np.shape(self.normals) != np.shape(self.clouds):
      object.__setattr__(self, "normals", None)  # `clouds` was replaced.

  def __len__(self) -> int:
    return len(self.clouds)

  def take(self, rows: Any) -> "Dataset":
    """Returns the clouds that `rows`, a slice, a mask or an index array, selects."""
    indices = np.arange(len(self))[rows]
    return dataclasses.replace(
      self,
      clouds=self.clouds[indices],
      labels=None if self.labels is None else self.labels[indices],
      names=tuple(self.names[index] for index in indices),
      frames=tuple(self.frames[index] for index in indices),
      meshes=tuple(self.meshes[index] for index in indices),
      preparations=tuple(self.preparations[index] for index in indices),
      normals=None if self.normals is None else self.normals[indices],
    )

  def require_labels(self) -> HostLabels:
    """Returns the labels, or raises `InputError` if there are none."""
    if self.labels is None:
      raise InputError(
        "Labels are required: use a directory per class, or an .h5 file with `label`."
      )
    return self.labels

  @property
  def num_classes(self) -> int:
    if self.class_names:
      return len(self.class_names)
    return int(self.require_labels().max()) + 1

  def with_classes(self, class_names: tuple[str, ...] | None) -> "Dataset":
    """Renumbers the labels to a model's classes, by name where both have names."""
    if self.labels is None or self.class_names is None or class_names is None:
      return self
    class_indices = validation.get_class_indices(
      self.class_names, class_names, owner="data", other="model"
    )
    return dataclasses.replace(
      self, labels=class_indices[self.labels], class_names=class_names
    )

  def split_holdout(self) -> tuple["Dataset", "Dataset"]:
    """Returns the training part and the validation part."""
    is_validation = get_validation_mask(self.require_labels())
    return self.take(~is_validation), self.take(is_validation)


def get_validation_mask(labels: HostLabels) -> Bool[np.ndarray, " b"]:
  """Returns the mask of the held-out clouds: every 20th, in order of class."""
  by_class, mask = np.argsort(labels, kind="stable"), np.zeros(len(labels), bool)
  mask[by_class[min(_VALIDATION_STRIDE, len(labels)) // 2 :: _VALIDATION_STRIDE]] = True
  return mask


def concatenate_datasets(parts: Sequence[Dataset], source: Path | str) -> Dataset:
  """Concatenates `parts`, which are from one directory and so have the same classes."""
  if len({part.clouds.shape[1] for part in parts}) > 1:
    raise InputError(
      f"The files of {source} differ in their number of points. Load each alone."
    )
  labels = [part.labels for part in parts if part.labels is not None]
  if 0 < len(labels) < len(parts):
    warnings.warn(
      f"Only some files of {source} have labels, so none is used.", stacklevel=1
    )
  has_labels = len(labels) == len(parts)
  return Dataset(
    clouds=np.concatenate([part.clouds for part in parts]),
    labels=np.concatenate(labels) if has_labels else None,
    class_names=parts[0].class_names if has_labels else None,
    names=tuple(name for part in parts for name in part.names),
    frames=tuple(frame for part in parts for frame in part.frames),
    normalization=parts[0].normalization,
    reduced_from=max(part.reduced_from for part in parts),
    meshes=tuple(file for part in parts for file in part.meshes),
    preparations=tuple(each for part in parts for each in part.preparations),
    normals=concatenate_normals(
      [part.clouds for part in parts], [part.normals for part in parts]
    ),
  )


def concatenate_normals(
  batches: Sequence[HostClouds], normals: Sequence[HostClouds | None]
) -> HostClouds | None:
  """Returns the normals of all `batches`, with zeros for None, unless all are None."""
  if all(each is None for each in normals):
    return None
  pairs = zip(batches, normals, strict=True)
  return np.concatenate([np.zeros_like(b) if n is None else n for b, n in pairs])
