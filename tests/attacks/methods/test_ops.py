"""The attack `ops`, against independent references."""

import jax
import numpy as np
import pytest

from pcjax import InputError, attacks
from pcjax.attacks.methods import ops
from tests.support import toys
from tests.support.attack_references import (
  CLOUD,
  LOW_MARGIN_MODEL,
  clip_displacements,
  compute_perturbation,
)
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")


def test_equals_mi_fgsm_without_noise_samples():
  model, perturbation, momentum = (
    toys.make_low_margin_model(CLOUD, (9.0, 5, 0, -9)),
    np.zeros_like(CLOUD),
    0,
  )
  for _ in range(5):
    gradient = jax.grad(lambda x: -jax.nn.log_softmax(model(x))[0])(
      CLOUD + perturbation
    )
    momentum += gradient / np.abs(gradient).sum()
    perturbation = clip_displacements(perturbation + 0.01 * np.sign(momentum), 0.05)
  actual = compute_perturbation(attacks.ops, model, noises=0, steps=5, epsilon=0.05)
  assert (
    np.mean(np.abs(actual - perturbation) < 1e-6) > 0.97
  )  # A sign near zero may differ.


def test_one_step_changes_all_coordinates_equally():
  actual = np.abs(compute_perturbation(attacks.ops, LOW_MARGIN_MODEL, steps=1))
  np.testing.assert_allclose(actual, 0.18 / 3**0.5, atol=1e-6)
  with pytest.raises(InputError, match="at most 20, not 21"):
    compute_perturbation(attacks.ops, noises=21)


def test_chains_28_distinct_operators():
  matrices, shifts, first_scales = ops.build_basic_operators()
  x, y, z = np.radians([1, 1.5, -0.5])
  rotation = np.array(
    [[1, 0, 0], [0, np.cos(x), -np.sin(x)], [0, np.sin(x), np.cos(x)]]
  )
  rotation = rotation @ [
    [np.cos(y), 0, np.sin(y)],
    [0, 1, 0],
    [-np.sin(y), 0, np.cos(y)],
  ]
  rotation = rotation @ [
    [np.cos(z), -np.sin(z), 0],
    [np.sin(z), np.cos(z), 0],
    [0, 0, 1],
  ]
  np.testing.assert_allclose(matrices[19], rotation, atol=1e-7)
  table = np.column_stack([matrices.reshape(28, 9), shifts, first_scales])
  assert len(np.unique(table, axis=0)) == 28
  chains = jax.vmap(ops.apply_random_operators, (None, 0))
  samples = np.asarray(chains(CLOUD, jax.random.split(KEY, 400)))
  assert len(np.unique(samples, axis=0)) > 250
  assert np.abs(samples - CLOUD)[:, 1:].max() < 0.8
