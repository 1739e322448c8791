"""`pcjax.run`: batching, devices, compilation and input validation."""

import functools

import chex
import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError
from pcjax.attacks import adv3d
from pcjax.attacks.options import Autoencoder, Budget
from pcjax.runtime import batching, hardware
from tests.support import toys
from tests.support.toys import KEY

CLOUDS, LABELS = toys.make_clouds(7), np.arange(7) % toys.CLASSES
QUICK_OPTIONS = {"rounds": 1, "steps": 3}


@pytest.fixture(scope="module")
def model():
  return toys.make_smooth_model()


@pytest.mark.parametrize("batch_size", [None, 2, 32])
def test_run_equals_single_cloud_calls(model, batch_size):
  labels = toys.predict_labels(model, CLOUDS)
  targets = (labels + 1 + np.arange(7) % 3) % toys.CLASSES
  attack = functools.partial(adv3d, model, **QUICK_OPTIONS)
  expected = [
    attack(CLOUDS[i], labels[i], jax.random.fold_in(KEY, i), target=targets[i])
    for i in range(7)
  ]
  options = {"target": targets, "batch_size": batch_size, **QUICK_OPTIONS}
  actual = pcjax.run(adv3d, model, CLOUDS, labels, KEY, **options)
  expected = jax.tree.map(lambda *rows: np.stack(rows), *expected)
  chex.assert_trees_all_close(actual, expected, atol=1e-4)


@pytest.mark.cpu_only
def test_run_uses_every_accelerator_and_compiles_once(model, monkeypatch):
  monkeypatch.setattr(hardware, "is_cpu", lambda: False)
  traces = []

  def record_device_index(model, points, label, key, *, shift):
    traces.append(shift)
    result = pcjax.attacks.conclude(
      model, pcjax.attacks.Goal(label), points + shift, key
    )
    return result._replace(prediction=jax.lax.axis_index(batching.MESH_AXIS))

  for _ in range(2):
    result = pcjax.run(
      record_device_index, model, CLOUDS, None, KEY, shift=0.5, progress=False
    )
  assert traces == [0.5]
  assert result.prediction.tolist() == [0, 0, 0, 0, 1, 1, 1]
  np.testing.assert_array_equal(result.points, CLOUDS + 0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_run_takes_one_cloud_a_label_column_and_a_prior(model):
  column = np.uint8(LABELS[:1, None])
  result = pcjax.run(
    pcjax.attacks.cosa, model, CLOUDS[:1], column, KEY, prior=toys.make_prior(), steps=2
  )
  assert result.points.shape == (1, toys.POINTS, 3)
  assert result.prediction[0] == model(result.points[0]).argmax()


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ({"clouds": CLOUDS[0]}, r"\[B, N, 3\]"),
    ({"clouds": CLOUDS[:0]}, "no cloud"),
    ({"clouds": [CLOUDS[0], CLOUDS[1, :40]]}, "regular array"),
    (
      {"clouds": np.where(np.arange(7)[:, None, None] == 5, np.nan, CLOUDS)},
      r"\[5, 0\]",
    ),
    ({"labels": LABELS[:3]}, "one class index per cloud"),
    ({"labels": np.eye(4, dtype=int)[LABELS]}, "one class index per cloud"),
    ({"labels": LABELS + 4}, "out of range"),
    ({"target": 4}, "target 4 is out of range"),
    ({"epsilon": np.ones(7)}, "epsilon must be a number"),
    ({"batch_size": 0}, "batch_size"),
    ({"round": 1}, "Did you mean 'rounds'"),
  ],
)
def test_run_rejects_invalid_input(model, overrides, message):
  arguments = {"model": model, "clouds": CLOUDS, "labels": LABELS, "key": KEY}
  with pytest.raises(InputError, match=message):
    pcjax.run(adv3d, **arguments | overrides)


def test_run_compiles_once_for_every_budget(model):
  traces = []

  @pcjax.attacks.attack
  def shift_points(model, points, label, key, *, epsilon: Budget = 0.1):
    return pcjax.attacks.conclude(
      model, pcjax.attacks.Goal(label), points + epsilon, key
    )

  @functools.wraps(shift_points)
  def count_traces(*arguments, **options):
    traces.append(options)
    return shift_points(*arguments, **options)

  clouds = toys.make_clouds(2)
  for epsilon in (0.25, 1):
    result = pcjax.run(count_traces, model, clouds, [0, 0], toys.KEY, epsilon=epsilon)
    np.testing.assert_array_equal(result.points, clouds + np.float32(epsilon))
  assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_run_passes_default_weights_as_arguments(model):
  leaves = []

  def record_weights(model, points, label, key, *, network: Autoencoder = None):
    leaves.extend(jax.tree.leaves(network))
    return points

  pcjax.run(record_weights, model, CLOUDS[:1], [0], KEY)
  assert leaves
  assert all(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
