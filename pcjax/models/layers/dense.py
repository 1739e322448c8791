"""Dense layers with a foldable batch norm. All accept any leading batch axes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.kernels import gather
from pcjax.kernels.chunking import map_clouds
from pcjax.kernels.pooling import argmax_product
from pcjax.models.layers.normalization import BatchNorm, Moments, compute_moments
from pcjax.models.numerics import Numerics

_MOMENT_SAMPLE_SIZE = 32  # Per cloud; most of the variance is between clouds.


class Affine(NamedTuple):
  """A `Dense` layer with its norm folded in, so that rows are independent."""

  kernel: Float[Array, "a b"]
  shift: Array | float
  numerics: Numerics

  def __call__(self, x: Float[Array, "*rows a"]) -> Float[Array, "*rows b"]:
    return self.numerics.matmul(x, self.kernel) + self.shift


class Dense(nnx.Module):
  """An affine map of the last axis, and the batch norm after it if there is one."""

  def __init__(
    self,
    in_width: int,
    out_width: int,
    *,
    norm: bool = True,
    bias: bool = True,
    gain: float = 1.0,
    rngs: nnx.Rngs,
  ) -> None:
    bound = gain * in_width**-0.5
    shape = (in_width, out_width)
    self.kernel = nnx.Param(bound * jax.random.uniform(rngs.params(), shape, minval=-1))
    self.bias = nnx.data(nnx.Param(jnp.zeros(out_width)) if bias else None)
    self.norm = nnx.data(BatchNorm(out_width) if norm else None)
    self.numerics = Numerics()

  def __call__(self, x: Float[Array, "*rows a"]) -> Float[Array, "*rows b"]:
    product = self.numerics.matmul(x, self.kernel[...])
    scale, shift = self.get_scale_and_shift(lambda: compute_moments(product))
    return product * scale + shift

  def apply_and_max_pool(
    self, x: Float[Array, "*batch n a"]
  ) -> Float[Array, "*batch b"]:
    """`self(x).max(-2)`, differentiated through each channel's argmax only."""
    scale, shift = self.get_scale_and_shift(
      lambda: _estimate_product_moments(x, self.kernel[...])
    )
    kernel = self.kernel[...] * scale

    def gather_argmax_rows(x: Float[Array, "n a"]) -> Float[Array, "b a"]:
      matmul, approximate = self.numerics.matmul_for_argmax, self.numerics.approximate
      return gather.take_rows(x, argmax_product(x, kernel, matmul, approximate))

    inputs = map_clouds(gather_argmax_rows, x)
    return (inputs * gather.transpose(kernel)).sum(-1) + shift

  def fold_batch_statistics(self, sample: Float[Array, "*rows a"]) -> Affine:
    """Returns the layer as one map. In training, `sample` gives the statistics."""
    kernel = self.kernel[...]
    scale, shift = self.get_scale_and_shift(
      lambda: compute_moments(self.numerics.matmul(sample, kernel))
    )
    return Affine(kernel * scale, shift, self.numerics)

  def compute_edge_terms(
    self, neighbors: Float[Array, "*batch n a"], centers: Float[Array, "*batch m a"]
  ) -> tuple[Float[Array, "*batch n b"], Float[Array, "*batch m b"]]:
    """Returns `[x_j - x_i, x_i] @ kernel`, as a term in j and a term in i."""
    on_difference, on_center = jnp.split(self.kernel[...], 2)
    return (
      self.numerics.matmul(neighbors, on_difference),
      self.numerics.matmul(centers, on_center - on_difference),
    )

  def apply_halves(self, x: Float[Array, "*rows a"]) -> list[Array]:
    """Returns both halves of `x @ kernel`, each contiguous in memory."""
    return [self.numerics.matmul(x, k) for k in jnp.split(self.kernel[...], 2, 1)]

  def get_bias(self) -> Float[Array, " b"]:
    """Returns the bias, or zeros."""
    return jnp.zeros_like(self.kernel[0]) if self.bias is None else self.bias[...]

  def fold_norm(self) -> None:
    """Merges the norm's running statistics into the weights, and removes it."""
    if self.norm is not None:
      scale, shift = self.norm.get_running_scale_and_shift()
      self.bias = nnx.Param(self.get_bias() * scale + shift)
      self.kernel = nnx.Param(self.kernel[...] * scale)
      self.norm = None

  def get_scale_and_shift(
    self, compute_product_moments: Callable[[], Moments]
  ) -> tuple[Array | float, Array | float]:
    """Returns the scale and shift that the bias and the norm apply to `x @ kernel`."""
    bias = 0.0 if self.bias is None else self.bias[...]
    if self.norm is None:
      return 1.0, bias

    def compute_biased_moments() -> Moments:
      mean, var = compute_product_moments()
      return mean + bias, var

    scale, shift = self.norm(compute_biased_moments)
    return scale, bias * scale + shift


build_linear = functools.partial(Dense, norm=False)


def build_stack(widths: Sequence[int], *, rngs: nnx.Rngs, **options: bool) -> nnx.List:
  """Returns a `Dense` layer between each width and the next."""
  pairs = itertools.pairwise(widths)
  return nnx.List([Dense(a, b, rngs=rngs, **options) for a, b in pairs])


def apply_with_relu(stack: Iterable[Dense], x: Float[Array, "*rows a"]) -> Array:
  """Applies the layers in order, with a ReLU after each."""
  for layer in stack:
    x = jax.nn.relu(layer(x))
  return x


def fold_stack(stack: Iterable[Dense], sample: Float[Array, "*rows a"]) -> list[Affine]:
  """Returns a ReLU stack's layers as affine maps, with statistics from `sample`."""
  affine_maps = []
  for layer in stack:
    affine_maps.append(layer.fold_batch_statistics(sample))
    sample = jax.nn.relu(affine_maps[-1](sample))
  return affine_maps


def _estimate_product_moments(
  x: Float[Array, "*batch n a"], kernel: Float[Array, "a b"]
) -> Moments:
  """Returns the moments of `x @ kernel`, from the covariance of the narrower `x`."""
  stride = max(1, x.shape[-2] // _MOMENT_SAMPLE_SIZE)
  x = x[..., ::stride, :].reshape(-1, x.shape[-1])
  mean = x.mean(0)
  covariance = gather.transpose(x - mean) @ (x - mean) / len(x)
  return mean @ kernel, jnp.maximum((covariance @ kernel * kernel).sum(0), 0)
