"""The descent loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import pcjax
from pcjax import attacks
from pcjax.attacks import Goal, Iterate
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

ORIGIN, GOAL = np.zeros((32, 3), np.float32), Goal(0)


def make_interval_model(low, high):
  def compute_logits(points, key):
    return jnp.stack([0.0, jnp.minimum(points[0, 0] - low, high - points[0, 0])])

  return Partial(compute_logits)


def run_descent(model, steps, scored, **options):
  """Increments the first coordinate each step, and returns its value and success."""

  def compute_loss(x, key):
    cloud = jnp.asarray(ORIGIN).at[0, 0].set(x)
    return -x, Iterate(cloud, model.search(cloud), x if scored else None)

  result = attacks.descend(
    model,
    GOAL,
    ORIGIN,
    KEY,
    start=jnp.float32(0),
    objective=compute_loss,
    optimizer=optax.sgd(1),
    steps=steps,
    **options,
  )
  return float(result.points[0, 0]), bool(result.succeeded)


@pytest.mark.parametrize(
  ("steps", "scored", "expected"),
  [
    (90, True, (31, True)),
    (90, False, (60, True)),
    (50, False, (50, True)),
    (31, True, (31, True)),
    (30, True, (30, False)),
    (0, True, (0, False)),
  ],
)
def test_returns_the_best_success_or_else_the_last_iterate(steps, scored, expected):
  assert (
    run_descent(pcjax.Classifier(make_interval_model(30.5, 60.5)), steps, scored)
    == expected
  )


def test_only_the_exact_model_verifies_a_success():
  biased = make_interval_model(10.5, 1e3)
  assert run_descent(
    pcjax.Classifier(make_interval_model(1e3, 1e4), biased), 99, True
  ) == (
    99,
    False,
  )
  position, succeeded = run_descent(
    pcjax.Classifier(make_interval_model(40.5, 1e3), biased), 99, True
  )
  assert succeeded
  assert position > 40.5


def test_stops_at_the_first_verified_success():
  exact, biased = make_interval_model(40.5, 1e3), make_interval_model(38.5, 1e3)
  stopping = {"scored": False, "stop_at_success": True}
  assert run_descent(pcjax.Classifier(exact), 99, **stopping) == (41, True)
  assert run_descent(pcjax.Classifier(exact), 30, **stopping) == (30, False)
  position, succeeded = run_descent(pcjax.Classifier(exact, biased), 99, **stopping)
  assert succeeded
  assert 41 <= position < 45


def test_success_on_a_randomized_model_must_hold_in_every_draw():
  def compute_logits(points, key):
    return jnp.stack([0.0, points[0, 0] - jax.random.uniform(key, maxval=50)])

  def compute_loss(x, key):
    cloud = jnp.asarray(ORIGIN).at[0, 0].set(x)
    return -x, Iterate(cloud, compute_logits(cloud, key), x)

  def find_min_position(draws):
    model = pcjax.Classifier(Partial(compute_logits), draws=draws)
    options = {"start": jnp.float32(0), "optimizer": optax.sgd(0.25), "steps": 400}
    result = attacks.descend(
      model, GOAL, ORIGIN, KEY, objective=compute_loss, **options
    )
    return result.points[0, 0]

  assert find_min_position(8) > 45 > find_min_position(1)


def test_step_averages_the_draws_and_ignores_a_nan_gradient():
  def compute_loss(x, key):
    return x[0] * jax.random.uniform(key) + jnp.sqrt(x[1] ** 2)

  options = {"start": jnp.zeros(2), "optimizer": optax.sgd(1), "steps": 1}
  x = attacks.minimize(compute_loss, KEY, draws=4000, **options)
  np.testing.assert_allclose(x, [-0.5, 0], atol=0.02)


@pytest.mark.parametrize(
  ("patience", "rate", "steps"), [(30, 0, 50), (None, 0, 201), (30, 1, 201)]
)
def test_stops_early_only_without_improvement(patience, rate, steps):
  cloud = jnp.asarray(toys.make_clouds(1)[0])
  model = pcjax.as_classifier(lambda points: jnp.array([1.0, 0.0]), num_points=64)

  def compute_loss(params, key):
    loss = jnp.exp(-rate * params / 10) - 1e-30 * params
    return loss, attacks.Iterate(cloud + params, model.search(cloud))

  result = attacks.descend(
    model,
    attacks.Goal(0),
    cloud,
    toys.KEY,
    start=jnp.float32(0),
    objective=compute_loss,
    optimizer=optax.stateless(lambda gradient, _: jnp.ones_like(gradient)),
    steps=200,
    patience=patience,
  )
  np.testing.assert_allclose(result.points - cloud, steps - 1, atol=1e-4)
