"""The query loop and its attacks, on models that record every cloud they classify."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pcjax
from pcjax import InputError, attacks
from pcjax.attacks.methods.guided_query import rank_destinations
from pcjax.attacks.methods.spsa import estimate_gradient
from pcjax.models.classifier import Classifier
from tests.support import toys
from tests.support.attack_references import (
  CLOUD,
  LOW_MARGIN_MODEL,
  NORMALS,
  compute_margin,
  compute_perturbation,
)
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

GRADIENT = np.float32(np.sin(4 * CLOUD[:, ::-1]) + 0.2)


def compute_linear_logits(margin, points):
  value = margin + ((points - CLOUD) * GRADIENT).sum((-2, -1))
  return value[..., None] * np.float32([1, 0])


class Recorder:
  """The linear model in NumPy, which has no gradient and records each batch."""

  def __init__(self, noise):
    self.margin, self.noise, self.batches = 1.0, noise, []
    self.generator = np.random.default_rng(0)
    self.model = pcjax.wrap_function(self.classify_batch, num_points=len(CLOUD))

  def classify_batch(self, clouds):
    self.batches.append(clouds.copy())
    noise = self.noise * self.generator.normal(size=(len(clouds), 2))
    return compute_linear_logits(self.margin, clouds) + noise


get_recorder = functools.cache(Recorder)


def run_recorded(attack, margin, noise=0.0, **options):
  """Attacks the linear model, and returns the result and the batches of queries."""
  recorder = get_recorder(noise)
  recorder.margin, recorder.batches = margin, []
  result = jax.device_get(attack(recorder.model, CLOUD, 0, KEY, **options))
  assert result.query_count == sum(map(len, recorder.batches)) <= options["max_queries"]
  return result, recorder.batches


@pytest.mark.parametrize(
  ("margin", "epsilon", "success", "expected_counts"),
  [(-1, 0.05, True, [2]), (0.5, 0.05, True, range(6, 90)), (0.5, 0.0, False, [98])],
)
def test_query_count_equals_the_number_of_classified_clouds(
  margin, epsilon, success, expected_counts
):
  options = {"epsilon": epsilon, "max_queries": 100, "queries_per_step": 4}
  result, batches = run_recorded(attacks.simba, margin, **options)
  assert result.success == success
  assert result.query_count in expected_counts
  assert [len(batch) for batch in batches] == [1, *[4] * (len(batches) - 2), 1]
  np.testing.assert_array_equal(batches[-1][0], result.points)


def test_batched_search_keeps_the_lowest_margin_and_merges_improvements():
  options = {"epsilon": 0.05, "max_queries": 100, "queries_per_step": 4}
  result, batches = run_recorded(attacks.simba, 50, **options)
  margins = compute_linear_logits(50, np.concatenate(batches))[:, 0]
  assert margins[-1] == margins.min()
  assert (result.points != CLOUD).sum() > len(batches)


def test_sequential_simba_equals_the_published_algorithm():
  options = {"step_size": 0.25, "max_queries": 60, "queries_per_step": 1}
  _, (_, *batches, _) = run_recorded(attacks.simba, 50, **options)
  current, rejected, coordinates = CLOUD, None, []
  for [candidate] in batches:
    step = (candidate - current).ravel()
    [coordinate] = np.flatnonzero(abs(step) > 1e-6)
    assert step[coordinate] == pytest.approx(0.25 if rejected is None else -0.25)
    if rejected is None:
      coordinates.append(coordinate)
    else:
      assert coordinate == rejected
    if step @ GRADIENT.ravel() < 0:
      current, rejected = candidate, None
    else:
      rejected = coordinate
  assert len(set(coordinates)) == len(coordinates) > 30


@pytest.mark.slow
def test_success_on_a_randomized_model_is_verified_and_counted():
  options = {"epsilon": 0.1, "max_queries": 3000, "queries_per_step": 4}
  result, batches = run_recorded(attacks.simba, 2, 0.1, **options)
  assert result.success
  assert compute_linear_logits(2, result.points)[0] < -0.1
  np.testing.assert_array_equal(batches[-2], np.tile(result.points, (16, 1, 1)))


def test_one_query_classifies_the_clean_cloud():
  result, _ = run_recorded(attacks.simba, 1, max_queries=1)
  np.testing.assert_array_equal(result.points, CLOUD)


def predict_one_hot(points, key):
  return jax.nn.one_hot(compute_linear_logits(2.0, points).argmax(), 2)


LABEL_MODEL = Classifier(Partial(predict_one_hot), access="labels")


def test_boundary_approaches_the_minimum_norm_from_labels_alone():
  result = attacks.boundary(LABEL_MODEL, CLOUD, 0, KEY, max_queries=4002)
  assert (result.success, result.query_count) == (True, 4002)
  ratio = np.linalg.norm(result.points - CLOUD) / (2 / np.linalg.norm(GRADIENT))
  assert 1 <= ratio < 1.3
  with pytest.raises(InputError, match=r"needs scores.*boundary, rotation"):
    attacks.square(LABEL_MODEL, CLOUD, 0, KEY)


@pytest.mark.slow
def test_boundary_starts_from_a_guide_of_the_target_class():
  def classify_offset(points):  # No random deformation reaches class 1.
    return jnp.stack([0.0, points[:, 0].min() - 2.0])

  guides = np.stack([CLOUD - 1, CLOUD[::-1] + np.float32([3.5, 0, 0])])
  options = {"target": 1, "guides": guides, "max_queries": 1000}
  result = attacks.boundary(classify_offset, CLOUD, 0, KEY, **options)
  assert result.success
  assert np.linalg.norm(result.points - CLOUD) < np.linalg.norm(guides[1][::-1] - CLOUD)


def compute_quick_perturbation(name, **options):
  """Shares the compiled program of the contract tests."""
  options = toys.get_quick_options(name) | options
  return compute_perturbation(attacks.ATTACKS[name], **options)


@pytest.mark.parametrize("name", ["nes", "square"])
def test_random_search_approaches_the_white_box_optimum(name):
  moves = compute_quick_perturbation(name, epsilon=0.002)
  gradient = np.asarray(jax.jit(jax.grad(compute_margin))(CLOUD))
  best_decrease = 0.002 * np.linalg.norm(gradient, axis=-1).sum()
  assert -(gradient * moves).sum() > 0.6 * best_decrease


@pytest.mark.slow
def test_box_budget_reaches_its_corners():
  moves = compute_quick_perturbation("nes", epsilon=0.01, norm="linf")
  assert abs(moves).max() == pytest.approx(0.01, abs=1e-6)
  assert np.linalg.norm(moves, axis=-1).max() == pytest.approx(0.01 * 3**0.5, abs=1e-6)


def test_spsa_estimate_tends_to_the_gradient():
  signs = np.float32(np.random.default_rng(0).choice([-1, 1], (20_000, *CLOUD.shape)))
  values = (np.concatenate([signs, -signs]) * GRADIENT).sum((1, 2))
  estimate = np.ravel(estimate_gradient(values, signs))
  norms = np.linalg.norm(estimate) * np.linalg.norm(GRADIENT)
  assert estimate @ GRADIENT.ravel() / norms > 0.99


@pytest.mark.slow
def test_si_adv_query_moves_points_along_the_surface():
  moves = compute_quick_perturbation("si_adv_query", normals=NORMALS)
  assert moves.any(-1).sum() > 10
  np.testing.assert_allclose((moves * NORMALS).sum(-1), 0, atol=1e-5)


@pytest.mark.parametrize("name", ["simba_pp", "si_adv_query", "guided_query"])
def test_surrogate_determines_the_first_points(name):
  first, second = toys.make_smooth_weights()
  surrogate = Partial(toys.compute_smooth_logits, (100 * first, second))
  gradient = jax.jit(jax.grad(lambda x: attacks.Goal(0).margin(surrogate(x))))(CLOUD)
  norms = np.linalg.norm(gradient, axis=-1)
  options = {"epsilon": 0.5} | ({} if name == "guided_query" else {"step_size": 0.05})
  moves = compute_quick_perturbation(
    name, model=LOW_MARGIN_MODEL, surrogate=surrogate, **options
  )
  assert norms[moves.any(-1)].mean() > 1.3 * norms.mean()


def test_destinations_near_a_selected_one_are_ranked_later():
  destinations = np.float32([[0, 0, 0], [0.1, 0, 0], [1, 0, 0], [2, 0, 0]])
  ranking = rank_destinations(jnp.asarray(destinations), jnp.float32([5, 4, 1, 0]), 0.2)
  assert ranking.tolist() == [0, 2, 1, 3]


def test_unsuitable_surrogate_is_rejected():
  def run_attack(model, surrogate):
    attacks.simba_pp(model, CLOUD, 0, KEY, surrogate=surrogate)

  with pytest.raises(InputError, match="surrogate needs gradients"):
    run_attack(LOW_MARGIN_MODEL, LABEL_MODEL)
  with pytest.raises(InputError, match="surrogate has 3 classes, but the model has 4"):
    run_attack(LOW_MARGIN_MODEL, lambda points: points.sum(0))
  named = [
    dataclasses.replace(LOW_MARGIN_MODEL, class_names=tuple(names))
    for names in ("abcd", "abce")
  ]
  with pytest.raises(InputError, match="'d'"):
    run_attack(*named)


@pytest.mark.slow
def test_query_counts_reach_the_stored_results(run_cli, tmp_path):
  (tmp_path / "toy.py").write_text(
    "import pcjax\n"
    "from tests.support import toys\n"
    "model = pcjax.as_classifier(toys.make_smooth_model(), num_points=64)\n"
  )
  np.save(tmp_path / "clouds.npy", toys.make_clouds(3))
  command = "attack --model=toy:model --data=clouds.npy --out=run --attack="
  assert "takes no --surrogate" in run_cli(f"{command}simba --surrogate=toy:model", 2)
  assert "has 40 classes, but the model has 4" in run_cli(f"{command}simba_pp", 2)
  output = run_cli(f"{command}simba_pp --surrogate=toy:model --options=max_queries=50")
  run = pcjax.load_results(tmp_path / "run")
  assert run.success.any()
  assert (run.query_count <= 50).all()
  median = np.median(run.query_count[run.success])
  assert run.summary["queries"]["median"] == median
  assert run.summary["settings"]["options"]["surrogate"] == "toy:model"
  assert f"median {median:.0f}," in output
  assert f"median of {median:.0f} queries" in (tmp_path / "run/report.html").read_text()
  assert "query_count" in (tmp_path / "run/clouds.csv").read_text("utf-8")
