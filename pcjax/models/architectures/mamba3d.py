"""Mamba3D (Han et al., 2024)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pcjax.geometry import linalg
from pcjax.kernels import chunking, gather
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import (
  dense,
  dropout,
  grouping,
  mlp,
  normalization,
  patch_embedding,
  pooling,
)
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.layers.state_space import StateSpace
from pcjax.models.network import ClassifierSettings, Network, Rate
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits


class _LocalPool(nnx.Module):
  """Pools each patch's standardised differences from its neighbours."""

  def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
    self.scale = nnx.Param(jnp.ones(2 * width))
    self.bias = nnx.Param(jnp.zeros(2 * width))
    self.norm = normalization.LayerNorm(2 * width)
    self.down = dense.build_linear(2 * width, width, rngs=rngs)

  def __call__(
    self, x: Float[Array, "*batch g c"], members: grouping.Members
  ) -> Float[Array, "*batch g c"]:
    width = x.shape[-1]

    def pool_cloud(x: Float[Array, "g c"], members: Int[Array, "g k"]) -> Array:
      differences = gather.take_rows(x, members.T) - x
      deviation = (
        linalg.safe_norm(differences - differences.mean())
        / (differences.size - 1) ** 0.5
      )
      scaled = differences * (self.scale[:width] / (deviation + 1e-5))
      return pooling.softmax_pool(scaled, scaled)

    # The bias and the centre's half are equal for all neighbours, so need no pooling.
    halves = chunking.map_clouds(pool_cloud, x, members), x * self.scale[width:]
    pooled = jnp.concatenate(halves, -1) + self.bias[...]
    return jax.nn.silu(self.down(self.norm(pooled)))


class _Block(nnx.Module):
  def __init__(self, width: int, state_size: int, *, rngs: nnx.Rngs) -> None:
    self.local_norm = normalization.LayerNorm(width)
    self.local = _LocalPool(width, rngs=rngs)
    self.norm = normalization.LayerNorm(width)
    self.up = dense.build_linear(width, 4 * width, bias=False, rngs=rngs)
    self.scan = StateSpace(width, state_size, rngs=rngs)
    self.flipped_scan = StateSpace(width, state_size, rngs=rngs)
    self.down = dense.build_linear(2 * width, width, bias=False, rngs=rngs)

  def pool_locally(
    self, x: Float[Array, "*batch t c"], members: grouping.Members
  ) -> Float[Array, "*batch t c"]:
    class_token, tokens = jnp.split(self.local_norm(x), [1], -2)
    return jnp.concatenate([class_token, self.local(tokens, members)], -2)

  def scan_sequence(self, x: Float[Array, "*batch t c"]) -> Float[Array, "*batch t c"]:
    """Both scans run forwards in time: the second reverses the channels."""
    first, second = self.up.apply_halves(self.norm(x))
    flipped = self.flipped_scan(second[..., ::-1], first[..., ::-1])
    return self.down(self.scan(first, second) + flipped[..., ::-1])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba3DSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    num_patches: The patch count of a cloud.
    patch_size: The point count of a patch.
    patch_width: The first width of the patch encoder.
    k: The patch count of each local pool.
    width: The width of a token.
    depth: The number of blocks.
    state_size: The state count of each channel of a scan.
    drop_path: The last block's stochastic depth rate. It rises linearly from 0.
  """

  num_patches: Count = 128
  patch_size: Count = 32
  patch_width: Count = 128
  k: Count = 4
  width: Count = 384
  depth: Count = 12
  state_size: Count = 16
  drop_path: Rate = 0.2


class Mamba3D(Network):
  """Local pooling and two scans per block, over the patches in sampling order.

  The local pool's standard deviation and the final mean are computed per cloud. The
  public code takes the first from the whole batch, and the second from its first cloud.
  """

  architecture = "mamba3d"
  settings: Mamba3DSettings

  def create_layers(self, settings: Mamba3DSettings, rngs: nnx.Rngs) -> None:
    width, depth, state_size = settings.width, settings.depth, settings.state_size
    self.tokenizer = patch_embedding.Tokenizer(
      settings.patch_width, width, jax.nn.silu, rngs=rngs
    )
    self.class_token = nnx.Param(0.02 * jax.random.normal(rngs.params(), (width,)))
    self.class_position = nnx.Param(0.02 * jax.random.normal(rngs.params(), (width,)))
    self.blocks = nnx.List([_Block(width, state_size, rngs=rngs) for _ in range(depth)])
    self.norm = normalization.LayerNorm(width)
    self.head = mlp.Head((2 * width, 256, 256, settings.num_classes), 0.5, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    settings = self.settings
    patch_size = grouping.scale_group_size(settings.patch_size, self.point_fraction)
    centers, tokens, positions = self.tokenizer(
      points, settings.num_patches, patch_size, probe
    )
    approximate = self.head.out.numerics.approximate
    members = grouping.query_knn(centers, centers, settings.k, approximate=approximate)
    x = _prepend_token(self.class_token[...], tokens)
    positions = _prepend_token(self.class_position[...], positions)
    drop_paths = dropout.build_drop_paths(settings.drop_path, settings.depth, key)
    for block, drop_path in zip(self.blocks, drop_paths, strict=True):
      x += positions
      x += drop_path(block.pool_locally(x, members), 0)
      x += drop_path(block.scan_sequence(x), 1)
    x = self.norm(x)
    pooled = pooling.max_over_rows(x[..., 1:, :], approximate=approximate)
    pooled += x[..., 1:, :].mean(-2)
    return self.head(jnp.concatenate([x[..., 0, :], pooled], -1), key, probe)


def _prepend_token(row: Float[Array, " c"], rows: Float[Array, "*batch g c"]) -> Array:
  return jnp.concatenate([jnp.broadcast_to(row, rows[..., :1, :].shape), rows], -2)
