"""Expectation over transformation: several draws of a randomized model, such as SRS."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks.criteria import Criterion
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud

# A search selects iterates with favorable draws, so verification needs more draws.
VERIFICATION_DRAW_FACTOR = 4


def map_over_keys(
  function: Callable[[PRNGKeyArray], Any], key: PRNGKeyArray, draws: int
) -> Any:
  """Returns the stacked results of `function` for `draws` keys."""
  if draws == 1:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], function(key))
  return jax.lax.map(function, jax.random.split(key, draws))


def sample_logits(
  model: Classifier, points: Cloud, key: PRNGKeyArray
) -> Float[Array, "draws classes"]:
  """Returns the exact logits: one draw, or enough to verify on a randomized model."""
  draws = 1 if model.draws == 1 else VERIFICATION_DRAW_FACTOR * model.draws
  return map_over_keys(lambda key: model.exact(points, key), key, draws)


def compute_exact_margin(
  model: Classifier, goal: Criterion, points: Cloud, key: PRNGKeyArray
) -> Float[Array, ""]:
  """Returns the maximum of `goal.margin` over the draws of `sample_logits`."""
  return jax.vmap(goal.margin)(sample_logits(model, points, key)).max()
