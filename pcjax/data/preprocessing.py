"""Converts one shape to a cloud of a fixed size in the model's frame."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from pcjax import validation
from pcjax.data import mesh_sampling, scan_preparation
from pcjax.data.coordinate_frame import Frame, require_normalization
from pcjax.data.dataset import Dataset
from pcjax.data.formats.base import Origin, Shape
from pcjax.data.formats.columns import Selection
from pcjax.data.scan_preparation import Preparation
from pcjax.errors import InputError
from pcjax.types import HostCloud, HostClouds
from pcjax.validation import MIN_POINTS

_MESH_OVERSAMPLING = 16  # Leaves enough points of an object on a larger ground.


class LoadOptions(NamedTuple):
  """The keyword arguments of `pcjax.load_cloud`, and one more.

  Attributes:
    keep_size: Whether a data set's clouds may keep a size other than `num_points`.
  """

  num_points: int
  up: str | None = None
  normalization: str = "unit_ball"
  seed: int = 0
  columns: Selection | None = None
  prepare: bool = True
  remove_ground: bool = False
  keep_size: bool = False


def preprocess_shape(
  shape: Shape,
  name: str,
  options: LoadOptions,
  *,
  prefer_prefix: bool = False,
  fit_frame: Callable[[HostCloud, str, str], Frame] = Frame.fit,
) -> Dataset:
  """Returns an unlabelled cloud. With `prefer_prefix`, the first points if unbiased."""
  up, size = options.up or "y", options.num_points
  is_mesh, stored_count = shape.faces is not None, shape.stored_count
  if is_mesh:
    is_oversampled = options.prepare and options.remove_ground
    count = size * _MESH_OVERSAMPLING if is_oversampled else size
    shape = _sample_mesh(shape, count, options.seed, name)
  stored, preparation = drop_artifacts(shape, name, options, is_mesh)
  cloud, count = take_points(stored, slice(size)), len(stored.vertices)
  is_usable = prefer_prefix and count >= size
  if not (is_usable and _is_unbiased_prefix(cloud.vertices, stored.vertices)):
    cloud = take_points(stored, _select_rows(count, options, name))
  frame = fit_frame(cloud.vertices, up, name)
  frame = frame if options.normalization == "unit_ball" else Frame(up=up)
  return Dataset(
    frame.to_model(cloud.vertices)[None],
    labels=None,
    class_names=None,
    names=(name,),
    frames=(frame,),
    normalization=options.normalization,
    reduced_from=(stored_count or count) if count > size and not is_mesh else 0,
    normals=convert_normals(cloud, frame),
    preparations=(preparation if preparation.describe() else None,),
  )


def restore_cloud(
  shape: Shape, origin: Origin, name: str, options: LoadOptions
) -> Dataset:
  """Returns a cloud that pcjax wrote. Resampling or rescaling could undo its attack."""
  require_normalization(origin.normalization, options.normalization, name)
  frame = dataclasses.replace(origin.frame, up=options.up or origin.frame.up)
  points = frame.to_model(shape.vertices)
  cloud = validation.validate_clouds(points, batched=False, name=name)
  validation.require_finite(cloud, name)
  normals = convert_normals(shape, frame)
  return Dataset(
    cloud[None], None, None, (name,), (frame,), origin.normalization, normals=normals
  )


def convert_normals(cloud: Shape, frame: Frame) -> HostClouds | None:
  """Returns a batch of one: unit normals in the model's axes, or zeros if invalid."""
  if cloud.normals is None:
    return None
  normals = frame.permute_axes(cloud.normals).astype(float)
  with np.errstate(all="ignore"):
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    # Rescaling the unit normals that pcjax wrote would change their last bits.
    units = np.where(np.abs(lengths - 1) < 1e-5, normals, normals / lengths)
  units[~np.isfinite(units).all(1)] = 0
  return units[None].astype(np.float32) if units.any() else None


def take_points(cloud: Shape, rows: slice | np.ndarray) -> Shape:
  """Returns the points that `rows` selects, with their normals."""
  normals = None if cloud.normals is None else cloud.normals[rows]
  return Shape(cloud.vertices[rows], normals=normals)


def drop_artifacts(
  shape: Shape, name: str, options: LoadOptions, is_mesh: bool = False
) -> tuple[Shape, Preparation]:
  """Returns the finite points of a cloud, with `options.prepare` as a raw scan's."""
  is_finite, count = np.isfinite(shape.vertices), len(shape.vertices)
  cloud = shape if is_finite.all() else take_points(shape, is_finite.all(1))
  preparation = Preparation(count)
  if options.prepare and len(cloud.vertices) >= MIN_POINTS:
    kept, preparation = scan_preparation.prepare_scan(
      cloud.vertices,
      options.up or "y",
      remove_ground=options.remove_ground,
      is_mesh_sample=is_mesh,
    )
  else:
    kept = np.ones(len(cloud.vertices), bool)
  preparation = dataclasses.replace(
    preparation, examined=count, non_finite=count - len(kept)
  )
  if kept.sum() < min(count, MIN_POINTS):
    raise InputError(
      f"{name} has {kept.sum()} points, but at least {MIN_POINTS} are needed: "
      f"{preparation.describe()}."
    )
  return (cloud if kept.all() else take_points(cloud, kept)), preparation


def _is_unbiased_prefix(prefix: HostCloud, points: HostCloud) -> bool:
  """Tests whether `prefix` has the mean of `points`, which fails in scan order."""
  if len(prefix) == len(points):
    return True
  offsets = np.subtract(points.T, prefix.mean(0, dtype=float)[:, None], order="C")
  return np.sum(offsets.mean(1) ** 2) <= 16 / len(prefix) * offsets.var(1).sum()


def _select_rows(count: int, options: LoadOptions, name: str) -> Int[np.ndarray, " n"]:
  """Returns `options.num_points` indices into a cloud of `count` points."""
  num_points, prefix = options.num_points, f"{name} has {count} points"
  if count < MIN_POINTS:
    raise InputError(f"{prefix}, but at least {MIN_POINTS} are needed.")
  if count < num_points:
    warnings.warn(f"{prefix}; they repeat to make {num_points}.", stacklevel=1)
    return np.arange(num_points) % count
  indices = np.random.default_rng(options.seed).choice(count, num_points, replace=False)
  return np.sort(indices)


def _sample_mesh(mesh: Shape, count: int, seed: int, name: str) -> Shape:
  assert mesh.faces is not None
  areas = mesh_sampling.compute_triangle_areas(mesh.vertices, mesh.faces)
  invalid = ~np.isfinite(areas)
  areas[invalid] = 0
  if not areas.any():
    raise InputError(f"The faces of {name} have no area.")
  if invalid.any():
    warnings.warn(f"{name}: dropped {invalid.sum():,} non-finite faces.", stacklevel=1)
  return mesh_sampling.sample_triangles(mesh, areas, count, seed)
