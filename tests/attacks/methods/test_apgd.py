"""The attack `apgd` and its losses, against independent references."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

from pcjax import InputError, attacks
from pcjax.attacks import auto_pgd, constraints, losses
from tests.support.attack_references import CLOUD
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CHECKPOINTS = [22, 41, 57, 70, 80, 87, 93, 99]


def test_checkpoints_are_those_of_auto_attack():
  assert auto_pgd.list_checkpoints(100) == CHECKPOINTS
  assert auto_pgd.list_checkpoints(0) == []


def test_optimizer_follows_the_published_recurrence():
  optimum = np.random.default_rng(0).uniform(-1.2, 1.2, (5, 3)).astype(np.float32)

  def evaluate_loss(moves):
    return 2 * (moves - optimum), ((moves - optimum) ** 2).sum()

  moves = previous = np.zeros_like(optimum)
  size, expected, history, was_halved, last, record = 2.0, [], [], True, 0, np.inf
  for step in range(60):
    gradient, loss = evaluate_loss(moves)
    history.append((loss, moves, gradient))
    best = min(history, key=lambda entry: entry[0])
    if step in CHECKPOINTS:
      decreases = sum(history[i + 1][0] < history[i][0] for i in range(last, step))
      is_stalled = not was_halved and best[0] >= record
      was_halved = decreases <= 0.75 * (step - last) or is_stalled
      last, record = step, best[0]
      if was_halved:
        size, (_, moves, gradient) = size / 2, best
    target = np.clip(moves - size * np.sign(gradient), -1, 1)
    weight = 0.75 if step else 1
    update = weight * (target - moves) + (1 - weight) * (moves - previous)
    previous, moves = moves, np.clip(moves + update, -1, 1)
    expected.append(moves)

  optimizer = auto_pgd.build_optimizer(1.0, "linf", 100)

  def take_step(carry, _):
    params, state = carry
    updates, state = optimizer.update(evaluate_loss(params[0]), state, params)
    moves, weight = optax.apply_updates(params, updates)
    moves = constraints.project_moves(moves, 1.0, "linf")
    return ((moves, weight), state), moves

  start = np.zeros_like(optimum), np.float32(1)
  _, actual = jax.lax.scan(take_step, (start, optimizer.init(start)), length=60)
  assert size < 1
  np.testing.assert_allclose(actual, expected, atol=1e-4)


@jax.jit
def compute_both_losses(logits):
  return losses.compute_dlr(logits, attacks.Goal(1)), losses.compute_targeted_dlr(
    logits, 1, 3
  )


@given(st.floats(1e-3, 1e3), st.floats(-10, 10))
def test_dlr_is_invariant_to_affine_maps(scale, shift):
  logits = np.float32(scale * (np.array([3, 7, -1, 2, -5]) + shift))
  np.testing.assert_allclose(compute_both_losses(logits), [4 / 5, 5 / 6.5], rtol=1e-4)


def test_dlr_ignores_masked_classes_and_needs_enough_classes():
  masked = np.float32([3, 7, -np.inf, 2, -np.inf])
  np.testing.assert_allclose(compute_both_losses(masked), [4 / 5, 1], rtol=1e-6)
  with pytest.raises(InputError, match="needs 4 classes, but the model has 3"):
    compute_both_losses(masked[:3])


def compute_decoy_logits(scale, points):
  """The runner-up, class 1, is constant. Only the least likely class is reachable."""
  offset = (points - CLOUD)[:, 0].mean()
  return scale * (np.float32([3, 2, 1, 0]) + np.float32([0, 0, 0, 70]) * offset)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_targeted_rounds_find_a_class_other_than_the_runner_up(scale):
  model = Partial(compute_decoy_logits, np.array(scale, np.float32))
  result = attacks.apgd(model, CLOUD, 0, KEY, loss="targeted_dlr", steps=10)
  assert (result.success, result.prediction) == (True, 3)
