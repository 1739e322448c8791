"""Layer normalisation and batch normalisation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

Moments = tuple[Float[Array, " c"], Float[Array, " c"]]
ScaleAndShift = tuple[Float[Array, " c"], Float[Array, " c"]]


class LayerNorm(nnx.Module):
  """Layer norm with PyTorch's epsilon."""

  def __init__(self, width: int) -> None:
    self.scale = nnx.Param(jnp.ones(width))
    self.bias = nnx.Param(jnp.zeros(width))

  def __call__(self, x: Float[Array, "*rows c"]) -> Float[Array, "*rows c"]:
    x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    return x * self.scale[...] + self.bias[...]


class BatchNorm(nnx.Module):
  """Batch norm with PyTorch's constants, as a scale and shift that can be folded."""

  momentum = 0.9
  epsilon = 1e-5

  def __init__(self, width: int) -> None:
    self.scale = nnx.Param(jnp.ones(width))
    self.bias = nnx.Param(jnp.zeros(width))
    self.mean = nnx.BatchStat(jnp.zeros(width))
    self.var = nnx.BatchStat(jnp.ones(width))
    self.use_running_average = False  # Switched by `train()` and `eval()`.
    self.device_axis: str | None = None  # Set while devices share a batch.

  def get_running_scale_and_shift(self) -> ScaleAndShift:
    """Returns the map of evaluation mode."""
    return self._compute_scale_and_shift(self.mean[...], self.var[...])

  def __call__(self, get_batch_moments: Callable[[], Moments]) -> ScaleAndShift:
    """Returns the map of the current mode. Only training computes batch moments."""
    if self.use_running_average:
      return self.get_running_scale_and_shift()
    mean, var = get_batch_moments()
    if self.device_axis is not None:
      mean, mean_square = jax.lax.pmean((mean, var + mean**2), self.device_axis)
      var = jnp.maximum(mean_square - mean**2, 0)
    for running, batch_value in ((self.mean, mean), (self.var, var)):
      difference = jax.lax.stop_gradient(batch_value) - running[...]
      running[...] += (1 - self.momentum) * difference
    return self._compute_scale_and_shift(mean, var)

  def _compute_scale_and_shift(self, mean: Array, var: Array) -> ScaleAndShift:
    scale = self.scale[...] * jax.lax.rsqrt(var + self.epsilon)
    return scale, self.bias[...] - mean * scale


def compute_moments(x: Float[Array, "*rows c"]) -> Moments:
  """Returns the mean and variance of each channel."""
  x = x.reshape(-1, x.shape[-1])
  mean = x.mean(0)
  return mean, jnp.maximum((x * x).mean(0) - mean**2, 0)
