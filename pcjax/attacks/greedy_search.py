"""Random search that keeps each change that lowers the margin: Square and SimBA."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, ScalarLike

from pcjax.attacks import constraints
from pcjax.attacks.queries import Proposal, Responses, Step, Strategy
from pcjax.types import Cloud, Clouds


class _State(NamedTuple):
  moves: Cloud  # The perturbation of lowest margin.
  margin: Float[Array, ""]
  merged_moves: Cloud  # `moves`, with the other improvements of the last batch.
  cursors: Int[Array, " b"]


# Maps the perturbation, a cursor per batch row and the step to a perturbation per row.
Mutation = Callable[[Cloud, Int[Array, " b"], Step], Clouds]
# Returns the next cursors, given which rows lowered the margin.
CursorUpdate = Callable[[Int[Array, " b"], Bool[Array, " b"]], Int[Array, " b"]]


def build_greedy_strategy(
  points: Cloud,
  mutate: Mutation,
  advance_cursors: CursorUpdate = lambda cursors, _: cursors,
) -> Strategy:
  """Returns a strategy that moves to the best candidate of each batch.

  If several candidates lower the margin, their union replaces the first row of the next
  batch. So a batch loses little against sequential queries, and the margin never rises.
  """

  def init_state(margin: Float[Array, ""], size: int) -> _State:
    moves = jnp.zeros_like(points)
    return _State(moves, margin, moves, jnp.zeros(size, jnp.int32))

  def propose_batch(state: _State, step: Step) -> Proposal:
    is_union = (jnp.arange(step.size) == 0) & (state.merged_moves != state.moves).any()
    candidates = mutate(state.moves, state.cursors, step)
    candidates = jnp.where(is_union[:, None, None], state.merged_moves, candidates)

    def update_state(responses: Responses) -> _State:
      # Otherwise one favorable draw of a randomized model would block all progress.
      margin = state.margin + responses.standard_error
      is_better = responses.margins < margin
      is_kept = is_better[:, None] & (candidates != state.moves).any(-1)
      sources = jnp.where(is_kept, responses.margins[:, None], jnp.inf).argmin(0)
      rows = candidates[sources, jnp.arange(len(points))]
      cursors = advance_cursors(state.cursors, is_better)
      return _State(
        jnp.where(is_better.any(), candidates[responses.margins.argmin()], state.moves),
        jnp.minimum(margin, responses.margins.min()),
        jnp.where(is_kept.any(0)[:, None], rows, state.moves),
        jnp.where(is_union, state.cursors, cursors),
      )

    return Proposal(points + candidates, update_state)

  return Strategy(init_state, propose_batch)


def build_direction_strategy(
  points: Cloud,
  indices: Int[Array, " d"],
  displacements: Float[Array, "d 3"],
  epsilon: ScalarLike | None,
  *,
  try_opposite: bool = True,
) -> Strategy:
  """Returns SimBA's search, which adds each of `displacements` to its point in turn.

  With `try_opposite`, a rejected displacement is then subtracted instead. Row i of a
  batch of b takes the directions i, i + b, ..., and repeats them after the last.
  """

  def mutate_points(moves: Cloud, cursors: Int[Array, " b"], step: Step) -> Clouds:
    rows = jnp.arange(step.size)
    directions = (cursors // 2 * step.size + rows) % len(indices)
    signs = jnp.where(cursors % 2, -1, 1)[:, None]
    moved = moves[indices[directions]] + signs * displacements[directions]
    moved = constraints.clip_moves(moved, epsilon).astype(moves.dtype)
    copies = jnp.broadcast_to(moves, (step.size, *moves.shape))
    return copies.at[rows, indices[directions]].set(moved)

  def advance_cursors(cursors: Int[Array, " b"], is_better: Bool[Array, " b"]) -> Any:
    # An odd cursor denotes the opposite of its direction.
    return jnp.where(is_better | (not try_opposite), cursors | 1, cursors) + 1

  return build_greedy_strategy(points, mutate_points, advance_cursors)


def resolve_max_queries(max_queries: int | None, direction_count: int) -> int:
  """Returns `max_queries`, or for None, enough for both signs of each direction."""
  return 2 * direction_count + 2 if max_queries is None else max_queries
