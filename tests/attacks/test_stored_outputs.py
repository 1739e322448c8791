"""A few steps of the main attacks give the clouds that release 0.5.0 gave."""

from pathlib import Path

import jax
import numpy as np
import pytest

import pcjax
from tests.support import toys
from tests.support.toys import KEY

STORED_FILE = Path(__file__).parents[1] / "stored/attack_outputs.npz"
CLOUD = toys.make_clouds(1)[0]
# Few steps, because the optimizers amplify the rounding differences between CPUs.
OPTIONS = {
  "pgd": {"steps": 5, "loss": "cross_entropy"},
  "adv3d": {"rounds": 2, "steps": 5, "evaluation_interval": 1},
  "scp": {
    "rounds": 2,
    "steps": 5,
    "candidates": 24,
    "start_points": 8,
    "evaluation_interval": 1,
  },
  "cosa": {"steps": 5},
  "sparse": {"steps": 8},
  "transfer": {"steps": 5},
}


@jax.tree_util.register_static
class FlatteningAutoencoder:
  """Has no weights, so that the stored output is independent of Flax's initializers."""

  def encode(self, points):
    return points.ravel(), None

  def decode(self, latent, context):
    return latent.reshape(-1, 3)


def run_attack(name, cloud):
  options = OPTIONS[name]
  if name == "cosa":
    prototypes = (CLOUD + 0.02 * toys.make_clouds(12, seed=1)).reshape(4, 3, -1)
    options = options | {"prior": pcjax.Prior(FlatteningAutoencoder(), prototypes)}
  model = toys.make_low_margin_model(CLOUD)
  return pcjax.attacks.ATTACKS[name](model, cloud, 0, KEY, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_attack_matches_its_stored_output(name):
  with np.load(STORED_FILE) as stored, jax.default_matmul_precision("highest"):
    expected, actual = stored[name], run_attack(name, CLOUD).points
  assert np.abs(expected - CLOUD).max() > 3e-3
  np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-5)
