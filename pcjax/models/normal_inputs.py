"""Supplies the normals of a network that takes [N, 6], so that it is a model of [N, 3].

Each function of such a `Classifier` contains a `NormalSource` as a pytree node. The
functions here find and replace those nodes, at any depth of defenses and ensembles, and
return a model without one unchanged.
"""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int

from pcjax import options, validation
from pcjax.errors import InputError
from pcjax.geometry import neighbors, oriented_normals, plane_consensus
from pcjax.kernels import chunking, gather
from pcjax.types import Cloud

NormalMode = Literal["follow", "fixed", "estimate", "pca"]
NORMAL_MODES = typing.get_args(NormalMode)


class Reference(typing.NamedTuple):
  """A clean cloud, or a batch.

  Attributes:
    points: Its positions.
    normals: The normals from which a perturbed cloud's derive, with none missing.
    given_normals: The caller's normals, which are zero where missing.
  """

  points: Float[Array, "*batch n 3"]
  normals: Float[Array, "*batch n 3"]
  given_normals: Float[Array, "*batch n 3"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NormalSource:
  """The function from a cloud to its normals.

  Attributes:
    reference: The cloud that it is a perturbed version of. Without one, every mode
      behaves as `pca`.
    mode: `follow` takes the normal of the nearest reference point, tilted by the local
      displacements. `estimate` does too, but ignores the given normals. `fixed` keeps
      each row's normal. `pca` ignores `reference`, and fits the cloud itself.
    approximate: Whether neighbor searches may be approximate.
  """

  reference: Reference | None
  mode: NormalMode = dataclasses.field(metadata={"static": True})
  approximate: bool = dataclasses.field(metadata={"static": True})

  def __call__(self, points: Cloud) -> Cloud:
    if self.reference is None or self.mode == "pca":
      return oriented_normals.estimate_normals(points, self._find_members(points))
    if self.reference.points.ndim == 3:
      raise InputError(
        f"The model has the normals of {len(self.reference.points):,} clouds, but is "
        "given one. Pass that cloud and its normals to with_normals."
      )
    clean, normals, _ = (array.astype(points.dtype) for array in self.reference)
    sources = self._find_sources(points, clean)
    origins, normals = (gather.take_rows(array, sources) for array in (clean, normals))
    if self.mode == "fixed":
      return normals
    return oriented_normals.transport_normals(
      points, points - origins, normals, self._find_members(points)
    )

  def describe(self) -> str:
    """Returns where the normals come from, and what they do when points move."""
    if self.reference is None or self.mode == "pca":
      return "recomputed by PCA when points move"
    change = (
      "stay fixed when points move" if self.mode == "fixed" else "follow moved points"
    )
    points, _, given_normals = map(np.asarray, self.reference)
    is_known = _is_known(given_normals)
    if self.mode == "estimate" or not is_known.any():
      return f"estimated from the points; they {change}"
    origin = "the data's" + ("" if is_known.all() else ", or estimated where missing")
    hint = ". They point inwards; --normals=estimate replaces them"
    return f"{origin}; they {change}" + hint * _are_inward(points, given_normals)

  def _find_members(self, points: Cloud) -> oriented_normals.Neighborhoods:
    return oriented_normals.find_neighborhoods(points, approximate=self.approximate)

  def _find_sources(self, points: Cloud, clean: Cloud) -> Int[Array, " n"]:
    """Returns the index of the row of `clean` that each point derives from."""
    nearest = neighbors.nearest(points, clean, approximate=self.approximate)
    if len(points) != len(clean):
      return nearest
    own_distances, nearest_distances = (
      ((points - rows) ** 2).sum(-1)
      for rows in (clean, gather.take_rows(clean, nearest))
    )
    # Coincident points may have opposite normals, so a tie goes to the point's own row.
    is_own = own_distances <= nearest_distances
    if self.mode == "fixed":  # The exception is a removed row, which copies another.
      is_own |= nearest_distances > 0
    return jnp.where(is_own, jnp.arange(len(points)), nearest)


def prepend_source(
  apply_fn: Partial, mode: NormalMode = "follow", *, approximate: bool
) -> Partial:
  """Converts `apply_fn`, which takes clouds [N, 6], to a function of [N, 3]."""
  return Partial(_apply_with_normals, NormalSource(None, mode, approximate), apply_fn)


def add_sources[ModelT](model: ModelT) -> ModelT:
  """Applies `prepend_source` to each function of a `Classifier`."""
  functions = {
    name: prepend_source(apply_fn, approximate=name != "exact")
    for name in ("exact", "fast", "features")
    if (apply_fn := getattr(model, name))
  }
  return dataclasses.replace(typing.cast(Any, model), **functions)


def find_source(model: Any) -> NormalSource | None:
  """Returns the first source in `model`, which is that of its exact form, if any."""
  return next(filter(_is_source, jax.tree.leaves(model, _is_source)), None)


def get_mode(model: Any) -> NormalMode | None:
  """Returns the mode of `model`, or None if it takes no normals."""
  source = find_source(model)
  return None if source is None else source.mode


def set_mode[ModelT](model: ModelT, mode: NormalMode | None) -> ModelT:
  """Returns `model` with `mode`, unless that is None."""
  if mode is None:
    return model
  options.validate_value("normals", mode, NormalMode)
  if (source := find_source(model)) is None:
    raise InputError(f"normals is {mode!r}, but the model takes no normals.")
  if source.reference is None or source.mode == mode:
    return _replace_fields(model, mode=mode)
  points, _, normals = source.reference
  reference = _build_reference(points, normals, mode)
  return _replace_fields(model, mode=mode, reference=reference)


def bind_reference[ModelT](model: ModelT, points: Any, normals: Any) -> ModelT:
  """Validates and sets the reference. See `Classifier.with_normals`."""
  if (source := find_source(model)) is None:
    return model
  points = validation.validate_float_array(points, "points")
  points = validation.validate_clouds(points, batched=points.ndim == 3)
  if normals is None:
    normals = np.zeros(points.shape, np.float32)
  normals = validation.validate_float_array(normals, "normals")
  if normals.shape != points.shape:
    raise InputError(
      f"normals must have shape {list(points.shape)}, not {list(normals.shape)}."
    )
  if not validation.is_traced(normals):
    lengths = np.linalg.norm(normals, axis=-1)
    for length in lengths[(lengths != 0) & ~(np.abs(lengths - 1) < 0.1)][:1]:
      raise InputError(f"normals must have length 1, or 0 if missing, not {length:g}.")
  reference = source.reference
  if not (
    reference
    and _are_equal(reference.points, points)
    and _are_equal(reference.given_normals, normals)
  ):
    reference = _build_reference(points, normals, source.mode)
  return _replace_fields(model, reference=reference)


def pin_normals[ModelT](model: ModelT, points: Any, normals: Any) -> ModelT:
  """Returns a model that classifies `points` with exactly `normals`, in any mode."""
  reference = Reference(points, normals, normals)
  return _replace_fields(model, reference=reference, mode="follow")


def omit_estimates[ModelT](model: ModelT) -> ModelT:
  """Returns `model` without estimates, whose last bits depend on the processor."""

  def omit_from_source(source: NormalSource) -> NormalSource:
    if (reference := source.reference) is not None:
      reference = reference._replace(normals=reference.given_normals)
    return dataclasses.replace(source, reference=reference)

  return _map_sources(model, omit_from_source)


def bind_clean_clouds[ModelT](model: ModelT, clean: Any) -> ModelT:
  """Returns `model` with `clean` as its reference: checked, or set if it has none.

  Only `fixed` and `estimate` set it. Otherwise the model remains a function of the
  points alone, so that a plain call reproduces an attack's prediction.
  """
  source = find_source(model)
  if source is None or source.reference is None:
    needs_reference = get_mode(model) in ("fixed", "estimate")
    return bind_reference(model, clean, None) if needs_reference else model
  require_reference(model, clean)
  stored = source.reference.points
  is_traced = validation.is_traced(stored) or validation.is_traced(clean)
  if stored.ndim == 3 and not is_traced and not np.array_equal(stored, clean):
    raise InputError(
      "The model has the normals of other clouds. Pass the same clean clouds, in the "
      "same order, to with_normals."
    )
  return model


def require_reference(model: Any, clouds: Any) -> None:
  """Rejects a batch of `clouds` if `model` has the normals of another number."""
  source = find_source(model)
  if source and source.reference and np.ndim(clouds) == 3:
    count = (*source.reference.points.shape[:-2], 1)[0]
    if count != len(clouds):
      raise InputError(
        f"with_normals was given {count:,} clouds, but there are {len(clouds):,}."
      )


def clear_reference[ModelT](model: ModelT) -> ModelT:
  """Returns `model` with normals by PCA, for clouds unrelated to its reference."""
  return _replace_fields(model, reference=None)


def map_reference[ModelT](model: ModelT, function: Callable[[Any], Any]) -> ModelT:
  """Applies `function` to the reference's points and to its normals."""
  return _map_sources(model, functools.partial(jax.tree.map, function))


def select_cloud[ModelT](model: ModelT, index: ArrayLike) -> ModelT:
  """Returns the model of one cloud, if the reference is a batch."""
  return map_reference(model, lambda x: jnp.asarray(x)[index] if x.ndim == 3 else x)


def advance_reference[ModelT](model: ModelT, points: Cloud) -> ModelT:
  """Makes `points` and their normals the reference, for a defense's output.

  A scanner computes normals before a defense sees the cloud. So a point that the
  defense keeps has the same normal, whichever of its neighbors are removed.
  """
  return _map_sources(model, lambda source: pin_normals(source, points, source(points)))


def _apply_with_normals(
  source: NormalSource, apply_fn: Partial, points: Cloud, *args: Any
) -> Any:
  return apply_fn(jnp.concatenate([points, source(points)], -1), *args)


def _build_reference(points: Any, given_normals: Any, mode: NormalMode) -> Reference:
  """Estimates the missing normals once, so that no step of an attack repeats it."""
  normals: Any = given_normals
  if mode == "estimate":
    normals = np.zeros(points.shape, np.float32)
  if mode == "pca":  # It reads no reference.
    return Reference(points, normals, given_normals)
  if validation.is_traced(points) or validation.is_traced(normals):
    normals = chunking.map_clouds(_fill_traced_normals, points, normals)
    return Reference(points, normals, given_normals)
  normals, points_on_host = np.array(normals), np.asarray(points)
  with (
    jax.core.eval_context()
  ):  # Constant clouds stay constant inside a caller's `jit`.
    for index in np.ndindex(normals.shape[:-2]):
      if not (is_known := _is_known(normals[index])).all():
        estimates = plane_consensus.fit_normals(points_on_host[index])
        normals[index] = np.where(is_known, normals[index], estimates)
  return Reference(points, normals, given_normals)


def _fill_traced_normals(points: Cloud, normals: Cloud) -> Cloud:
  return jnp.where(_is_known(normals), normals, plane_consensus.fit_normals(points))


def _is_known[ArrayT: (Array, np.ndarray)](normals: ArrayT) -> ArrayT:
  return typing.cast(ArrayT, (normals != 0).any(-1, keepdims=True))


def _are_equal(first: Any, second: Any) -> bool:
  """Returns whether two arrays are known to be equal, which traced ones are not."""
  is_traced = validation.is_traced(first) or validation.is_traced(second)
  return not is_traced and np.array_equal(first, second)


def _are_inward(points: np.ndarray, normals: np.ndarray) -> bool:
  """Tests whether most clouds enclose a clearly negative volume (Gauss's theorem)."""
  fluxes = ((points - points.mean(-2, keepdims=True)) * normals).sum(-1)
  return bool(np.mean(fluxes.sum(-1) < -0.25 * np.abs(fluxes).sum(-1)) > 0.5)


def _is_source(node: Any) -> bool:
  return isinstance(node, NormalSource)


def _map_sources[ModelT](
  model: ModelT, function: Callable[[NormalSource], NormalSource]
) -> ModelT:
  if find_source(model) is None:
    return model
  return jax.tree.map(
    lambda node: function(node) if _is_source(node) else node, model, is_leaf=_is_source
  )


def _replace_fields[ModelT](model: ModelT, **fields: Any) -> ModelT:
  return _map_sources(model, lambda source: dataclasses.replace(source, **fields))
