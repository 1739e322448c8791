"""Mamba's selective scan (Gu and Dao, 2023), which both Mamba networks use."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.models.layers import dense
from pcjax.runtime import hardware

_TAP_COUNT = 4
_STEP_RANGE = (1e-3, 1e-1)


def selective_scan(
  inputs: Float[Array, "*batch t c"],
  steps: Float[Array, "*batch t c"],
  rates: Float[Array, "c s"],
  input_maps: Float[Array, "*batch t s"],
  output_maps: Float[Array, "*batch t s"],
) -> Float[Array, "*batch t c"]:
  """y_t = C_t h_t, where h_t = exp(Δ_t A) h_{t-1} + Δ_t B_t u_t and h starts at 0."""
  # Channels are the last axis, which is the vectorised one.
  rates = jnp.expand_dims(rates.T, range(1, inputs.ndim - 1))

  @jax.checkpoint  # The backward pass then stores only the states.
  def advance_state(state: Array, operands: tuple[Array, ...]) -> tuple[Array, Array]:
    scaled_input, step, input_map, output_map = operands
    state = jnp.exp(step * rates) * state + scaled_input * input_map
    return state, (state * output_map).sum(0)

  by_channel = [jnp.moveaxis(x, -2, 0) for x in (inputs * steps, steps)]
  maps = input_maps, output_maps
  by_state = [jnp.moveaxis(x, (-2, -1), (0, 1))[..., None] for x in maps]
  initial_state = jnp.zeros_like(by_channel[0][0] * rates)
  operands, unroll = (*by_channel, *by_state), hardware.get_scan_unroll()
  _, outputs = jax.lax.scan(advance_state, initial_state, operands, unroll=unroll)
  return jnp.moveaxis(outputs, 0, -2)


class StateSpace(nnx.Module):
  """A causal convolution, the selective scan and a gate, on twice `width` channels."""

  def __init__(self, width: int, state_size: int, *, rngs: nnx.Rngs) -> None:
    inner_width, rank = 2 * width, -(-width // 16)
    taps = jax.random.uniform(rngs.params(), (inner_width, _TAP_COUNT), minval=-1)
    self.taps = nnx.Param(taps * _TAP_COUNT**-0.5)
    self.taps_bias = nnx.Param(jnp.zeros(inner_width))
    self.select = dense.build_linear(
      inner_width, rank + 2 * state_size, bias=False, rngs=rngs
    )
    self.step = dense.build_linear(rank, inner_width, rngs=rngs)
    low, high = _STEP_RANGE
    steps = low * (high / low) ** jax.random.uniform(rngs.params(), (inner_width,))
    self.step.bias = nnx.Param(jnp.log(jnp.expm1(steps)))  # The inverse of softplus.
    self.log_rates = nnx.Param(jnp.log(jnp.ones((inner_width, state_size)).cumsum(1)))
    self.skip = nnx.Param(jnp.ones(inner_width))

  def __call__(
    self, x: Float[Array, "*batch t c"], gate: Float[Array, "*batch t c"]
  ) -> Float[Array, "*batch t c"]:
    length, state_size = x.shape[-2], self.log_rates.shape[1]
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(_TAP_COUNT - 1, 0), (0, 0)])
    delayed = (
      tap * padded[..., start : start + length, :]
      for start, tap in enumerate(self.taps[...].T)
    )
    x = jax.nn.silu(sum(delayed, self.taps_bias[...]))
    rank = self.step.kernel.shape[0]
    low_rank, *maps = jnp.split(self.select(x), [rank, rank + state_size], -1)
    steps = jax.nn.softplus(self.step(low_rank))
    rates = -jnp.exp(self.log_rates[...])
    scanned = selective_scan(x, steps, rates, *maps)
    return (scanned + self.skip[...] * x) * jax.nn.silu(gate)
