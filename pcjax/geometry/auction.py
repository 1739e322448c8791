"""A nearly optimal one-to-one matching, by Bertsekas's auction, on the device."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, gather, pairwise
from pcjax.runtime.sharding import mark_varying_like

_BIDDER_COUNT = 16  # Per round. Most rounds have few, so more would be idle.
# Each phase's minimum bid increment, as a fraction of the clouds' variance. The final
# mean cost exceeds the optimum by at most the last one.
_MIN_INCREMENTS = (5e-2, 8e-3, 1.2e-3, 2e-4)
_MAX_BIDS = 400  # Per point and phase; no known input reaches this limit.


class _AuctionState(NamedTuple):
  round_count: Int[Array, ""]
  prices: Float[Array, " m"]
  owners: Int[Array, " m"]
  bidders: Int[Array, " bidders"]
  entered_count: Int[Array, ""]  # The number of rows that have started to bid.


def match_by_auction(
  a: Float[Array, "n 3"], b: Float[Array, "m 3"]
) -> Int[Array, " n"]:
  """A distinct index into `b` for each row of `a`, at nearly the least squared cost."""
  a, b = (jnp.nan_to_num(x, posinf=0, neginf=0) for x in lax.stop_gradient((a, b)))
  order = jnp.lexsort(a.T)  # So that the order of its rows decides no near-tie.
  a = a[order]
  scale = lax.rsqrt(a.var(0).sum() + ((b - a.mean(0)) ** 2).sum(1).mean() + 1e-30)
  a, b = ((x - a.mean(0)) * scale for x in (a, b))
  # Bidders beyond the rows of `a` have zero costs, and take the remaining rows of `b`.
  unassigned, slots = len(b), jnp.arange(min(_BIDDER_COUNT, len(b)), dtype=jnp.int32)
  indices = jnp.arange(len(b), dtype=jnp.int32)

  def run_round(min_increment: Float[Array, ""], state: _AuctionState) -> _AuctionState:
    round_count, prices, owners, bidders, entered_count = state
    points = gather.take_rows(a, jnp.minimum(bidders, len(a) - 1))
    costs = pairwise.compute_squared_distances(b, points) * (bidders < len(a))
    costs = lax.optimization_barrier(costs + prices[:, None])
    choices = argmax.argmax_rows(-costs, approximate=False)
    second_costs = jnp.where(indices[:, None] == choices, jnp.inf, costs).min(0)
    increments = jnp.where(
      bidders < unassigned, second_costs - costs.min(0) + min_increment, -1
    )
    outbids = (increments[:, None] > increments) | (
      (increments[:, None] == increments) & (slots[:, None] < slots)
    )
    wins = (bidders < unassigned) & ~((choices[:, None] == choices) & outbids).any(0)
    # A winner's slot goes to the owner that it displaced, or else to the next new row.
    displaced, assigned = owners[choices], jnp.where(wins, choices, unassigned)
    is_freed = wins & (displaced == unassigned)
    next_bidders = jnp.minimum(
      entered_count + is_freed.cumsum(dtype=jnp.int32) - 1, unassigned
    )
    return _AuctionState(
      round_count + 1,
      prices.at[assigned].add(increments, mode="drop"),
      owners.at[assigned].set(bidders, mode="drop"),
      jnp.where(is_freed, next_bidders, jnp.where(wins, displaced, bidders)),
      entered_count + is_freed.sum(dtype=jnp.int32),
    )

  def has_bidders(state: _AuctionState) -> Array:
    return (state.bidders < unassigned).any() & (
      state.round_count < _MAX_BIDS * unassigned
    )

  def run_phase(
    prices: Float[Array, " m"], min_increment: Float[Array, ""]
  ) -> tuple[Array, Array]:
    no_owners, entered_count = jnp.full_like(indices, unassigned), jnp.int32(len(slots))
    state = mark_varying_like(
      (a, b), _AuctionState(jnp.int32(0), prices, no_owners, slots, entered_count)
    )
    state = lax.while_loop(
      has_bidders, lambda state: run_round(min_increment, state), state
    )
    return state.prices - state.prices.min(), state.owners

  zero_prices = mark_varying_like(a, jnp.zeros_like(b[:, 0]))
  owners = lax.scan(run_phase, zero_prices, jnp.array(_MIN_INCREMENTS, b.dtype))[1][-1]
  return jnp.argsort(owners)[jnp.argsort(order)].astype(jnp.int32)
