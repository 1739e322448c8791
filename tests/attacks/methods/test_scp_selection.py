"""SCP's point selection, against direct eigenvalues and finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax.attacks import Goal
from pcjax.attacks.methods import scp_selection
from pcjax.attacks.methods.scp_selection import choose_points
from tests.support import toys
from tests.support.toys import KEY

MODEL, CLOUD = toys.make_smooth_model(), toys.make_clouds(1)[0]
LABEL = int(toys.compute_reference_logits(*MODEL.args, CLOUD).argmax())
INDICES = np.array([7, 2, 40, 11, 63])
compute_cross_entropy = functools.partial(
  optax.softmax_cross_entropy_with_integer_labels, labels=np.array(LABEL)
)
select_subset = jax.jit(scp_selection.select_positive_definite_subset, static_argnums=2)


def select_by_eigenvalues(hessian, tolerance, limit):
  accepted = []
  for point in range(len(hessian) // 3):
    coordinates = (3 * np.array([*accepted, point])[:, None] + np.arange(3)).ravel()
    min_eigenvalue = np.linalg.eigvalsh(
      np.float64(hessian)[np.ix_(coordinates, coordinates)]
    )[0]
    if min_eigenvalue > -tolerance and len(accepted) < limit:
      accepted.append(point)
  return accepted


@pytest.mark.parametrize("limit", [4, 20])
@given(seed=st.integers(0, 2**16), tolerance=st.sampled_from([0, 0.01, 0.3, 1.0]))
def test_schur_selection_equals_direct_eigenvalues(limit, seed, tolerance):
  rng = np.random.default_rng(seed)
  convex, concave = rng.normal(size=(60, 30)), 0.15 * rng.normal(size=(60, 30))
  hessian = np.float32(convex @ convex.T - concave @ concave.T)
  accepted = np.flatnonzero(select_subset(hessian, tolerance, limit)).tolist()
  assert accepted == select_by_eigenvalues(hessian, tolerance, limit)
  assert 0 < len(accepted) < 20


def test_concave_loss_accepts_no_point():
  assert not select_subset(-np.eye(60, dtype=np.float32), 0.5, 4).any()


def test_hessian_block_equals_finite_differences_and_jax_hessian():
  with jax.enable_x64():
    cloud = jnp.asarray(CLOUD, jnp.float64)

    def compute_loss(points):
      return compute_cross_entropy(MODEL(points))

    def compute_restricted_loss(offsets):
      return compute_loss(cloud.at[INDICES].add(offsets.reshape(-1, 3)))

    def compute_second_difference(u, v):
      return (
        compute_restricted_loss(u + v)
        - compute_restricted_loss(u - v)
        - compute_restricted_loss(v - u)
        + compute_restricted_loss(-u - v)
      ) / 4e-8

    steps_matrix = 1e-4 * jnp.eye(15)
    expected = jax.vmap(jax.vmap(compute_second_difference, (None, 0)), (0, None))(
      steps_matrix, steps_matrix
    )
    block = scp_selection.compute_hessian_block(compute_loss, cloud, INDICES)
    assert np.abs(block).max() > 1e-2
    np.testing.assert_allclose(block, expected, atol=1e-5)
    np.testing.assert_allclose(
      block, jax.hessian(compute_restricted_loss)(jnp.zeros(15)), atol=1e-12
    )


def test_gauss_newton_equals_the_hessian_of_a_linear_model():
  weights = 0.3 * toys.make_clouds(toys.CLASSES, seed=1)

  def compute_linear_logits(points):
    return (weights * points).sum((1, 2))

  np.testing.assert_allclose(
    scp_selection.compute_gauss_newton_block(
      compute_linear_logits, compute_cross_entropy, jnp.asarray(CLOUD), INDICES
    ),
    scp_selection.compute_hessian_block(
      lambda points: compute_cross_entropy(compute_linear_logits(points)),
      jnp.asarray(CLOUD),
      INDICES,
    ),
    atol=1e-8,
  )


@pytest.mark.parametrize(
  ("activation", "expected"),
  [
    (jax.nn.relu, False),
    (jax.nn.leaky_relu, False),
    (lambda x: x - x[x[:, 0].argsort()], False),
    (lambda x: x * jax.lax.stop_gradient(x), False),
    (jnp.tanh, True),
    (lambda x: x @ x[:3], True),
    (lambda x: jax.lax.cond(x[0, 0] > 0, jnp.abs, jnp.sin, x), True),
    (lambda x: jax.lax.scan(lambda s, index: (s * index, s), x[0], x)[1], True),
  ],
)
def test_has_curvature_detects_nonlinear_operations(activation, expected):
  assert (
    scp_selection.has_curvature(lambda x: activation(x).max(0), jnp.asarray(CLOUD))
    == expected
  )


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_gauss_newton_equals_the_hessian_of_dgcnn():
  dgcnn = pcjax.load_model("dgcnn")
  assert not scp_selection.has_curvature(dgcnn, CLOUD)
  assert scp_selection.has_curvature(pcjax.load_model("pointnet"), CLOUD)

  @jax.jit
  def compute_blocks(model):
    return (
      scp_selection.compute_gauss_newton_block(
        model, compute_cross_entropy, jnp.asarray(CLOUD), INDICES
      ),
      scp_selection.compute_hessian_block(
        lambda x: compute_cross_entropy(model(x)), jnp.asarray(CLOUD), INDICES
      ),
    )

  gauss_newton, full = compute_blocks(dgcnn)
  assert np.abs(full).max() > 1e-3
  np.testing.assert_allclose(gauss_newton, full, atol=1e-4 * np.abs(full).max())


def select_points(model, selection="hessian", tolerance=0.2):
  rank_points = functools.partial(
    choose_points, candidates=30, limit=12, selection=selection
  )
  classifier = pcjax.as_classifier(model)
  ranking, count = jax.jit(rank_points)(
    classifier, Goal(LABEL), CLOUD, KEY, tolerance=tolerance
  )
  assert sorted(ranking.tolist()) == list(range(toys.POINTS))
  return ranking[:count].tolist()


@pytest.mark.parametrize(
  ("selection", "sign", "tolerance"), [("hessian", 1, 0.2), ("literal", -1, 0.05)]
)
def test_selection_matches_a_reference_implementation(selection, sign, tolerance):
  def compute_loss(points):
    return sign * compute_cross_entropy(MODEL(points))

  top = np.argsort(-np.linalg.norm(jax.grad(compute_loss)(CLOUD), axis=-1))[:30]
  hessian = np.asarray(jax.hessian(compute_loss)(CLOUD))[top][:, :, top].reshape(90, 90)
  scale = np.abs(hessian).max() if selection == "hessian" else 1
  expected = top[select_by_eigenvalues(hessian / scale, tolerance, 12)].tolist()
  assert select_points(MODEL, selection, tolerance) == expected
  assert select_points(MODEL, "gradient") == top[:12].tolist() != expected
  assert expected


def test_random_selection_ignores_the_model_and_among_ranks_first():
  assert (
    select_points(MODEL, "random")
    == select_points(toys.make_smooth_model(1), "random")
    != select_points(MODEL, "gradient")
  )
  settings = {"candidates": 5, "limit": 3, "selection": "gradient", "tolerance": 0.0}
  args = pcjax.as_classifier(MODEL), Goal(LABEL), jnp.asarray(CLOUD), KEY
  unrestricted, restricted = (
    choose_points(*args, **settings, among=r)[0].tolist() for r in (None, INDICES)
  )
  assert restricted[:5] == [
    index for index in unrestricted if index in INDICES.tolist()
  ]


def test_selection_is_stable_when_the_cross_entropy_underflows():
  def select_with_margin(margin):
    return select_points(lambda points: MODEL(points).at[LABEL].add(margin))

  assert select_with_margin(15.0) == select_with_margin(300.0) != []


def test_model_without_second_derivatives_uses_gauss_newton():
  @jax.custom_vjp
  def apply_once_differentiable(points):
    return MODEL(points)

  def compute_vjp(points, cotangent):
    vjp_fn = jax.jit(lambda p, c: jax.vjp(MODEL, p)[1](c))
    return jax.pure_callback(
      vjp_fn, (points,), points, cotangent, vmap_method="sequential"
    )

  apply_once_differentiable.defvjp(lambda points: (MODEL(points), points), compute_vjp)
  model = pcjax.as_classifier(apply_once_differentiable, twice_differentiable=False)
  assert select_points(model) == select_points(MODEL, "gauss_newton")


@pytest.mark.parametrize(("required_count", "expected_count"), [(5, 32), (33, 40)])
def test_hessian_stops_at_the_first_sufficient_prefix(required_count, expected_count):
  def compute_block(points):
    return scp_selection.compute_hessian_block(
      lambda cloud: (cloud**3).sum() + cloud.sum() ** 2,
      points,
      jnp.arange(40),
      lambda _, point_count: point_count >= required_count,
    )

  points, size = toys.make_clouds(1)[0], 3 * expected_count
  hessian = jax.jit(compute_block)(points)
  expected = np.diag(6 * points.ravel()[:size]) + 2
  np.testing.assert_allclose(hessian[:size, :size], expected, atol=1e-5)
  assert not hessian[size:, size:].any()
