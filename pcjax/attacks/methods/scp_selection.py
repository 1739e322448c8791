"""SCP's point selection: a subset on which the loss is jointly convex."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike

from pcjax.attacks import losses
from pcjax.attacks.criteria import Goal
from pcjax.models.classifier import Classifier
from pcjax.runtime import compat
from pcjax.runtime.sharding import mark_varying_like
from pcjax.types import Cloud, Logits

Selection = Literal["hessian", "gauss_newton", "gradient", "random", "literal"]
_ArrayFunction = Callable[[Array], Array]

_HIGHEST = jax.lax.Precision.HIGHEST
_POINTS_PER_PASS = 32
_MAX_TANGENT_POINTS = 8192  # Tangents times points per chunk, which bounds the memory.


def choose_points(
  model: Classifier,
  goal: Goal,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  candidates: int,
  limit: int,
  selection: Selection,
  tolerance: ScalarLike,
  among: Int[Array, " m"] | None = None,
) -> tuple[Int[Array, " n"], Int[Array, ""]]:
  """Returns a ranking of all point indices, and the number of accepted points.

  The accepted points, at most `limit`, come first, and each part is ordered by gradient
  norm. The indices `among` rank before all others. The other options are `scp`'s.
  """

  def compute_logits(cloud: Cloud) -> Logits:
    return model.exact(cloud, key)

  class_index = jnp.asarray(goal.class_index)
  clean_odds = losses.compute_log_odds(compute_logits(points), class_index)
  # Dividing by the other classes' probability prevents underflow at high confidence.
  log_scale = 0.0 if selection == "literal" else jax.nn.softplus(-clean_odds)

  def compute_cross_entropy(logits: Logits) -> Float[Array, ""]:
    return _scale_softplus(losses.compute_log_odds(logits, class_index), log_scale)

  def compute_loss(cloud: Cloud) -> Float[Array, ""]:
    return compute_cross_entropy(compute_logits(cloud))

  if selection == "random":
    scores = jax.random.uniform(key, (len(points),))
  else:
    scores = jnp.linalg.norm(jax.grad(compute_loss)(points), axis=-1)
  if among is not None:
    scores = jnp.full_like(scores, -1).at[among].set(scores[among])
  ranking = jnp.argsort(-scores)
  if selection in ("gradient", "random"):
    return ranking, jnp.int32(min(limit, len(points)))
  indices = ranking[:candidates]
  limit = min(limit, len(indices))

  def select_subset(hessian: Array, tested_count: ScalarLike) -> Bool[Array, " m"]:
    if selection == "literal":
      hessian = -hessian
    else:
      hessian /= jnp.maximum(jnp.abs(hessian).max(), 1e-30)
    return select_positive_definite_subset(hessian, tolerance, limit, tested_count)

  def is_sufficient(hessian: Array, tested_count: Array) -> Bool[Array, ""]:
    return select_subset(hessian, tested_count).sum() == limit

  allows_hessian = selection != "gauss_newton" and model.twice_differentiable
  if allows_hessian and has_curvature(compute_logits, points):
    hessian = compute_hessian_block(compute_loss, points, indices, is_sufficient)
  else:
    hessian = compute_gauss_newton_block(
      compute_logits, compute_cross_entropy, points, indices
    )
  is_accepted = select_subset(hessian, len(indices))
  accepted_first = indices[jnp.argsort(~is_accepted)]
  return ranking.at[: len(indices)].set(accepted_first), is_accepted.sum()


def _scale_softplus(x: Float[Array, ""], log_scale: ScalarLike) -> Float[Array, ""]:
  """Returns `softplus(x) * exp(log_scale)`, even if a factor is outside float32."""
  is_tiny = x < -20
  product = jax.nn.softplus(x) * jnp.exp(jnp.where(is_tiny, 0, log_scale))
  return jnp.where(is_tiny, jnp.exp(jnp.where(is_tiny, x + log_scale, 0)), product)


def _restrict_function(
  function: _ArrayFunction, points: Cloud, indices: Int[Array, " m"]
) -> _ArrayFunction:
  """Returns `function` of the flattened displacements of the points at `indices`."""
  return lambda offsets: function(points.at[indices].add(offsets.reshape(-1, 3)))


def _build_matrix(linear_map: _ArrayFunction, size: int, points: Cloud) -> Array:
  """Returns the matrix of `linear_map`, from a few basis vectors at a time."""
  chunk_size = max(1, _MAX_TANGENT_POINTS // len(points))
  basis = jnp.eye(size + -size % chunk_size, size, dtype=points.dtype)
  basis = mark_varying_like(points, basis)
  return jax.lax.map(linear_map, basis, batch_size=chunk_size)[:size]


def compute_hessian_block(
  loss: _ArrayFunction,
  points: Cloud,
  indices: Int[Array, " m"],
  is_sufficient: Callable[[Array, Array], Bool[Array, ""]] | None = None,
) -> Float[Array, "3*m 3*m"]:
  """Returns `jax.hessian` of `loss` in the coordinates of the points at `indices`.

  It is the same forward-over-reverse product, but in chunks: all 768 columns at
  once would take over 10 GB for DGCNN. It adds 32 points at a time, and stops once
  `is_sufficient(hessian, point_count)`. Only those points' block is then valid.
  """
  zeros = jnp.zeros_like(points[indices]).reshape(-1)
  gradient_fn = jax.grad(_restrict_function(loss, points, indices))
  multiply_by_hessian, size = jax.linearize(gradient_fn, zeros)[1], len(zeros)
  row_count = min(3 * _POINTS_PER_PASS, size)

  def add_rows(state: tuple[Array, Array]) -> tuple[Array, Array]:
    start = jnp.minimum(state[0], size - row_count)

    def compute_row(unit_vector: Array) -> Array:
      padded = jnp.pad(unit_vector, (0, size - row_count))
      return multiply_by_hessian(jnp.roll(padded, start))

    rows = _build_matrix(compute_row, row_count, points)
    return start + row_count, jax.lax.dynamic_update_slice_in_dim(
      state[1], rows, start, 0
    )

  def should_continue(state: tuple[Array, Array]) -> Bool[Array, ""]:
    end, hessian = state
    if is_sufficient is None or row_count == size:
      return end < size
    return (end < size) & ~is_sufficient((hessian + hessian.T) / 2, end // 3)

  state = jnp.int32(0), jnp.zeros((size, size), points.dtype)
  state = mark_varying_like((points, indices), state)
  hessian = jax.lax.while_loop(should_continue, add_rows, state)[1]
  return (hessian + hessian.T) / 2


def has_curvature(compute_logits: _ArrayFunction, points: Cloud) -> bool:
  """Whether the logits' second derivatives may be nonzero, according to the jaxpr.

  A network of affine maps, ReLUs and maxima has none, and so its Hessian equals the
  far cheaper Gauss-Newton matrix.
  """
  gradient_fn = jax.grad(lambda cloud: compute_logits(cloud).sum())
  trace_hvp = jax.make_jaxpr(lambda v: jax.jvp(gradient_fn, (points,), (v,))[1])
  [depends_on_tangent] = compat.is_input_used(trace_hvp(points))
  return depends_on_tangent


def compute_gauss_newton_block(
  compute_logits: _ArrayFunction,
  compute_loss: Callable[[Logits], Float[Array, ""]],
  points: Cloud,
  indices: Int[Array, " m"],
) -> Float[Array, "3*m 3*m"]:
  """Returns the Hessian without the network's curvature, from one VJP per class."""
  zeros = jnp.zeros_like(points[indices]).reshape(-1)
  logits, vjp_fn = jax.vjp(_restrict_function(compute_logits, points, indices), zeros)
  jacobian = _build_matrix(
    lambda cotangent: vjp_fn(cotangent.astype(logits.dtype))[0], len(logits), points
  )
  curvature = jax.hessian(compute_loss)(logits)
  return jnp.linalg.multi_dot([jacobian.T, curvature, jacobian], precision=_HIGHEST)


class _Elimination(NamedTuple):
  """A block Cholesky factorization, pivoted on the points accepted so far."""

  factor: Float[Array, "3*m 3*m"]
  complements: Float[Array, "m 3 3"]  # Each candidate's Schur complement.
  accepted: Bool[Array, " m"]
  eligible: Bool[Array, " m"]


def select_positive_definite_subset(
  hessian: Float[Array, "3*m 3*m"],
  tolerance: ScalarLike,
  limit: int,
  tested_count: ScalarLike = jnp.inf,
) -> Bool[Array, " m"]:
  """Accepts, in order, each point that keeps the accepted block positive definite.

  A point's Schur surplus is the minimum eigenvalue of C - B' inv(A) B, where A is the
  accepted block, C the point's own and B their coupling. Surpluses only decrease as A
  grows, so repeatedly taking the first positive one equals a single pass in order.

  Args:
    hessian: The candidates' Hessian, with three rows per point.
    tolerance: Added to the diagonal, so that marginal points pass.
    limit: The maximum number of accepted points.
    tested_count: Only this many leading candidates are tested.
  """
  count = len(hessian) // 3
  shifted = hessian + tolerance * jnp.eye(3 * count, dtype=hessian.dtype)
  indices = jnp.arange(count)

  def has_surplus(complements: Float[Array, "m 3 3"]) -> Bool[Array, " m"]:
    return jax.vmap(jnp.linalg.eigvalsh)(complements)[:, 0] > 0

  def accept_point(state: _Elimination) -> _Elimination:
    index = state.eligible.argmax()
    coordinates = 3 * index + jnp.arange(3)
    product = jnp.matmul(state.factor, state.factor[coordinates].T, precision=_HIGHEST)
    pivot = jnp.linalg.cholesky(state.complements[index])
    coupling = shifted[:, coordinates] - product
    columns = jax.scipy.linalg.solve_triangular(pivot, coupling.T, lower=True).T
    blocks = columns.reshape(count, 3, 3)
    complements = state.complements - jnp.matmul(blocks, blocks.mT, precision=_HIGHEST)
    return _Elimination(
      factor=state.factor.at[:, 3 * state.accepted.sum() + jnp.arange(3)].set(columns),
      complements=complements,
      accepted=state.accepted.at[index].set(True),
      eligible=state.eligible & (indices > index) & has_surplus(complements),
    )

  diagonal_blocks = shifted.reshape(count, 3, count, 3)[indices, :, indices]
  eligible = has_surplus(diagonal_blocks) & (indices < tested_count)
  factor = jnp.zeros_like(shifted[:, : 3 * limit])
  return jax.lax.while_loop(
    lambda state: state.eligible.any() & (state.accepted.sum() < limit),
    accept_point,
    _Elimination(factor, diagonal_blocks, jnp.zeros_like(eligible), eligible),
  ).accepted
