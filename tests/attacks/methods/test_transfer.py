"""`transfer`, on linear models whose optimum is known."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from jax.tree_util import Partial
from scipy.spatial import KDTree

import pcjax
from pcjax import InputError, attacks
from pcjax.models.incremental import IncrementalForm
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]
GRADIENT = np.float32(np.random.default_rng(0).normal(size=CLOUD.shape))


def compute_linear_logits(margin, points):
  return jnp.stack([margin + ((points - CLOUD) * GRADIENT).sum(), 0])


def make_linear_model(margin):
  return Partial(compute_linear_logits, jnp.float32(margin))


def measure_cd_and_hd(points):
  pairs = (CLOUD, points), (points, CLOUD)
  squared_distances = np.array(
    [KDTree(np.float64(a)).query(b)[0] ** 2 for a, b in pairs]
  )
  return squared_distances.mean(1).max(), squared_distances.max()


@hypothesis.given(
  strategies.floats(-12, -1), strategies.floats(-12, 0), strategies.integers(0, 99)
)
def test_holds_both_budgets_in_both_directions(chamfer, hausdorff, seed):
  budgets = {"max_chamfer": 10**chamfer, "max_hausdorff": 10**hausdorff}
  result = attacks.transfer(
    make_linear_model(9), CLOUD, 0, jax.random.key(seed), steps=40, **budgets
  )
  assert (np.array(measure_cd_and_hd(result.points)) <= [*budgets.values()]).all()


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_uses_the_full_budget_at_any_logit_scale(scale):
  model = Partial(
    lambda scale, points: scale * compute_linear_logits(9.0, points), jnp.float32(scale)
  )
  result = attacks.transfer(model, CLOUD, 0, KEY)
  chamfer, hausdorff = measure_cd_and_hd(result.points)
  assert 0.95 * 1.75e-3 < chamfer <= 1.75e-3
  assert hausdorff <= 1.07e-2
  # If each point stays nearest to its origin, a gradient step is optimal.
  best = np.linalg.norm(GRADIENT) * (len(CLOUD) * 1.75e-3) ** 0.5
  assert ((CLOUD - result.points) * GRADIENT).sum() > 0.9 * best


def test_matches_surrogate_classes_by_name_and_succeeds_on_all():
  def make_axis_model(axis, order):
    return lambda p: jnp.stack([0.01 + (p - CLOUD)[:, axis].mean(), 0])[np.array(order)]

  models = [
    pcjax.as_classifier(make_axis_model(0, [0, 1]), class_names=["a", "b"]),
    pcjax.as_classifier(make_axis_model(1, [1, 0]), class_names=["b", "a"]),
  ]
  result = attacks.transfer(models, CLOUD, 0, KEY)
  assert [m.class_name(m(result.points).argmax()) for m in models] == ["b", "b"]


@pytest.mark.parametrize(
  ("metadata", "message"),
  [
    ({"class_names": ["a", "c"]}, "lacks: 'b'"),
    ({"normalization": "none"}, "normalization none"),
    (None, "has 4 classes"),
  ],
)
def test_rejects_incompatible_surrogates(metadata, message):
  first = pcjax.as_classifier(
    make_linear_model(1), class_names=["a", "b"], num_points=toys.POINTS
  )
  other = (
    pcjax.as_classifier(make_linear_model(1), **metadata)
    if metadata
    else toys.make_smooth_model()
  )
  with pytest.raises(InputError, match=message):
    attacks.transfer([first, other], CLOUD, 0, KEY)


@pytest.mark.parametrize(("sample_size", "expected"), [(8, 8), (64, 64), (None, 64)])
def test_incremental_model_classifies_a_sample_of_distinct_points(
  sample_size, expected
):
  counts = []

  def compute_logits(points, *_):
    jax.debug.callback(lambda p: counts.append(len(np.unique(p, axis=0))), points)
    return jnp.stack([points[:, 0].max(), 0])

  form = Partial(compute_logits)
  model = pcjax.Classifier(form, IncrementalForm(form, form, form))
  attacks.transfer(model, CLOUD, 0, KEY, steps=9, sample_size=sample_size)
  jax.effects_barrier()
  assert counts.count(expected) >= 9
  assert set(counts) == {expected, len(CLOUD)}
