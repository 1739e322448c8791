"""The attack `adv_stick`, against independent references."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pcjax import attacks
from pcjax.attacks.methods import adv_stick
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_sticks_join_the_largest_displacements_to_the_surface():
  cloud = toys.make_clouds(1, points=1024)[0]
  model = toys.make_low_margin_model(cloud)
  actual = np.asarray(attacks.adv_stick(model, cloud, 0, KEY).points)
  unconstrained = attacks.ifgm(
    model, cloud, 0, KEY, steps=100, step_size=0.02, loss="cross_entropy"
  ).points
  ranking = np.argsort(-np.linalg.norm(unconstrained - cloud, axis=-1))
  np.testing.assert_allclose(
    actual[ranking[:95]], unconstrained[ranking[:95]], atol=1e-3
  )
  changed = (actual != cloud).any(-1)
  assert changed.sum() == 500
  assert not changed[ranking[110:610]].any()
  tips = actual[ranking[:105]]
  bases = cloud[cdist(tips, cloud).argmin(1)]
  lines = bases + np.linspace(0, 1, 100)[:, None, None] * (tips - bases)
  assert cdist(actual[changed], lines.reshape(-1, 3)).min(1).max() < 0.02


def test_samples_are_assigned_by_length_and_evenly_spaced():
  bases = jnp.array([[0.0, 0, 0], [0, 5, 0], [0, 9, 0]])
  tips = bases + jnp.array([[1.0, 0, 0], [3, 0, 0], [0, 0, 0]])
  samples = np.asarray(adv_stick.sample_sticks(bases, tips, 400, KEY))
  first = samples[samples[:, 1] < 2]
  assert 75 < len(first) < 125
  assert samples[:, 1].max() < 7
  np.testing.assert_allclose(
    first[:, 0], np.arange(len(first)) / len(first), atol=0.015
  )
