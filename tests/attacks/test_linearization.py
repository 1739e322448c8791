"""Steps on a model's linearization, between its evaluations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pcjax
from pcjax import attacks
from pcjax.attacks import Goal, Iterate, Reuse
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

# Its radius is 1, and only the first coordinate of the first point moves.
CLOUD = np.float32(30 * [[0, 0, 0]] + [[0, 1, 0], [0, -1, 0]])


def run_descent(compute_margin, reuse, *, steps=20, draws=1, **options):
  """Raises a coordinate by the margin's slope each step, from 0.

  Returns:
    The result's coordinate and success, and the coordinates that the search evaluated.
  """
  evaluated = []

  def compute_exact_logits(points, key):
    return jnp.stack([compute_margin(points[0, 0]), 0.0])

  def compute_search_logits(points, key):
    jax.debug.callback(lambda x: evaluated.append(float(x)), points[0, 0])
    return compute_exact_logits(points, key)

  def compute_loss(x, key, search):
    cloud = jnp.asarray(CLOUD).at[0, 0].set(x)
    logits = search(cloud, key)
    return Goal(0).margin(logits), Iterate(cloud, logits, x)

  forms = map(jax.tree_util.Partial, (compute_exact_logits, compute_search_logits))
  result = attacks.descend(
    dataclasses.replace(pcjax.Classifier(*forms), draws=draws),
    Goal(0),
    CLOUD,
    KEY,
    start=jnp.float32(0),
    objective=compute_loss,
    optimizer=optax.sgd(1),
    steps=steps,
    reuse=reuse,
    **options,
  )
  jax.effects_barrier()
  return float(result.points[0, 0]), bool(result.succeeded), sorted(set(evaluated))


@pytest.mark.parametrize(
  ("settings", "expected"),
  [
    ({}, [0, 8, 11, 19, 20]),
    ({"max_drift": 4.5}, [0, 5, 10, 11, 16, 20]),
    ({"final_steps": 3}, [0, 8, 11, 17, 18, 19, 20]),
  ],
)
def test_linear_model_gives_the_result_of_full_passes(settings, expected):
  reuse = Reuse(evaluation_interval=8, **settings)
  assert run_descent(lambda x: 10.5 - x, reuse) == (11, True, expected)


def test_randomized_model_is_evaluated_at_every_step():
  result = run_descent(lambda x: 10.5 - x, Reuse(evaluation_interval=8), draws=2)
  assert result == (11, True, list(range(21)))


def test_extrapolated_success_is_never_returned():
  def compute_margin(x):
    return jnp.maximum(4.5 - x, 1.0)

  assert run_descent(compute_margin, Reuse(evaluation_interval=8))[:2] == (5, False)


@pytest.mark.parametrize(("max_score", "expected"), [(11.5, True), (11, False)])
def test_success_needs_a_score_below_max_score(max_score, expected):
  result = run_descent(lambda x: 10.5 - x, Reuse(), max_score=max_score)
  assert result[1] == expected


def test_adv3d_finds_the_nearest_point_of_a_linear_boundary():
  rng = np.random.default_rng(0)

  @jax.jit
  def compute_distance(weights, margin):
    def classify(points):
      return jnp.stack([margin + (weights * (points - CLOUD)).sum(), 0.0])

    result = attacks.adv3d(classify, CLOUD, 0, KEY, rounds=3, steps=150)
    return result.success, jnp.linalg.norm(result.points - CLOUD)

  for _ in range(5):
    weights, margin = np.float32(4 * rng.normal(size=CLOUD.shape)), rng.uniform(15, 30)
    success, distance = compute_distance(weights, margin)
    assert success
    assert 1 <= distance / (margin / np.linalg.norm(weights)) < 1.03
