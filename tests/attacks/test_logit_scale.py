"""A model's temperature changes no attack's result."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import pcjax
from pcjax import attacks
from pcjax.attacks.logit_scale import estimate_logit_scale
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUD = toys.make_clouds(1)[0]
BASE_MODEL = toys.make_low_margin_model(CLOUD)


def compute_logits(gain, bias, points, key):
  return gain * BASE_MODEL.exact(points, key) + bias


def make_model(gain=1.0, bias=0.0):
  """All these models share their compiled programs."""
  bias = np.broadcast_to(np.float32(bias), toys.CLASSES)
  apply_fn = Partial(compute_logits, np.float32(gain), bias)
  return pcjax.Classifier(apply_fn, num_points=toys.POINTS)


def estimate_scale(model):
  return float(jax.jit(estimate_logit_scale)(model, CLOUD))


@given(exponent=st.floats(-6, 6), offset=st.floats(-100, 100))
def test_scale_is_proportional_to_the_logits_and_ignores_an_offset(exponent, offset):
  gain = 10**exponent
  actual = estimate_scale(make_model(gain, gain * offset))
  assert actual / gain == pytest.approx(estimate_scale(make_model()), rel=1e-4)


@pytest.mark.parametrize("mask", [-np.inf, -1e12, np.finfo(np.float32).min])
def test_a_masked_class_does_not_inflate_the_scale(mask):
  actual = estimate_scale(make_model(bias=[0, 0, 0, mask]))
  unmasked = estimate_scale(make_model())
  assert 0.1 * unmasked < actual <= 2 * unmasked


def test_scale_does_not_vanish_on_a_two_class_boundary():
  on_boundary, nearby = (
    estimate_scale(make_model(bias=[0, bias, -np.inf, -np.inf])) for bias in (0.5, 0.45)
  )
  assert on_boundary == pytest.approx(nearby, rel=1e-4)


@pytest.mark.parametrize("bias", [0, np.nan, -np.inf, [0, -np.inf, -np.inf, -np.inf]])
def test_scale_is_one_for_logits_without_information(bias):
  assert estimate_scale(make_model(0, bias)) == 1


@pytest.mark.parametrize(
  "name",
  [
    "sparse",
    "ifgm",
    *(
      pytest.param(name, marks=pytest.mark.slow)
      for name in ("scp", "cosa", "transfer", "scp_physical", "rand_occ")
    ),
  ],
)
def test_temperature_changes_no_result(name):
  def run_attack(*arguments):
    model = make_model(*arguments)
    return attacks.ATTACKS[name](model, CLOUD, 0, KEY, **toys.get_quick_options(name))

  expected = run_attack()
  assert expected.success
  for gain in (2.0**-10, 2.0**10):  # A power of two adds no rounding error.
    chex.assert_trees_all_equal(run_attack(gain), expected)
  for gain in (1e-3, 1e3):
    assert run_attack(gain, 5 * gain).success
  masked = run_attack(1e-3, [0, 0, -np.inf, -np.inf])
  assert masked.prediction == 1
  assert jnp.isfinite(masked.points).all()
