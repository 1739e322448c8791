"""CoSA's lasso and penalties, against optimality conditions and NumPy's SVD."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pcjax.attacks.methods.cosa_subspace import (
  compute_nuclear_norm,
  compute_orthogonality_error,
  solve_lasso,
)


@given(
  seed=st.integers(0, 2**16),
  weight=st.sampled_from([0.0, 0.1, 30.0, 1e5]),
  correlation=st.sampled_from([0.0, 3.0]),
)
def test_lasso_meets_its_optimality_conditions(seed, weight, correlation):
  rng = np.random.default_rng(seed)
  common = correlation * rng.normal(size=(64, 1))  # Real prototypes are correlated.
  dictionary = np.float32(common + rng.normal(size=(64, 6)))
  dictionary[:, 5] = 0
  latent = np.float32(common[:, 0] + rng.normal(size=64))
  code = np.float64(jax.jit(solve_lasso)(dictionary, latent, weight))
  gradient, is_nonzero = 2 * dictionary.T @ (latent - dictionary @ code), code != 0
  np.testing.assert_allclose(
    gradient[is_nonzero], weight * np.sign(code[is_nonzero]), atol=5e-3
  )
  assert (np.abs(gradient[~is_nonzero]) <= weight + 5e-3).all()
  assert code[5] == 0


def test_penalties_have_their_closed_form_values():
  matrix = np.float32(np.random.default_rng(0).normal(size=(3, 5)))
  assert compute_nuclear_norm(matrix) == pytest.approx(np.linalg.norm(matrix, "nuc"))
  assert not jax.grad(compute_nuclear_norm)(jnp.zeros((3, 5))).any()
  rank_one = jnp.outer(matrix[:, 0], matrix[0])
  assert np.isfinite(jax.grad(compute_nuclear_norm)(rank_one)).all()
  assert compute_orthogonality_error(2 * jnp.eye(5, 3)) == 27


compute_value_and_gradient = jax.jit(jax.value_and_grad(compute_nuclear_norm))


@pytest.mark.parametrize("shape", [(3, 5), (8, 4), (1, 5)])
@given(
  seed=st.integers(0, 2**31), exponent=st.integers(-25, 15), rank=st.integers(1, 4)
)
def test_nuclear_norm_and_its_gradient_match_the_svd(shape, seed, exponent, rank):
  rng, rank = np.random.default_rng(seed), min(rank, *shape)
  left, right = (stats.ortho_group.rvs(n, random_state=rng)[:, :rank] for n in shape)
  singular_values = 10 ** (exponent + rng.uniform(-2.5, 0, rank))
  matrix = np.float32(left * singular_values @ right.T)
  value, gradient = map(np.float64, compute_value_and_gradient(matrix))
  np.testing.assert_allclose(value, singular_values.sum(), rtol=1e-5)
  # The subgradients are U Vt + W, with W orthogonal to U and V and of norm at most 1.
  np.testing.assert_allclose(gradient @ right, left, atol=1e-4)
  np.testing.assert_allclose(gradient.T @ left, right, atol=1e-4)
  assert np.linalg.norm(gradient, 2) < 1 + 1e-5


def test_zero_columns_have_a_zero_gradient():
  matrix = np.float32([[3, 0, 0, 0, 0], [0, -2, 0, 0, 0], [0, 0, 0, 0, 0]])
  value, gradient = compute_value_and_gradient(matrix)
  assert value == pytest.approx(5)
  np.testing.assert_allclose(gradient, np.sign(matrix), atol=1e-6)
