"""Attacks, defenses and the suite trace with `jax_enable_x64`, and return float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pcjax
from pcjax import attacks, defenses
from pcjax.evaluation.audit import suite
from tests.support import toys
from tests.support.toys import KEY

# JAX warns of a scatter of float64 into float32, which a later release will refuse.
pytestmark = pytest.mark.filterwarnings("error::FutureWarning")

CLOUD = np.float64(toys.make_clouds(1)[0])


@pytest.fixture
def model():
  """Enables x64, and returns a model with float64 logits."""
  with jax.enable_x64(True):
    weights = tuple(map(jnp.float64, toys.make_smooth_weights()))
    yield pcjax.as_classifier(
      Partial(toys.compute_smooth_logits, weights),
      features=Partial(toys.compute_smooth_features, weights),
      num_points=toys.POINTS,
    )


@pytest.mark.parametrize("name", attacks.ATTACKS)
def test_attack_traces(model, name):
  attack, options = attacks.ATTACKS[name], toys.get_quick_options(name)
  result = jax.eval_shape(lambda: attack(model, CLOUD, 0, KEY, **options))
  assert result.points.dtype == np.float32


@pytest.mark.parametrize(("name", "options"), [("srs", {"drop": 8}), ("sor", {})])
def test_attack_traces_through_a_defense(model, name, options):
  defended = defenses.DEFENSES[name](model, **options)
  result = jax.eval_shape(lambda: attacks.ifgm(defended, CLOUD, 0, KEY))
  assert result.points.dtype == np.float32


def test_suite_traces(model):
  arguments = model, model, np.float32(CLOUD), np.int32(0), KEY
  assert jax.eval_shape(suite.run_suite, *arguments).points.dtype == np.float32
