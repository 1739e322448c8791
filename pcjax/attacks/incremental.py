"""Incremental search: the logits of clouds that are similar to a reference."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from pcjax.geometry.masking import find_refill_sources, refill
from pcjax.models.classifier import Classifier
from pcjax.models.incremental import IncrementalForm
from pcjax.types import Cloud, Logits, Mask

Search = Callable[[Cloud, PRNGKeyArray], Logits]

RECOMPUTED_COUNT = 32


def is_incremental(model: Classifier) -> bool:
  """Whether `model` offers the incremental form."""
  return isinstance(model.fast, IncrementalForm)


def prepare_search(model: Classifier, reference: Cloud) -> Search:
  """Returns an approximation of `model.search` for clouds similar to `reference`.

  It reuses one full pass on `reference`, and recomputes the 32 points that moved the
  most. For a model without the incremental form, it is `model.search` itself.
  """
  form = model.fast
  if not isinstance(form, IncrementalForm):
    return model.search
  cache = form.build_cache(reference)

  def search_incrementally(points: Cloud, key: PRNGKeyArray) -> Logits:
    distances = ((jax.lax.stop_gradient(points) - reference) ** 2).sum(-1)
    indices = jax.lax.top_k(distances, min(RECOMPUTED_COUNT, len(points)))[1]
    return form.apply_cache(points, cache, indices)

  return search_incrementally


def prepare_removal_search(
  model: Classifier, points: Cloud, reference_mask: Mask
) -> Callable[[Mask, PRNGKeyArray], Logits]:
  """Returns `prepare_search` for the points in a mask similar to `reference_mask`."""
  if not is_incremental(model):
    return lambda mask, key: model.search(refill(points, mask), key)
  sources = find_refill_sources(reference_mask)
  search = prepare_search(model, points[sources])

  def search_remaining_points(mask: Mask, key: PRNGKeyArray) -> Logits:
    # `refill` would change every removed row. Here, a row keeps a remaining source.
    repeated = jnp.where(mask[sources], sources, mask.argmax())
    return search(points[jnp.where(mask, jnp.arange(len(points)), repeated)], key)

  return search_remaining_points
