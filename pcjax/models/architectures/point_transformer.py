"""Point Transformer (Zhao et al., 2021), in the form of qq456cvb/Point-Transformers."""

import dataclasses

from flax import nnx
from jaxtyping import Array, Float

from pcjax.errors import InputError
from pcjax.geometry import neighbors
from pcjax.kernels import chunking, gather
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import dense, grouping, mlp, pooling, set_abstraction
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import ClassifierSettings, Flag, Network, split_normals
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits, Cloud


class _VectorAttention(nnx.Module):
  """Attention over each point's neighbours, with a weight per channel."""

  def __init__(self, width: int, inner: int, *, rngs: nnx.Rngs) -> None:
    self.up = dense.build_linear(width, inner, rngs=rngs)
    self.query = dense.build_linear(inner, inner, bias=False, rngs=rngs)
    self.key = dense.build_linear(inner, inner, bias=False, rngs=rngs)
    self.value = dense.build_linear(inner, inner, bias=False, rngs=rngs)
    self.position = mlp.MLP((3, inner, inner), rngs=rngs)
    self.weigh = mlp.MLP((inner, inner, inner), rngs=rngs)
    self.down = dense.build_linear(inner, width, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, x: Float[Array, "*batch n c"], k: int
  ) -> Float[Array, "*batch n c"]:
    def attend_cloud(points: Cloud, x: Float[Array, "n c"]) -> Array:
      approximate = self.up.numerics.approximate
      members = neighbors.knn(
        points, points, min(k, len(points)), approximate=approximate
      )
      inner = self.up(x)
      keys, values, width = self.key(inner), self.value(inner), inner.shape[1]

      def attend_block(centers: Array, queries: Array, members: Array) -> Array:
        position = self.position(centers - gather.take_rows(points, members.T))
        scores = self.weigh(queries - gather.take_rows(keys, members.T) + position)
        member_values = gather.take_rows(values, members.T) + position
        return pooling.softmax_pool(scores * width**-0.5, member_values)

      tables = points, self.query(inner), members
      return x + self.down(
        chunking.map_cache_blocks(attend_block, members.shape[1] * width, *tables)
      )

    return chunking.map_clouds(attend_cloud, points, x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointTransformerSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The width on the input points. It doubles at each level.
    inner_width: The width inside every attention block.
    depth: The number of levels above the input.
    num_centers: The first level's point count. Each next level has a quarter as many.
    k: The neighbour count of each point.
    normals: 1 to take clouds [N, 6], with each point's normal after its position.
  """

  width: Count = 32
  inner_width: Count = 512
  depth: Count = 4
  num_centers: Count = 256
  k: Count = 16
  normals: Flag = 0

  def validate(self) -> None:
    if self.num_centers.bit_length() < 2 * self.depth - 1:
      raise InputError(
        f"num_centers={self.num_centers} is too few for depth={self.depth} levels."
      )


class PointTransformer(Network):
  """Vector attention at each level of a hierarchy of set abstractions."""

  architecture = "point_transformer"
  settings: PointTransformerSettings

  def create_layers(self, settings: PointTransformerSettings, rngs: nnx.Rngs) -> None:
    widths = [settings.width * 2**level for level in range(settings.depth + 1)]
    self.lift = mlp.MLP((3 + 3 * settings.normals, widths[0], widths[0]), rngs=rngs)
    self.pools = nnx.List(
      [set_abstraction.GroupPool((w // 2 + 3, w, w), rngs=rngs) for w in widths[1:]]
    )
    self.blocks = nnx.List(
      [_VectorAttention(w, settings.inner_width, rngs=rngs) for w in widths]
    )
    self.head = mlp.MLP((widths[-1], 256, 64, settings.num_classes), rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    inputs, (points, _) = points, split_normals(points, self.settings.normals)
    count = self.settings.num_centers
    k = grouping.scale_group_size(self.settings.k, self.point_fraction)
    approximate = self.blocks[0].up.numerics.approximate
    farthest = grouping.gather_rows(
      points, grouping.sample_farthest_points(points, count)
    )
    x = probe.record_early(self.blocks[0](points, self.lift(inputs), k))
    for level, pool in enumerate(self.pools):
      centers = farthest[..., : count // 4**level, :]
      members = grouping.query_knn(
        centers, points, min(k, x.shape[-2]), approximate=approximate
      )
      x = pool.pool_offsets(points, x, centers, members)
      points, k = centers, self.settings.k
      x = self.blocks[level + 1](points, x, k)
    return self.head.layers[-1](
      probe.record_embedding(self.head.apply_hidden_layers(x.mean(-2)))
    )
