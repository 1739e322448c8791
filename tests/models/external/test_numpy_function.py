"""`wrap_function`."""

import json
import random

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies
from scipy import special

import pcjax
from pcjax import InputError, attacks
from tests.support import toys
from tests.support.toys import KEY, POINTS

CLOUDS = toys.make_clouds(6)
NAMES = ("first", "second", "third")


def compute_scores(batch):
  return 10 * batch.max(1)


class RecordingFunction:
  def __init__(self, function=compute_scores):
    self.function, self.batch_sizes = function, []

  def __call__(self, batch):
    assert isinstance(batch, np.ndarray) and batch.dtype == np.float32
    self.batch_sizes.append(len(batch))
    return self.function(batch)


def wrap_recorded(function=compute_scores, **options):
  recorder = RecordingFunction(function)
  model = pcjax.wrap_function(recorder, num_points=POINTS, **options)
  recorder.batch_sizes.clear()
  return model, recorder.batch_sizes


@pytest.mark.parametrize(
  "convert",
  [
    np.ndarray.tolist,
    np.squeeze,
    np.float64,
    lambda scores: (scores, None),
    lambda scores: [scores],
    lambda scores: {"features": np.tile(scores, 2), "logits": scores},
    lambda scores: special.softmax(scores, -1),
    jax.numpy.asarray,
  ],
)
def test_score_formats_give_the_logits_up_to_a_constant(convert):
  model, _ = wrap_recorded(lambda batch: convert(compute_scores(batch)))
  assert model.access == "scores"
  actual, expected = np.asarray(model(CLOUDS)), compute_scores(CLOUDS)
  np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=1e-5)


@pytest.mark.parametrize(
  "convert",
  [
    np.uint8,
    np.float32,
    np.ndarray.tolist,
    lambda labels: labels[:, None],
    lambda labels: [NAMES[label] for label in labels],
  ],
)
def test_label_formats_give_one_hot_logits(convert):
  model, _ = wrap_recorded(
    lambda batch: convert(compute_scores(batch).argmax(-1)), class_names=NAMES
  )
  assert model.access == "labels"
  expected = np.eye(3)[compute_scores(CLOUDS).argmax(-1)]
  np.testing.assert_array_equal(model(CLOUDS), expected)


@hypothesis.settings(max_examples=6)
@hypothesis.given(strategies.lists(strategies.integers(1, 7), max_size=3))
def test_nested_vmap_axes_arrive_as_one_batch(shape):
  model, batch_sizes = wrap_recorded()
  count, apply_fn = int(np.prod(shape)), lambda cloud: model.search(cloud, KEY)
  for _ in shape:
    apply_fn = jax.vmap(apply_fn)
  clouds = toys.make_clouds(count)
  actual = jax.jit(apply_fn)(clouds.reshape(*shape, POINTS, 3))
  np.testing.assert_array_equal(actual.reshape(-1, 3), compute_scores(clouds))
  assert batch_sizes == [count]


def assert_batch_of_four(batch):
  assert len(batch) == 4
  return compute_scores(batch)


def subtract_batch_mean(batch):
  return compute_scores(batch - batch.mean((0, 1)))


def scale_in_place(batch):
  batch *= 2
  return compute_scores(batch)


@pytest.mark.parametrize(
  ("function", "options", "repeats", "expected_sizes"),
  [
    (compute_scores, {"batch_size": 4}, 1, [4, 2]),
    (assert_batch_of_four, {"batch_size": 4}, 4, [4, 4]),
    (subtract_batch_mean, {}, 1, [1] * 6),
    (scale_in_place, {}, 1, [6]),
  ],
)
def test_a_result_is_independent_of_its_batch(
  function, options, repeats, expected_sizes
):
  model, batch_sizes = wrap_recorded(function, **options)
  expected = [function(np.stack([cloud] * repeats))[0] for cloud in CLOUDS]
  np.testing.assert_allclose(model(CLOUDS), expected, atol=1e-6)
  assert sorted(batch_sizes, reverse=True) == expected_sizes


@pytest.mark.parametrize("draw", [np.random.random, random.random])
def test_global_generators_are_seeded_from_the_key_and_restored(draw):
  states = random.getstate(), np.random.get_state()
  model, _ = wrap_recorded(lambda batch: compute_scores(batch) + draw())
  keys = jax.random.split(KEY, len(CLOUDS))
  together = np.asarray(jax.vmap(model.exact)(CLOUDS, keys))
  np.testing.assert_array_equal(together, list(map(model, CLOUDS, keys)))
  noise = (together - compute_scores(CLOUDS))[:, 0]
  assert model.draws > 1 and len(set(noise.round(4))) == len(CLOUDS)
  np.testing.assert_equal((random.getstate(), np.random.get_state()), states)


def test_a_private_generator_makes_the_model_random():
  generator = np.random.default_rng(0)
  model, _ = wrap_recorded(lambda batch: compute_scores(batch) + generator.random())
  assert model.draws > 1 and wrap_recorded()[0].draws == 1


@pytest.mark.parametrize(
  ("function", "options", "message"),
  [
    (lambda batch: batch.max(1).argmax(-1), {}, "num_classes must be given"),
    (
      lambda batch: np.full(len(batch), 3),
      {"num_classes": 3},
      "label 3 is out of range",
    ),
    (lambda batch: ["cup"] * len(batch), {}, "class_names must be given"),
    (lambda batch: ["cup"] * len(batch), {"class_names": NAMES}, "lacks: 'cup'"),
    (lambda batch: batch.max((1, 2)), {"num_classes": 2}, "a score for each class"),
    (lambda batch: batch, {}, r"scores \[B, C\] or labels \[B\].*\[1, 1024, 3\]"),
    (lambda batch: None, {}, "returns NoneType"),
    (lambda batch: batch @ np.eye(4), {}, r"fails on a batch of shape \[1, 1024, 3\]"),
    (compute_scores, {"num_classes": 5}, "num_classes is 5, but there are 3"),
    (compute_scores, {"access": "gradients"}, "offers only scores"),
    (compute_scores, {"batch_size": 0}, "batch_size must be"),
    ("pointnet", {}, "takes a function"),
  ],
)
def test_invalid_function_is_rejected(function, options, message):
  with pytest.raises(InputError, match=message):
    pcjax.wrap_function(function, **options)


def test_an_unwrapped_numpy_function_names_the_remedy():
  with pytest.raises(InputError, match=r"pcjax\.wrap_function"):
    attacks.rand_occ(lambda points: np.asarray(points).max(0), CLOUDS[0], 0, KEY)


def test_an_exception_during_an_attack_keeps_its_type():
  def compute_until_quota(batch):
    if len(batch_sizes) > 20:
      raise ConnectionError("quota exceeded")
    return compute_scores(batch) + np.float32([99, 0, 0])

  batch_sizes = []
  model, batch_sizes = wrap_recorded(compute_until_quota)
  with pytest.raises(ConnectionError, match="quota exceeded"):
    pcjax.run(attacks.rand_occ, model, CLOUDS, [0] * 6, KEY, points_per_step=1)
  assert len(batch_sizes) == 21
  with pytest.raises(ConnectionError, match="quota exceeded"):
    model(CLOUDS[0])
  batch_sizes.clear()
  np.testing.assert_array_equal(model(CLOUDS).argmax(-1), 0)


def test_batched_run_equals_sequential_run_and_skips_finished_clouds():
  model, batch_sizes = wrap_recorded()
  results, row_counts = [], []
  for size in (1, len(CLOUDS)):
    batch_sizes.clear()
    results.append(
      pcjax.run(attacks.rand_occ, model, CLOUDS, None, KEY, batch_size=size)
    )
    row_counts.append(sum(batch_sizes))
  np.testing.assert_equal(*results)
  assert results[0].success.any() and row_counts[1] <= row_counts[0]


def build_label_model():
  return pcjax.wrap_function(
    lambda batch: compute_scores(batch).argmax(-1), class_names=NAMES, num_points=POINTS
  )


def test_commands_on_a_label_only_model(run_cli, tmp_path):
  np.save(tmp_path / "clouds.npy", CLOUDS)
  flags = f"--model={__name__}:build_label_model --data=clouds.npy"
  assert "%" not in run_cli(f"predict {flags}")
  for command in ("evaluate", "attack --attack=pgd"):
    message = run_cli(f"{command} {flags} --out=run", status=2)
    assert message.count("\n") == 1 and "only labels" in message
    assert "rand_occ" in message and not (tmp_path / "run").exists()
  run_cli(f"attack --attack=rand_occ {flags} --out=run")
  results = pcjax.load_results(tmp_path / "run")
  before, after = (
    compute_scores(clouds).argmax(-1) for clouds in (results.clean, results.adversarial)
  )
  summary = json.loads((tmp_path / "run/summary.json").read_text())
  assert summary["success_rate"] == np.mean(before != after) > 0
  assert "Reused" in run_cli(f"attack --attack=rand_occ {flags} --out=run")
  score = pcjax.score(build_label_model(), results.clean, results.adversarial, before)
  assert score["success_rate"] == summary["success_rate"]
