"""Transforms adversarial clouds from files, and their clean clouds, to a model's frame.

They are never resampled, nor centered or scaled by their own points, since either can
undo an attack. At most they pass through the transform of their clean clouds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import spatial

from pcjax import validation
from pcjax.data import preprocessing
from pcjax.data.coordinate_frame import AXIS_ORDER, Frame, require_normalization
from pcjax.data.dataset import Dataset, concatenate_normals
from pcjax.data.formats.base import Origin, Shape
from pcjax.errors import InputError
from pcjax.types import HostCloud, HostClouds

_SAMPLE_SIZE = 16  # Clouds; they determine the frame of a whole file.
_AXIS_SWAP_PENALTY = 1.25  # Keeps the axes of a symmetric shape from a chance swap.
_MAX_DISTANCE = 0.4  # In radii of the clean cloud. No attack reaches it.


class AlignedPairs(NamedTuple):
  """Clean and adversarial clouds in the model's frame.

  Attributes:
    indices: The index of each pair in the data set.
    clean: The clean clouds.
    adversarial: The adversarial clouds.
    distance: The median distance within a pair, in radii of the clean cloud.
    normals: The normals of `clean`, if any.
    adversarial_normals: Those of `adversarial`, if every cloud has some.
  """

  indices: list[int]
  clean: HostClouds
  adversarial: list[HostCloud]
  distance: float
  normals: HostClouds | None
  adversarial_normals: list[HostCloud] | None


def pair_native_files(
  data: Dataset, adversarial: list[HostCloud], origins: list[Origin]
) -> tuple[Dataset, list[HostCloud]]:
  """Returns the clean clouds that `origins` name, and `adversarial` in their frames."""
  indices = {name: index for index, name in enumerate(data.names)}
  missing_names = [origin.name for origin in origins if origin.name not in indices]
  if not missing_names:
    data = data.take([indices[origin.name] for origin in origins])
  elif len(data) != len(origins):  # With equal counts, the data may have been renamed.
    raise InputError(
      f"The data lacks {missing_names[0]}, which was attacked. Check --data."
    )
  for frame, origin in zip(data.frames, origins, strict=True):
    require_normalization(origin.normalization, data.normalization, origin.name)
    shift = np.linalg.norm(np.subtract(frame.center, origin.frame.center))
    if frame.up != origin.frame.up or shift > 1e-6 * frame.radius:
      raise InputError(
        f"{origin.name} was attacked in another frame or sample. Give the attack's "
        "own --data, --up and --seed, and its flags for scans."
      )
  aligned = [o.frame.to_model(c) for o, c in zip(origins, adversarial, strict=True)]
  if missing_names:
    require_small_distance(_compute_median_distance(list(data.clouds), aligned))
  return data, aligned


def pair_clouds(
  data: Dataset, clouds: list[Shape | None], stored: Sequence[Shape] = ()
) -> AlignedPairs:
  """Aligns another tool's adversarial clouds with the clean ones.

  The tool may have started from the clouds as pcjax loads them, or from the files' own
  coordinates, and may have saved them y-up or z-up. The closest candidate is returned.

  Args:
    data: The clean clouds, as loaded for the model.
    clouds: An adversarial cloud for each, or None to omit the pair.
    stored: The clean clouds in file coordinates, unless the files hold meshes.
  """
  indices = [index for index, cloud in enumerate(clouds) if cloud is not None]
  if not indices:
    raise InputError("None of the chosen adversarial files can be read.")
  shapes = [cloud for cloud in clouds if cloud is not None]
  adversarial = [shape.vertices for shape in shapes]
  data, stored = data.take(indices), [stored[index] for index in indices if stored]
  point_count, sizes = data.clouds.shape[1], {len(cloud.vertices) for cloud in stored}
  subsets = []
  if sizes and min(sizes) >= point_count:
    subsets.append([preprocessing.take_points(c, slice(point_count)) for c in stored])
  if len(sizes) == 1 and validation.MIN_POINTS <= min(sizes) <= validation.MAX_POINTS:
    subsets.append(list(stored))
  sources = [list(map(Frame.to_file, data.frames, data.clouds))]
  sources += [[cloud.vertices for cloud in subset] for subset in subsets]
  swapped = [cloud[:, AXIS_ORDER["z"]] for cloud in adversarial]
  candidates, distances = [], []
  for oriented, penalty in ((adversarial, 1.0), (swapped, _AXIS_SWAP_PENALTY)):
    aligned = (_transform_to_model(data, source, oriented) for source in sources)
    for candidate in ((list(data.clouds), oriented), *aligned):
      candidates.append(candidate)
      distances.append(penalty * _compute_median_distance(*candidate))
  best_index = int(np.argmin(distances))
  (clean, adversarial), normals = candidates[best_index], data.normals
  # For each orientation, two candidates have the points of `data`; `subsets` follow.
  is_swapped, source_index = divmod(best_index, 2 + len(subsets))
  if (subset_index := source_index - 2) >= 0:
    converted = map(preprocessing.convert_normals, subsets[subset_index], data.frames)
    normals = concatenate_normals([cloud[None] for cloud in clean], list(converted))
  orientations = [Frame(up="z" if is_swapped else "y")] * len(shapes)
  adversarial_normals = convert_all_normals(shapes, orientations)
  if adversarial_normals and source_index:  # They were in the files' coordinates.
    adversarial_normals = [*map(Frame.permute_axes, data.frames, adversarial_normals)]
  return AlignedPairs(
    indices, np.stack(clean), adversarial, min(distances), normals, adversarial_normals
  )


def convert_all_normals(
  clouds: Sequence[Shape], frames: Sequence[Frame]
) -> list[HostCloud] | None:
  """Returns each cloud's normals in the model's axes, or None if a cloud has none."""
  batches = map(preprocessing.convert_normals, clouds, frames)
  normals = [batch[0] for batch in batches if batch is not None]
  return normals if len(normals) == len(clouds) else None


def require_small_distance(distance: float) -> None:
  """Raises an `InputError` if an `AlignedPairs.distance` exceeds that of any attack."""
  if distance > _MAX_DISTANCE:
    raise InputError(
      "The adversarial clouds are far from the clean ones, both in the files' own "
      "coordinates and in the model's frame. Check that they were made from this data."
    )


def _transform_to_model(
  data: Dataset, clean: list[HostCloud], adversarial: list[HostCloud]
) -> tuple[list[HostCloud], list[HostCloud]]:
  """Applies the frames of `clean` to both. They leave a normalized cloud unchanged."""
  frames = [Frame(up=frame.up) for frame in data.frames]
  if data.normalization == "unit_ball":
    up_axes = (frame.up for frame in frames)
    frames = list(map(Frame.from_dataset_cloud, clean, up_axes, data.names))
  aligned = [list(map(Frame.to_model, frames, each)) for each in (clean, adversarial)]
  return aligned[0], aligned[1]


def _compute_median_distance(
  clean: list[HostCloud], adversarial: list[HostCloud]
) -> float:
  """Returns the median, over sampled finite pairs, of the mean nearest distance."""
  pairs = list(zip(clean, adversarial, strict=True))[:: -(-len(clean) // _SAMPLE_SIZE)]
  distances = [
    np.mean([spatial.KDTree(a).query(b)[0].mean() for a, b in (pair, pair[::-1])])
    / Frame.fit(pair[0], "y", "a clean cloud").radius
    for pair in pairs
    if np.isfinite(pair[1]).all()
  ]
  return float(np.median(distances or [0.0]))
