"""The incremental form, against the exact network."""

import functools

import jax
import numpy as np
import pytest

import pcjax
from pcjax import attacks
from pcjax.attacks import incremental
from pcjax.geometry.masking import refill
from pcjax.kernels import pooling
from pcjax.models import registry
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]


@functools.cache
def build_model(transforms):
  network = registry.build_network(
    "pointnet", {"num_classes": 4, "transforms": transforms}
  )
  rng = np.random.default_rng(0)
  for transform in (network.transform, network.feature_transform)[:transforms]:
    kernel = transform.out.kernel  # Initially zero, which would hide the T-Net.
    kernel[...] = np.float32(0.1 * rng.normal(size=kernel.shape))
  return pcjax.as_classifier(network, up_axis="z")


@pytest.mark.parametrize("transforms", [0, 1, 2])
def test_logits_and_gradient_match_the_exact_form(transforms):
  @jax.jit
  def evaluate_forms(model, cloud):
    search = incremental.prepare_search(model, CLOUD)
    return [
      jax.value_and_grad(lambda p, form=form: form(p, KEY)[0])(cloud)
      for form in (search, model.exact)
    ]

  moved = CLOUD.copy()
  moved[40:43] += np.float32(0.7 * np.eye(3))
  outputs = [evaluate_forms(build_model(transforms), c) for c in (CLOUD, moved)]
  change = abs(outputs[1][1][0] - outputs[0][1][0])
  for (logit, gradient), (expected_logit, expected_gradient) in outputs:
    assert abs(logit - expected_logit) < 0.05 * change
    error = np.linalg.norm(gradient - expected_gradient)
    assert error < 0.25 * np.linalg.norm(expected_gradient)


def test_removal_search_matches_the_exact_form():
  model, rng = build_model(1), np.random.default_rng(0)

  @jax.jit
  def evaluate_forms(model, reference_mask, mask):
    cloud = jax.numpy.asarray(CLOUD)
    search = incremental.prepare_removal_search(model, cloud, reference_mask)
    return search(mask, KEY)

  for _ in range(5):
    reference_mask = rng.random(len(CLOUD)) < 0.7
    mask = reference_mask ^ (rng.random(len(CLOUD)) < 0.1)
    mask[reference_mask.argmax()] = False  # Removed rows of the reference repeat it.
    expected, reference = (
      model(refill(CLOUD, each)) for each in (mask, reference_mask)
    )
    error = evaluate_forms(model, reference_mask, mask) - expected
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(reference - expected)


def test_only_wrappers_that_preserve_the_cache_keep_the_capability():
  model = build_model(0)
  normalized = jax.eval_shape(attacks.normalize_logits, model, CLOUD)
  assert incremental.is_incremental(model)
  assert incremental.is_incremental(normalized)
  for other in (pcjax.defenses.sor(model), [model, model], toys.make_smooth_model()):
    classifier = pcjax.as_classifier(other)
    assert incremental.prepare_search(classifier, CLOUD) == classifier.search


@pytest.mark.parametrize("row_count", [33, 1100])
def test_shortlist_has_the_largest_rows(row_count):
  rng = np.random.default_rng(0)
  x = np.float32(rng.permuted(np.tile(np.arange(row_count), (5, 1)), axis=1).T)
  x[-1] = -1  # The last row repeats as padding.
  select_rows = jax.jit(
    lambda x: pooling.shortlist_product(x, np.eye(5), lambda a, _: a, 4)
  )
  np.testing.assert_array_equal(select_rows(x), np.argsort(-x, axis=0)[:4])
