"""PCT, the Point Cloud Transformer (Guo et al., 2021)."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.kernels import chunking
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import activations, dense, grouping, mlp, set_abstraction
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import ClassifierSettings, Network, Rate
from pcjax.models.numerics import exact_matmul
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits


class _OffsetAttention(nnx.Module):
  """Self-attention with keys equal to queries. The residual is input minus output."""

  def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
    self.query = dense.build_linear(width, width // 4, bias=False, rngs=rngs)
    self.value = dense.build_linear(width, width, rngs=rngs)
    self.offset = dense.Dense(width, width, rngs=rngs)

  def __call__(self, x: Float[Array, "*batch m c"]) -> Float[Array, "*batch m c"]:
    def attend_cloud(query: Float[Array, "m a"], value: Float[Array, "m c"]) -> Array:
      # The energies are symmetric, so this is the transpose of the paper's softmax.
      weights = jax.nn.softmax(exact_matmul(query, query.T), axis=0)
      total = 1e-9 + weights.sum(1, keepdims=True)
      return exact_matmul(weights, value) / total

    attended = chunking.map_clouds(attend_cloud, self.query(x), self.value(x))
    return x + jax.nn.relu(self.offset(x - attended))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PCTSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The width of the first layer. The other widths are multiples of it.
    num_centers: The centre count of the first embedding. The second has half as many.
    k: The neighbour count of each centre.
    dropout: The rate in the head.
  """

  width: Count = 64
  num_centers: Count = 512
  k: Count = 32
  dropout: Rate = 0.5

  def validate(self) -> None:
    self.require_minimum("num_centers", max(self.k, 2))


class PCT(Network):
  """Two neighbour embeddings, then four layers of offset attention."""

  architecture = "pct"
  settings: PCTSettings

  def create_layers(self, settings: PCTSettings, rngs: nnx.Rngs) -> None:
    w = settings.width
    self.lift = dense.build_stack((3, w, w), bias=False, rngs=rngs)
    self.fine = set_abstraction.GroupPool((2 * w,) * 3, bias=False, rngs=rngs)
    self.coarse = set_abstraction.GroupPool((4 * w,) * 3, bias=False, rngs=rngs)
    self.embed = dense.build_stack((4 * w,) * 3, bias=False, rngs=rngs)
    self.attention = nnx.List([_OffsetAttention(4 * w, rngs=rngs) for _ in range(4)])
    self.fuse = dense.Dense(20 * w, 16 * w, bias=False, rngs=rngs)
    self.head = mlp.Head(
      (16 * w, 8 * w, 4 * w, settings.num_classes),
      settings.dropout,
      activation=activations.leaky_relu,
      first_bias=False,
      rngs=rngs,
    )

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    count, k = self.settings.num_centers, self.settings.k
    first_k = grouping.scale_group_size(k, self.point_fraction)
    approximate = self.fuse.numerics.approximate
    x = probe.record_early(dense.apply_with_relu(self.lift, points))
    indices = grouping.sample_farthest_points(points, count, skip_origin=True)
    fine = grouping.gather_rows(points, indices)
    members = grouping.query_knn(fine, points, first_k, approximate=approximate)
    x = self.fine.pool_differences(x, grouping.gather_rows(x, indices), members)
    coarse = fine[..., : count // 2, :]
    members = grouping.query_knn(coarse, fine, k, approximate=approximate)
    x = local = self.coarse.pool_differences(x, x[..., : count // 2, :], members)

    x = dense.apply_with_relu(self.embed, x)
    layer_outputs = []
    for attention in self.attention:
      x = attention(x)
      layer_outputs.append(x)
    x = self.fuse.apply_and_max_pool(jnp.concatenate([*layer_outputs, local], -1))
    return self.head(activations.leaky_relu(x), key, probe)
