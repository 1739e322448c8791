"""SOR: statistical outlier removal."""

from jaxtyping import PRNGKeyArray, ScalarLike

from pcjax.defenses.base import Preprocessor, defense, preprocessed
from pcjax.errors import InputError
from pcjax.geometry import local_surface
from pcjax.geometry.masking import refill
from pcjax.models.classifier import Classifier
from pcjax.options import Count, Scalar
from pcjax.types import Cloud


@defense
def sor(model: Classifier, *, k: Count = 2, alpha: Scalar = 1.1) -> Classifier:
  """Statistical outlier removal (Zhou et al., 2019): applies `drop_outliers`.

  Gradients pass straight through the selection, to the remaining points.

  Args:
    model: The classifier to defend.
    k: The number of neighbors over which a point's squared distance is averaged.
    alpha: The threshold on that distance, in standard deviations above its mean.
  """
  preprocessors = (
    Preprocessor.from_function(_filter_cloud, alpha, k=k, approximate=approximate)
    for approximate in (False, True)
  )
  return preprocessed(model, *preprocessors)


def drop_outliers(
  points: Cloud, k: int = 2, alpha: ScalarLike = 1.1, *, approximate: bool = False
) -> Cloud:
  """Replaces the outliers with copies of other points. The options are `sor`'s."""
  if k >= len(points):
    raise InputError(f"SOR needs {k} neighbors, but there are {len(points)} points.")
  is_outlier, _ = local_surface.find_outliers(points, k, alpha, approximate=approximate)
  return refill(points, ~is_outlier)


def _filter_cloud(
  points: Cloud, key: PRNGKeyArray, alpha: ScalarLike, k: int, approximate: bool
) -> Cloud:
  return drop_outliers(points, k, alpha, approximate=approximate)
