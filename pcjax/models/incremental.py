"""The incremental search form: a capability for attacks that change few points."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
from jax.tree_util import Partial
from jaxtyping import Array, Int, PRNGKeyArray

from pcjax.types import Cloud, Logits


@runtime_checkable
class IncrementalNetwork(Protocol):
  """A network that can reuse the work of one full pass on similar clouds.

  It must accept any number of points, and ignore their order and their repetitions.
  """

  def build_cache(self, points: Cloud) -> Any:
    """Returns a pytree of what a full pass selects, such as maxima or neighbors."""

  def apply_cache(self, points: Cloud, cache: Any, indices: Int[Array, " m"]) -> Logits:
    """Returns the logits of a cloud that is similar to the one that gave `cache`.

    The points at `indices` changed the most, and must be recomputed. The others may
    have moved a little. On the cache's own cloud, the logits and their
    gradient in all points must be those of a full pass.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IncrementalForm:
  """A value of `Classifier.fast` that also has the methods of `IncrementalNetwork`.

  A wrapper that replaces `fast`, such as a defense, thereby drops the capability.
  """

  apply_full: Partial
  build_cache: Partial
  apply_cache: Partial

  def __call__(self, points: Cloud, key: PRNGKeyArray | None) -> Logits:
    return self.apply_full(points, key)


SearchForm = Partial | IncrementalForm


def attach_incremental_form(apply_full: Partial, network: Any) -> SearchForm:
  """Returns `apply_full`, with the incremental methods of `network` if it has them."""
  if not isinstance(network, IncrementalNetwork):
    return apply_full
  methods = type(network).build_cache, type(network).apply_cache
  return IncrementalForm(apply_full, *(Partial(method, network) for method in methods))


def wrap_logits(
  form: Callable[..., Any], wrapper: Callable[..., Any], *args: Any
) -> SearchForm:
  """`Partial(wrapper, form, *args)`, for a `wrapper` that changes only the logits."""
  if not isinstance(form, IncrementalForm):
    return Partial(wrapper, form, *args)
  return IncrementalForm(
    Partial(wrapper, form.apply_full, *args),
    form.build_cache,
    Partial(wrapper, form.apply_cache, *args),
  )


def wrap_points(
  form: Callable[..., Any], wrapper: Callable[..., Any], *args: Any
) -> SearchForm:
  """`Partial(wrapper, form, *args)`, for a `wrapper` that maps each point alone."""
  if not isinstance(form, IncrementalForm):
    return Partial(wrapper, form, *args)
  return IncrementalForm(*(Partial(wrapper, f, *args) for f in vars(form).values()))
