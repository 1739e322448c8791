"""Point-MAE's patch tokens: a small PointNet over the neighbours of each centre."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.kernels import argmax, chunking
from pcjax.models.intermediates import Probe
from pcjax.models.layers import dense, grouping, mlp
from pcjax.models.numerics import exact_matmul
from pcjax.types import BatchedCloud

_SAMPLE_STRIDE = 16  # Between the patches that the batch statistics come from.


class PatchEncoder(nnx.Module):
  """One token per patch. In Point-MAE, `hidden_width` is 128 and `width` 384."""

  def __init__(self, hidden_width: int, width: int, *, rngs: nnx.Rngs) -> None:
    self.lift = dense.Dense(3, hidden_width, rngs=rngs)
    self.local = dense.build_linear(hidden_width, 2 * hidden_width, rngs=rngs)
    self.mix = dense.Dense(4 * hidden_width, 4 * hidden_width, rngs=rngs)
    self.token = dense.build_linear(4 * hidden_width, width, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, centers: Float[Array, "*batch g 3"], size: int
  ) -> Float[Array, "*batch g width"]:
    """Encodes the offsets from each centre to its `size` nearest points."""
    matmul, approximate = self.lift.numerics.matmul, self.lift.numerics.approximate
    members = grouping.query_knn(centers, points, size, approximate=approximate)
    patches = grouping.gather_rows(points, members) - centers[..., None, :]

    sample = patches[..., ::-_SAMPLE_STRIDE, :, :]
    lift = self.lift.fold_batch_statistics(sample)
    sample = self.local(jax.nn.relu(lift(sample)))
    pooled = jnp.broadcast_to(sample.max(-2, keepdims=True), sample.shape)
    mix = self.mix.fold_batch_statistics(jnp.concatenate([pooled, sample], -1))

    # No activation separates `local` and `mix`, so they merge into a narrower product.
    on_pooled, on_local = jnp.split(mix.kernel, 2)
    on_lifted = exact_matmul(self.local.kernel[...], on_local)
    shift = mix.shift + exact_matmul(self.local.get_bias(), on_pooled + on_local)

    def encode_block(patches: Float[Array, "g size*3"]) -> Float[Array, "g width"]:
      lifted = jax.nn.relu(lift(patches.reshape(-1, size, 3).swapaxes(0, 1)))
      pooled = argmax.max_rows(
        matmul(lifted, self.local.kernel[...]), approximate=approximate
      )
      mixed = matmul(lifted, on_lifted) + (matmul(pooled, on_pooled) + shift)
      tokens = matmul(jax.nn.relu(mixed), self.token.kernel[...])
      return argmax.max_rows(tokens, approximate=approximate)

    encode_cloud = functools.partial(
      chunking.map_cache_blocks, encode_block, size * len(self.token.kernel[...])
    )
    flat = patches.reshape(*patches.shape[:-2], -1)
    return chunking.map_clouds(encode_cloud, flat) + self.token.get_bias()


class Tokenizer(nnx.Module):
  """A cloud as a sequence: the centres, tokens and position embeddings of patches."""

  def __init__(
    self,
    hidden_width: int,
    width: int,
    activation: Callable[[Array], Array],
    *,
    rngs: nnx.Rngs,
  ) -> None:
    self.encoder = PatchEncoder(hidden_width, width, rngs=rngs)
    self.position = mlp.MLP((3, 128, width), activation, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, num_patches: int, patch_size: int, probe: Probe
  ) -> tuple[
    Float[Array, "*batch g 3"], Float[Array, "*batch g c"], Float[Array, "*batch g c"]
  ]:
    indices = grouping.sample_farthest_points(points, num_patches, skip_origin=True)
    centers = grouping.gather_rows(points, indices)
    tokens = probe.record_early(self.encoder(points, centers, patch_size))
    return centers, tokens, self.position(centers)
