"""Converts functions, pytrees, modules and lists of models to a `Classifier`."""

import dataclasses
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array

from pcjax import validation
from pcjax.data import coordinate_frame
from pcjax.data.class_names import require_distinct
from pcjax.errors import InputError
from pcjax.models import ensembles, incremental, normal_inputs, numerics
from pcjax.models.classifier import Classifier, Model, ModelAccess, require_traceable
from pcjax.models.intermediates import Intermediates, Recorder
from pcjax.models.network import Network, freeze_for_inference
from pcjax.models.normal_inputs import NormalMode
from pcjax.options import Count, validate_value


def as_classifier(
  model: Model,
  *,
  class_names: Sequence[str] | None = None,
  features: Callable[[Array, Any], Intermediates] | None = None,
  normals: NormalMode | None = None,
  **metadata: Any,
) -> Classifier:
  """Converts a model to a `Classifier`.

  Args:
    model: A function, callable pytree or NNX module of one cloud, or a PyTorch module.
      A module is copied and put in evaluation mode. A list gives the mean logits.
    class_names: The name of each logit.
    features: `features(points, offset)` returns the activations that some attacks use.
    normals: Declares that `model` takes clouds [N, 6], with normals, and selects what
      they do when points move: `follow` the surface, or stay `fixed`. `estimate` is
      `follow` without a file's normals, and `pca` recomputes them from moved points.
      pcjax's networks and PyTorch modules that need normals are detected, and default
      to `follow`.
    **metadata: Other static attributes of `Classifier`, such as `num_points`.
  """
  if class_names is not None:
    metadata["class_names"] = validate_class_names(class_names)
  if "num_points" in metadata:
    validation.validate_point_count(metadata["num_points"])
    metadata["num_points"] = int(metadata["num_points"])
  if "draws" in metadata:
    metadata["draws"] = validate_value("draws", metadata["draws"], Count)
  if "access" in metadata:
    validate_value("access", metadata["access"], ModelAccess)
  if "normalization" in metadata:
    coordinate_frame.validate_normalization(metadata["normalization"])
  classifier = _convert_model(model, metadata.get("num_points"), normals is not None)
  classifier = normal_inputs.set_mode(classifier, normals)
  if features is not None:
    mode = normal_inputs.get_mode(classifier)
    features_fn = _make_apply_fn(features, metadata.get("num_points"), bool(mode), 0.0)
    if mode:
      features_fn = normal_inputs.prepend_source(features_fn, mode, approximate=True)
    features_fn = _permute_axes(Classifier(features_fn), classifier.up_axis).exact
    classifier = dataclasses.replace(classifier, features=features_fn)
  classifier = _permute_axes(classifier, metadata.get("up_axis", classifier.up_axis))
  classifier = _restrict_access(classifier, metadata.get("access", classifier.access))
  return dataclasses.replace(classifier, **metadata)


def coerce_model(model: Any, num_points: int | None) -> Classifier:
  """Converts the `model` argument of a function that is done with it when it returns.

  A PyTorch module is therefore not copied, unless the call is being traced. An existing
  `Classifier` keeps its `num_points`.
  """
  if is_torch_module(model) and validation.is_eager():
    from pcjax.models.pytorch import module_classifier  # PyTorch is optional.

    size = num_points or Classifier.num_points
    model = as_classifier(
      module_classifier.get_live_classifier(model, size), num_points=size
    )
  return _convert_member(model, num_points)


def validate_class_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
  """Returns distinct names as a tuple, or None if there are none."""
  if isinstance(names, str):
    raise InputError(f"class_names must be a list of names, not {names!r}.")
  return None if names is None else require_distinct(tuple(map(str, names))) or None


def _convert_member(model: Model, num_points: int | None) -> Classifier:
  if isinstance(model, Classifier) or num_points is None:
    return _convert_model(model, None)
  return as_classifier(model, num_points=num_points)


def is_torch_module(model: Any) -> bool:
  """Returns whether `model` is a `torch.nn.Module`, without importing PyTorch."""
  return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _restrict_access(model: Classifier, access: ModelAccess) -> Classifier:
  """Returns `model` with one-hot logits if `access` is `labels`."""
  levels = get_args(ModelAccess)
  if levels.index(access) > levels.index(model.access):
    raise InputError(f"access is {access}, but the model offers only {model.access}.")
  if access != "labels" or model.access == "labels":
    return model
  exact = Partial(_encode_prediction, model.exact)
  return dataclasses.replace(model, exact=exact, fast=None, features=None)


def _encode_prediction(apply_fn: Partial, points: Array, key: Any) -> Array:
  logits = apply_fn(points, key)
  one_hot = jax.nn.one_hot(logits.argmax(), len(logits), dtype=jnp.float32)
  return jnp.where(jnp.isnan(logits).any(), jnp.nan, one_hot)


def _permute_axes(model: Classifier, up_axis: str) -> Classifier:
  """Returns `model`, with its innermost function given clouds with `up_axis` up."""
  coordinate_frame.validate_up_axis(up_axis)
  if up_axis == model.up_axis:
    return model
  orders = coordinate_frame.AXIS_ORDER
  order = np.array(orders[up_axis])[orders[model.up_axis]]
  permuted: dict[str, Any] = {
    name: incremental.wrap_points(apply_fn, _apply_permuted, order)
    for name in ("exact", "fast", "features")
    if (apply_fn := getattr(model, name))
  }
  return dataclasses.replace(model, **permuted)


def _convert_model(
  model: Any, num_points: int | None, takes_normals: bool = False
) -> Classifier:
  if isinstance(model, Classifier):
    return model
  if isinstance(model, list | tuple) and not callable(model):
    return ensembles.build_ensemble([_convert_member(m, num_points) for m in model])
  if is_torch_module(model):
    from pcjax.models.pytorch import module_classifier  # PyTorch is optional.

    size = num_points or Classifier.num_points
    return module_classifier.build_classifier(model, size, takes_normals=takes_normals)
  if isinstance(model, Network):
    takes_normals = bool(model.config.get("normals"))
  classifier = _convert_jax_model(model, num_points, takes_normals)
  return normal_inputs.add_sources(classifier) if takes_normals else classifier


def _convert_jax_model(
  model: Any, num_points: int | None, takes_normals: bool
) -> Classifier:
  if isinstance(model, Network):
    exact, fast = _freeze_exact_and_fast(model, numerics.get_fast_numerics())
    has_probe = "probe" in inspect.signature(model.__call__).parameters
    features = Partial(_record_intermediates, fast) if has_probe else None
    exact_fn, fast_fn = (Partial(_apply_without_key, each) for each in (exact, fast))
    search_form = incremental.attach_incremental_form(fast_fn, fast)
    return Classifier(exact_fn, search_form, features, name=get_name(model))
  if isinstance(model, nnx.Module):
    copy = nnx.clone(model)
    copy.eval()
    return Classifier(Partial(_apply_split, nnx.split(copy)), name=get_name(model))
  if not callable(model):
    raise InputError(
      f"A model must be callable, not a {type(model).__name__}; "
      "pcjax.load_model loads one by name."
    )
  if (equinox := sys.modules.get("equinox")) and isinstance(model, equinox.Module):
    model = equinox.nn.inference_mode(model)
    _require_single_argument(model)
  return Classifier(
    _make_apply_fn(model, num_points, takes_normals), name=get_name(model)
  )


def get_name(model: Any) -> str:
  """Returns the name of a function, or the class name of a callable object."""
  if isinstance(model, functools.partial):
    return get_name(model.func)
  if inspect.ismethod(model):
    return f"{type(model.__self__).__name__}.{model.__name__}"
  return getattr(model, "__name__", type(model).__name__)


def _require_single_argument(module: Any) -> None:
  """Rejects a module that requires more than `points`, as a stateful one does."""
  try:
    inspect.signature(module).bind(None)
  except TypeError as error:
    raise InputError(
      f"A model is called as model(points), but {get_name(module)} is {error}. Pass "
      "a function instead, such as lambda points: module(points, state)[0]."
    ) from None


def _make_apply_fn(
  function: Callable[..., Any], num_points: int | None, takes_normals: bool, *args: Any
) -> Partial:
  """Adapts `function(points, *args)` to the signature `(points, key, *args)`."""
  leaves, structure = jax.tree.flatten(function)
  if all(map(_is_numeric_array, leaves)):
    return Partial(_apply_without_key, function)
  arrays = [leaf if _is_numeric_array(leaf) else None for leaf in leaves]
  static_leaves = [None if _is_numeric_array(leaf) else leaf for leaf in leaves]
  closure = _Closure(structure, static_leaves, tuple(map(_get_identity, static_leaves)))
  shape = None if num_points is None else (num_points, 6 if takes_normals else 3)
  digest = _compute_fingerprint(
    lambda arrays, points: closure(arrays, points, None, *args), arrays, shape
  )
  return Partial(dataclasses.replace(closure, fingerprint=digest), arrays)


def _is_numeric_array(leaf: Any) -> bool:
  is_numpy = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
  return is_numpy or isinstance(leaf, jax.Array)


def _get_identity(leaf: Any) -> object:
  """Returns a cache key for `leaf` without its `__eq__`, which may compare arrays."""
  if inspect.ismethod(leaf):  # Each attribute access creates a new bound method.
    return id(leaf.__self__), id(leaf.__func__)
  return (type(leaf), leaf) if isinstance(leaf, int | float | str) else id(leaf)


@functools.partial(jax.jit, static_argnums=1)
def _freeze_exact_and_fast(
  network: Network, fast: numerics.Numerics
) -> tuple[Network, Network]:
  exact = numerics.Numerics()
  return freeze_for_inference(network, exact), freeze_for_inference(network, fast)


def _apply_without_key(
  function: Callable[..., Any], points: Array, key: Any, *args: Any
) -> Any:
  return function(points, *args)


def _record_intermediates(
  network: Any, points: Array, key: Any, offset: Any
) -> Intermediates:
  recorder = Recorder(offset)
  return {"logits": network(points, None, recorder), **recorder.features}


def _apply_permuted(apply_fn: Partial, order: Array, points: Array, *args: Any) -> Any:
  permute = functools.partial(jnp.take, indices=order, axis=-1, mode="clip")
  return normal_inputs.map_reference(apply_fn, permute)(permute(points), *args)


def _apply_split(parts: tuple[Any, Any], points: Array, key: Any) -> Array:
  return nnx.merge(*parts, copy=True)(points)


@dataclasses.dataclass(frozen=True)
class _Closure:
  """A callable without its array leaves, equal to another only if their programs are.

  `jit` caches a function by identity, and so would keep using the weights that the
  function closed over when it was first compiled.

  Attributes:
    structure: The callable's pytree structure. A classifier function is a single leaf.
    static_leaves: Its leaves, with None for each array.
    identities: `_get_identity` of each of `static_leaves`.
    fingerprint: The result of `_compute_fingerprint`.
  """

  structure: Any = dataclasses.field(hash=False)
  static_leaves: list[Any] = dataclasses.field(compare=False)
  identities: tuple[object, ...]
  fingerprint: object = None

  def __call__(self, arrays: list[Any], points: Array, key: Any, *args: Any) -> Any:
    pairs = zip(self.static_leaves, arrays, strict=True)
    leaves = [array if leaf is None else leaf for leaf, array in pairs]
    return self.structure.unflatten(leaves)(points, *args)


def _compute_fingerprint(
  function: Callable[[Any, Array], Array], arrays: Any, shape: tuple[int, int] | None
) -> object:
  """Returns a digest of `function`'s jaxpr and constants, or else a unique value."""
  if shape is None:
    return object()
  cloud = jax.ShapeDtypeStruct(shape, jnp.float32)
  with require_traceable():
    program = jax.make_jaxpr(function)(arrays, cloud)
  digest = hashlib.sha256(str(program).encode())
  for constant in program.consts:
    if jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key):
      constant = jax.random.key_data(constant)
    if validation.is_traced(constant):
      return object()
    digest.update(np.asarray(constant).tobytes())
  return digest.digest()
