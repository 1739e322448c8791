"""SRS: simple random sampling."""

import jax
from jaxtyping import PRNGKeyArray

from pcjax.defenses.base import Preprocessor, defense, preprocessed
from pcjax.errors import InputError
from pcjax.kernels import gather
from pcjax.models.classifier import Classifier
from pcjax.options import Count, Steps
from pcjax.types import Cloud


@defense
def srs(model: Classifier, *, drop: Steps = 500, draws: Count = 4) -> Classifier:
  """Simple random sampling, as in IF-Defense's code: applies `drop_random`.

  If the model does not accept so few points, they are repeated to the input's size.

  Args:
    model: The classifier to defend.
    drop: The number of removed points, which each key selects anew.
    draws: The number of draws that each step of an adaptive attack averages.
  """
  preprocessor = Preprocessor.from_function(drop_random, drop=drop)
  return preprocessed(model, preprocessor, draws=draws)


def drop_random(points: Cloud, key: PRNGKeyArray, drop: int = 500) -> Cloud:
  """Returns all but `drop` of the points, in a random order."""
  if drop >= len(points):
    raise InputError(f"SRS cannot drop {drop} of {len(points)} points.")
  return gather.take_rows(points, jax.random.permutation(key, len(points))[drop:])
