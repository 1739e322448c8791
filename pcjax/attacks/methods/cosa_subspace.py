"""The linear algebra of CoSA's subspaces: sparse coding and low-rank penalties."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, ScalarLike

from pcjax.geometry.linalg import normalize

_MAX_SWEEPS = 2000
_MIN_SINGULAR_VALUE = 1e-5  # Relative to the Frobenius norm.
_TOLERANCE = 1e-6
# The optimal scale approaches sqrt(3), which maps a singular value of 1 to about 0
# and so loses its singular vectors to rounding.
_MAX_SCALE = 1.6


def solve_lasso(
  dictionary: Float[Array, "d m"], latent: Float[Array, " d"], weight: ScalarLike
) -> Float[Array, " m"]:
  """Minimizes |latent - dictionary @ code|^2 + weight |code|_1 coordinate-wise."""
  gram = jnp.matmul(dictionary.T, dictionary, precision="highest")
  correlations = jnp.matmul(latent, dictionary, precision="highest")

  def update_coordinate(index: Int[Array, ""], code: Float[Array, " m"]) -> Array:
    residual = correlations[index] - (gram[index] * code.at[index].set(0)).sum()
    thresholded = jnp.sign(residual) * jax.nn.relu(jnp.abs(residual) - weight / 2)
    return code.at[index].set(thresholded / jnp.maximum(gram[index, index], 1e-30))

  def run_sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    count, _, code = state
    return count + 1, code, jax.lax.fori_loop(0, len(code), update_coordinate, code)

  def should_continue(state: tuple[Array, Array, Array]) -> Array:
    count, previous_code, code = state
    return (count < _MAX_SWEEPS) & (previous_code != code).any()

  zeros = jnp.zeros_like(correlations)
  state = jnp.int32(0), zeros + 1, zeros
  return jax.lax.while_loop(should_continue, run_sweep, state)[2]


def compute_orthogonality_error(basis: Float[Array, "d r"]) -> Float[Array, ""]:
  """Returns the squared Frobenius distance from `basis.T @ basis` to the identity."""
  return ((basis.T @ basis - jnp.eye(basis.shape[1])) ** 2).sum()


def compute_nuclear_norm(matrix: Float[Array, "a b"]) -> Float[Array, ""]:
  """Returns the sum of the singular values, with a gradient of zero at zero.

  It is the inner product with the polar factor, which is also its gradient. This
  avoids an SVD, which is slow under `vmap` on a GPU.
  """
  return (_compute_polar_factor(jax.lax.stop_gradient(matrix)) * matrix).sum()


def _compute_polar_factor(matrix: Float[Array, "a b"]) -> Float[Array, "a b"]:
  """Returns `U @ Vt` of the thin SVD, by the scaled Newton-Schulz iteration.

  Singular values under 1e-5 of the Frobenius norm map into [0, 1] instead of to 1, so
  the result is a subgradient of the nuclear norm of a rank-deficient matrix too.
  """
  if matrix.shape[0] > matrix.shape[1]:
    return _compute_polar_factor(matrix.T).T

  def refine_factor(factor: Float[Array, "a b"], scale: Array) -> tuple[Array, None]:
    factor *= scale
    # Unlike `matmul`, these fuse, and keep full precision on every device.
    gram = (factor[:, None] * factor).sum(-1)
    return 1.5 * factor - 0.5 * (gram[..., None] * factor).sum(1), None

  scales = jnp.asarray(_compute_scales(), matrix.dtype)
  return jax.lax.scan(refine_factor, normalize(matrix), scales)[0]


def _compute_scales() -> Float[np.ndarray, " iterations"]:
  """Returns each iteration's scale, from a lower bound on the singular values."""
  scales, bound = [], _MIN_SINGULAR_VALUE
  while bound < 1 - _TOLERANCE:
    scales.append(scale := min((3 / (1 + bound + bound**2)) ** 0.5, _MAX_SCALE))
    bound = min(1.5 * value - 0.5 * value**3 for value in (scale * bound, scale))
  return np.array(scales)
