"""`Classifier`: the model interface that attacks and defenses use."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from pcjax import errors, validation
from pcjax.errors import InputError
from pcjax.kernels import chunking
from pcjax.models import normal_inputs
from pcjax.models.incremental import SearchForm
from pcjax.models.intermediates import INTERMEDIATE_DESCRIPTIONS, Intermediates
from pcjax.runtime import host_functions
from pcjax.types import BatchedLogits, Cloud, Logits

ModelAccess = Literal["labels", "scores", "gradients"]  # In increasing order.

_STATIC = {"static": True}
_make_static_field = functools.partial(dataclasses.field, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classifier:
  """A model in evaluation mode, as a pytree whose leaves are its weights.

  `exact`, `fast` and `features` are each a `Partial` of `(points [N, 3], key)`.

  Attributes:
    exact: Returns the logits that determine every reported prediction.
    fast: If set, a faster approximation of the logits and their first derivatives.
      An `IncrementalForm` can also reuse a pass on a similar cloud.
    features: If set, returns intermediate activations by name, as accurately as `fast`.
      Its third argument is an offset to add to the activation `early`.
    twice_differentiable: Whether `exact` has second derivatives.
    name: Its name in reports, if known.
    class_names: The name of each logit, if known.
    num_points: The size of the clouds that it was trained on.
    up_axis: The axis that pointed up in them. The functions always take y-up clouds:
      `as_classifier` inserts the axis permutation.
    normalization: Their normalization: `unit_ball` is centered with maximum norm 1,
      and `none` keeps the files' coordinates.
    defense: The input defense and its settings, if any.
    draws: For a randomized model, the number of samples that an attack step averages.
    access: What the model offers: `gradients`, only `scores`, or only `labels`, in
      which case `exact` returns one-hot logits. Attacks that need more are refused.
  """

  exact: Partial
  fast: SearchForm | None = None
  features: Partial | None = None
  twice_differentiable: bool = _make_static_field(default=True)
  name: str | None = _make_static_field(default=None)
  class_names: tuple[str, ...] | None = _make_static_field(default=None)
  num_points: int = _make_static_field(default=1024)
  up_axis: str = _make_static_field(default="y")
  normalization: str = _make_static_field(default="unit_ball")
  defense: str | None = _make_static_field(default=None)
  draws: int = _make_static_field(default=1)
  access: ModelAccess = dataclasses.field(default="gradients", metadata=_STATIC)

  def __call__(
    self, points: Float[ArrayLike, "*batch n 3"], key: PRNGKeyArray | None = None
  ) -> BatchedLogits:
    """Returns the exact logits of a cloud, or of a batch with the same `key`.

    For a PyTorch tensor, the result is a tensor without a gradient.
    """
    clouds = validation.validate_float_array(points, "points")
    clouds = validation.validate_clouds(clouds, batched=clouds.ndim == 3)
    validation.require_finite(clouds)
    logits = host_functions.call_synchronously(_compute_logits, self, clouds, key)
    return validation.convert_like_input(logits, points)

  def with_normals(
    self,
    points: Float[ArrayLike, "*batch n 3"],
    normals: Float[ArrayLike, "*batch n 3"] | None = None,
  ) -> "Classifier":
    """Returns the model with the normals of a clean cloud, or of each in a batch.

    The normals of any perturbed version of that cloud then derive from them. Without
    this call, each input gets normals by PCA, which are less accurate than the
    estimates made here. A model that takes no normals is returned unchanged.

    Args:
      points: The clean clouds. With a batch, the model serves only these clouds, in
        this order.
      normals: Their unit normals, such as `Dataset.normals`. None, or a row of zeros,
        stands for missing normals, which are estimated.
    """
    return normal_inputs.bind_reference(self, points, normals)

  def search(self, points: Cloud, key: PRNGKeyArray | None = None) -> Logits:
    """Returns the logits of `fast`, or else `exact`, for use in an attack's search."""
    return (self.fast or self.exact)(points, key)

  def inner(
    self, points: Cloud, key: PRNGKeyArray, offset: ArrayLike = 0.0
  ) -> Intermediates:
    """Returns the intermediate activations, with `offset` added to `early`."""
    activations = {} if self.features is None else self.features(points, key, offset)
    if not isinstance(activations, dict):
      keys = list(INTERMEDIATE_DESCRIPTIONS)
      raise InputError(f"features must return a dict with keys of {keys}.")
    for name in activations.keys() - INTERMEDIATE_DESCRIPTIONS.keys():
      raise errors.make_unknown_name_error("feature", name, INTERMEDIATE_DESCRIPTIONS)
    return activations

  def feature_shapes(self, points: Cloud) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of `inner`, without running the model."""
    activations = jax.eval_shape(Classifier.inner, self, points, jax.random.key(0))
    return {name: feature.shape for name, feature in activations.items()}

  def count_classes(self, num_points: int) -> int:
    """Returns the number of logits, without running the model."""
    cloud = jax.ShapeDtypeStruct((num_points, 3), jnp.float32)
    with require_traceable():
      logits = _compute_logits.eval_shape(
        normal_inputs.clear_reference(self), cloud, jax.random.key(0)
      )
    if getattr(logits, "ndim", None) != 1 or logits.size < 2:
      shape = jax.tree.map(lambda leaf: list(leaf.shape), logits)
      raise InputError(f"A model must map points [N, 3] to logits [C], not to {shape}.")
    if self.class_names and len(self.class_names) != logits.size:
      raise InputError(
        f"There are {len(self.class_names)} class names for {logits.size} logits."
      )
    return logits.size

  def class_name(self, index: int) -> str:
    """Returns the name of a class, or its index if the names are unknown."""
    return self.class_names[index] if self.class_names else f"class {index}"


Function = Callable[[Cloud], Logits]
Model = Classifier | Function | Sequence[Classifier | Function]


@contextlib.contextmanager
def require_traceable() -> Iterator[None]:
  """Converts the error from tracing a model that uses NumPy to an `InputError`."""
  try:
    yield
  except (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
  ) as e:
    raise InputError(
      f"JAX cannot trace the model ({type(e).__name__}). pcjax.wrap_function wraps any "
      "Python function of a NumPy batch [B, N, 3]."
    ) from e


@jax.jit
def _compute_logits(
  model: Classifier, points: Array, key: PRNGKeyArray | None
) -> Array:
  if points.ndim == 2:
    return model.exact(points, key)

  def classify_cloud(cloud: Cloud, index: Array) -> Logits:
    return normal_inputs.select_cloud(model, index).exact(cloud, key)

  normal_inputs.require_reference(model, points)
  rows = points, jnp.arange(len(points))
  if batch_size := host_functions.get_batch_size(model):
    return jax.lax.map(lambda row: classify_cloud(*row), rows, batch_size=batch_size)
  return chunking.map_clouds(classify_cloud, *rows)
