"""PointMamba (Liang et al., 2024)."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.geometry import hilbert
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import (
  activations,
  dense,
  dropout,
  grouping,
  mlp,
  normalization,
  patch_embedding,
)
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.layers.state_space import StateSpace
from pcjax.models.network import ClassifierSettings, Network, Rate
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits

_CELL_SIZE = 0.02
_AXIS_ORDERS = ([0, 1, 2], [1, 0, 2])


class _Block(nnx.Module):
  def __init__(self, width: int, state_size: int, gain: float, rngs: nnx.Rngs) -> None:
    self.norm = normalization.LayerNorm(width)
    self.up = dense.build_linear(width, 4 * width, bias=False, rngs=rngs)
    self.scan = StateSpace(width, state_size, rngs=rngs)
    self.down = dense.build_linear(2 * width, width, bias=False, gain=gain, rngs=rngs)

  def __call__(self, x: Float[Array, "*batch t c"]) -> Float[Array, "*batch t c"]:
    return self.down(self.scan(*self.up.apply_halves(self.norm(x))))


class _OrderEmbedding(nnx.Module):
  """A scale and a shift that distinguish the tokens of one curve."""

  def __init__(self, width: int) -> None:
    self.scale = nnx.Param(jnp.ones(width))
    self.bias = nnx.Param(jnp.zeros(width))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointMambaSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    num_patches: The patch count of a cloud.
    patch_size: The point count of a patch.
    patch_width: The first width of the patch encoder.
    width: The width of a token.
    depth: The number of blocks.
    state_size: The state count of each channel of a scan.
    drop_path: The last block's stochastic depth rate. It rises linearly from 0.
  """

  num_patches: Count = 64
  patch_size: Count = 32
  patch_width: Count = 128
  width: Count = 384
  depth: Count = 12
  state_size: Count = 16
  drop_path: Rate = 0.1


class PointMamba(Network):
  """Mamba blocks over the patches, ordered along two concatenated Hilbert curves.

  The curves' depth is computed per cloud. The public code uses the batch's maximum.
  """

  architecture = "pointmamba"
  settings: PointMambaSettings

  def create_layers(self, settings: PointMambaSettings, rngs: nnx.Rngs) -> None:
    width, depth, state_size = settings.width, settings.depth, settings.state_size
    self.tokenizer = patch_embedding.Tokenizer(
      settings.patch_width, width, activations.gelu, rngs=rngs
    )
    self.orders = nnx.List([_OrderEmbedding(width) for _ in _AXIS_ORDERS])
    self.blocks = nnx.List(
      [_Block(width, state_size, depth**-0.5, rngs) for _ in range(depth)]
    )
    self.norm = normalization.LayerNorm(width)
    self.head = mlp.Head((width, 256, 256, settings.num_classes), 0.5, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    settings = self.settings
    patch_size = grouping.scale_group_size(settings.patch_size, self.point_fraction)
    centers, tokens, positions = self.tokenizer(
      points, settings.num_patches, patch_size, probe
    )
    cells = jnp.floor(centers / _CELL_SIZE).astype(jnp.int32)
    compute_order = jnp.vectorize(hilbert.compute_hilbert_order, signature="(g,d)->(g)")
    sequences = [
      grouping.gather_rows(
        tokens * order.scale[...] + order.bias[...] + positions,
        compute_order(cells[..., axes]),
      )
      for order, axes in zip(self.orders, _AXIS_ORDERS, strict=True)
    ]
    x = jnp.concatenate(sequences, -2)
    drop_paths = dropout.build_drop_paths(settings.drop_path, settings.depth, key)
    for block, drop_path in zip(self.blocks, drop_paths, strict=True):
      x += drop_path(block(x), 0)
    return self.head(self.norm(x).mean(-2), key, probe)
