"""The distortion metrics."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcjax import attacks, metrics
from pcjax.attacks import losses
from pcjax.attacks.methods import geoa3
from pcjax.geometry import (
  assignment,
  linalg,
  refill,
)
from tests.support import toys

seeds = st.integers(0, 2**31)


def measure_distortion(*arguments):
  return jax.device_get(jax.jit(metrics.distortion)(*arguments))


@pytest.fixture(scope="module")
def reference(shared):
  return dict(np.load(shared / "golden/geometry.npz"))


@pytest.mark.parametrize("row", range(4))
def test_every_metric_matches_reference(reference, row):
  golden = {name: values[row] for name, values in reference.items()}
  actual = measure_distortion(golden["clean"], golden["perturbed"])
  expected = {
    name: max(
      golden[f"{name}_{a}_to_{b}"]
      for a, b in itertools.permutations(("clean", "perturbed"))
    )
    for name in ("chamfer", "hausdorff")
  }
  expected |= {"emd": golden["emd"], "curvature": golden["curvature_loss"]}
  expected |= {"regularity": golden["regularity_perturbed"]}
  assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=2e-4)
  clean = metrics.regularity(golden["clean"])
  assert clean == pytest.approx(golden["regularity_clean"], rel=2e-4)


@given(seed=seeds, unmoved=st.integers(0, 6))
def test_emd_is_the_minimum_over_all_matchings(seed, unmoved):
  a, b = toys.make_clouds(2, seed, points=6)
  b[:unmoved] = a[:unmoved]
  orders = np.array(list(itertools.permutations(range(6))))
  minimum = np.linalg.norm(a - b[orders], axis=-1).mean(1).min()
  assert jax.jit(metrics.emd)(a, b) == pytest.approx(minimum, rel=1e-5)


def test_emd_of_too_many_changed_points_is_nan():
  cloud = toys.make_clouds(1, points=assignment.MAX_MATCHED_POINTS + 1)[0]
  assert np.isnan(metrics.emd(cloud, cloud + 1))
  sparse = cloud + np.float32(np.arange(len(cloud)) < 5)[:, None] * [0, 0, 9]
  assert metrics.emd(cloud, np.float32(sparse)) == pytest.approx(
    45 / len(cloud), rel=0.01
  )


@given(seed=seeds, scale=st.floats(1e-3, 1))
def test_displacements_bound_the_distances(seed, scale):
  clean, noise = toys.make_clouds(2, seed)
  actual = measure_distortion(clean, clean + scale * noise)
  tolerance = 1 + 1e-5
  assert actual["chamfer"] <= tolerance * actual["l2_frobenius"] ** 2 / len(clean)
  assert actual["hausdorff"] <= tolerance * actual["longest_move"] ** 2
  assert actual["emd"] <= tolerance * actual["l2_mean"]


@given(seed=seeds)
@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_removal_is_measured_on_the_points_that_remain(seed):
  clean, noise = toys.make_clouds(2, seed)
  kept = np.random.default_rng(seed).permutation(len(clean)) < 40
  for moved in (clean, clean + 0.1 * noise):
    masked, shortened = (
      measure_distortion(clean, moved, kept),
      measure_distortion(clean, moved[kept]),
    )
    for name in ("chamfer", "hausdorff", "regularity", "curvature"):
      assert masked[name] == pytest.approx(shortened[name], rel=1e-4)
    assert shortened["chamfer"] == pytest.approx(
      float(metrics.chamfer(clean, moved[kept])), rel=1e-5
    )
    assert (
      masked["points_changed"]
      == shortened["points_changed"]
      == (24 if moved is clean else 64)
    )
    assert np.isnan([masked["emd"], shortened["emd"], shortened["l2_mean"]]).all()
  np.testing.assert_equal(
    *jax.device_get(
      (
        measure_distortion(clean, refill(clean, kept)),
        measure_distortion(clean, clean, kept),
      )
    )
  )


def test_surface_metrics_of_too_few_points_are_nan():
  cloud = toys.make_clouds(1)[0]
  actual = measure_distortion(cloud, cloud, np.arange(len(cloud)) < 16)
  assert np.isnan([actual["regularity"], actual["curvature"]]).all()


@pytest.mark.parametrize("kind", ["grid", "doubled", "point"])
def test_metrics_and_losses_have_finite_gradients_at_zero_perturbation(kind):
  grid = np.float32([[x, y, 0] for x in range(8) for y in range(8)]) / 8
  clean = {"grid": grid, "doubled": np.repeat(grid[:32], 2, 0), "point": 0 * grid}[kind]
  value, gradient = sum_all_metrics(clean, clean)
  assert np.isfinite(value)
  assert np.isfinite(gradient).all()


@jax.jit
@jax.value_and_grad
def sum_all_metrics(cloud, clean):
  terms = [
    *metrics.distortion(clean, cloud).values(),
    geoa3.build_regularizer(clean, None, 0.1, 1.0)(cloud),
    losses.outlier_spacing(cloud),
    losses.chamfer_sum(cloud, clean),
    linalg.normalize(cloud - clean).sum(),
    attacks.constraints.clip_norm(cloud - clean, 0.0).sum(),
  ]
  return sum(terms)


@given(exponent=st.integers(-37, 37))
def test_normalize_is_scale_invariant(exponent):
  actual = linalg.normalize(jnp.array([3.0, -4]) * 10.0**exponent)
  np.testing.assert_allclose(actual, [0.6, -0.8], rtol=1e-6)


@pytest.mark.parametrize("margin", [0.0, 20, 60])
def test_cross_entropy_gradient_is_accurate_at_large_margins(margin):
  logits = np.array([margin, 0, -1])
  probabilities = np.exp(logits) / np.exp(logits).sum()
  gradient = jax.grad(losses.cross_entropy)(jnp.float32(logits), attacks.Goal(0))
  expected = [probabilities[1:].sum(), *-probabilities[1:]]
  np.testing.assert_allclose(gradient, expected, rtol=1e-4)


@given(
  seed=st.integers(0, 99),
  scale=st.sampled_from([1e-6, 1, 1e6]),
  has_outlier=st.booleans(),
)
def test_dual_variables_keep_a_large_matching_exact(seed, scale, has_outlier):
  a, b = scale * toys.make_clouds(2, seed, points=200)
  b[0] += 1e4 * scale * has_outlier
  expected = assignment.compute_emd_on_host(a, b)
  with mock.patch.object(assignment, "_MAX_SIZE_WITHOUT_DUALS", 10):
    assert assignment.compute_emd_on_host(a, b) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
  "name", ["chamfer", "hausdorff", "emd", "curvature", "distortion", "regularity"]
)
def test_metrics_accept_tensors_that_require_grad(name):
  torch = pytest.importorskip("torch")
  metric = getattr(metrics, name)
  arrays = list(toys.make_clouds(1 if name == "regularity" else 2))
  tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
  has_mask = name in ("curvature", "distortion", "regularity")
  masks = [{"mask": ones(64) > 0} if has_mask else {} for ones in (torch.ones, np.ones)]
  # The closure keeps the tensors untraced, and `jit` compiles one program.
  actual = jax.jit(lambda: metric(*tensors, **masks[0]))()
  expected = jax.jit(lambda: metric(*arrays, **masks[1]))()
  np.testing.assert_equal(*jax.device_get((actual, expected)))
