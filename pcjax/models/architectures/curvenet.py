"""CurveNet (Xiang et al., 2021)."""

import dataclasses
import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pcjax.kernels import chunking, gather
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import activations, grouping, pooling
from pcjax.models.layers.curves import CurveAggregation, CurveGrouping
from pcjax.models.layers.dense import Dense, build_linear
from pcjax.models.layers.dropout import TrainingKey, apply_dropout
from pcjax.models.network import ClassifierSettings, Network, Rate, build_minimum_rule
from pcjax.options import Count, NumberRule
from pcjax.types import BatchedCloud, BatchedLogits

# Each stage has `num_centers` points, divided by its stride.
_STAGE_STRIDES = (1, 1, 4, 16)
# Divided by the root of the centre count: 0.05, 0.1 and 0.2 at the published size.
_POOLING_RADIUS = 1.6


class _EdgeEncoding(Dense):
  """A normed linear map of each edge's [p_i, p_j, p_j - p_i]."""

  def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
    super().__init__(9, width, bias=False, rngs=rngs)

  def compute_terms(
    self, points: BatchedCloud, graph: Int[Array, "*batch n k"]
  ) -> tuple[Float[Array, "*batch n c"], Float[Array, "*batch n c"]]:
    """Returns the map as a term in the neighbour j and a term in the centre i."""
    on_center, on_neighbor, on_offset = jnp.split(self.kernel[...], 3)
    from_neighbor = self.numerics.matmul(points, on_neighbor + on_offset)
    from_center = self.numerics.matmul(points, on_center - on_offset)
    return grouping.normalize_terms(self, from_neighbor, from_center, graph)[0]


class _Block(nnx.Module):
  """A residual bottleneck: curves, if it has any, then a mean over the neighbours."""

  def __init__(
    self,
    widths: tuple[int, int, int],
    curve_shape: tuple[int, int] | None,
    *,
    rngs: nnx.Rngs,
  ) -> None:
    in_width, inner_width, out_width = widths
    dense = functools.partial(Dense, bias=False, rngs=rngs)
    self.down = dense(in_width, inner_width)
    self.grouping = nnx.data(
      CurveGrouping(inner_width, *curve_shape, rngs=rngs) if curve_shape else None
    )
    self.aggregation = nnx.data(
      CurveAggregation(inner_width, rngs=rngs) if curve_shape else None
    )
    self.position = _EdgeEncoding(inner_width, rngs=rngs)
    self.edge = dense(inner_width, inner_width)
    self.up = dense(inner_width, out_width)
    self.shortcut = nnx.data(
      None if in_width == out_width else dense(in_width, out_width)
    )

  def __call__(
    self,
    points: BatchedCloud,
    features: Float[Array, "*batch n a"],
    graph: Int[Array, "*batch n k_plus_1"],
    k: int,
  ) -> Float[Array, "*batch n b"]:
    """`graph` starts with each point itself, which the curves exclude."""
    x = activations.leaky_relu(self.down(features))
    if self.grouping is not None and self.aggregation is not None:
      x = self.aggregation(x, self.grouping(x, graph[..., 1:]))
    x = self.up(self._average_edges(points, x, graph[..., :k]))
    shortcut = features if self.shortcut is None else self.shortcut(features)
    return activations.leaky_relu(x + shortcut)

  def _average_edges(
    self,
    points: BatchedCloud,
    x: Float[Array, "*batch n c"],
    graph: Int[Array, "*batch n k"],
  ) -> Float[Array, "*batch n c"]:
    """Returns the mean over neighbours j of `edge(x_j - x_i + position(i, j))`."""
    from_neighbor, from_center = self.position.compute_terms(points, graph)
    terms = from_neighbor + x, from_center - x, graph
    affine = self.edge.fold_batch_statistics(
      activations.leaky_relu(grouping.sample_edges(*terms))
    )

    def average_cloud(from_neighbor: Array, from_center: Array, graph: Array) -> Array:
      def average_block(from_center: Array, graph: Array) -> Array:
        edges = gather.take_rows(from_neighbor, graph.T) + from_center
        return activations.leaky_relu(affine(activations.leaky_relu(edges))).mean(0)

      width = graph.shape[1] * from_center.shape[1]
      return chunking.map_cache_blocks(average_block, width, from_center, graph)

    return chunking.map_clouds(average_cloud, *terms)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurveNetSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The width of the first layer. Each stage doubles it.
    max_width: The upper bound on a stage's width.
    embedding_width: The width of the globally pooled layer.
    depth: The number of blocks in each stage.
    num_centers: The point count of the first two stages. A cloud of another size is
      resampled to it. The third stage has a quarter, and the fourth a sixteenth.
    k: The neighbour count of each point.
    curve_stages: The number of stages, from the first, whose blocks have curves.
    num_curves: The number of curves in each of those blocks.
    curve_length: The number of steps of each curve.
    dropout: The rate in the head.
  """

  width: Annotated[int, build_minimum_rule(4)] = 32
  max_width: Annotated[int, build_minimum_rule(8)] = 512
  embedding_width: Annotated[int, build_minimum_rule(2)] = 1024
  depth: Count = 2
  num_centers: Count = 1024
  k: Count = 20
  curve_stages: Annotated[int, NumberRule("1 or 2", 1, 2, integer=True)] = 2
  num_curves: Count = 100
  curve_length: Count = 5
  dropout: Rate = 0.5

  def validate(self) -> None:
    minimum = max(_STAGE_STRIDES[-1], self.k + 1, self.num_curves)
    self.require_minimum("num_centers", minimum)


class CurveNet(Network):
  """An edge convolution, four stages of residual blocks, and max and mean pooling."""

  architecture = "curvenet"
  settings: CurveNetSettings

  def create_layers(self, settings: CurveNetSettings, rngs: nnx.Rngs) -> None:
    width, embedding_width = settings.width, settings.embedding_width
    curve_shape = settings.num_curves, settings.curve_length
    self.stem = _EdgeEncoding(width, rngs=rngs)
    self.stages: nnx.List[nnx.List[_Block]] = nnx.List([])
    for stage in range(len(_STAGE_STRIDES)):
      out_width = min(2 * width, settings.max_width)
      curves = curve_shape if stage < settings.curve_stages else None
      widths = [(width, width // 2, out_width)]
      widths += [(out_width, out_width // 4, out_width)] * (settings.depth - 1)
      self.stages.append(nnx.List([_Block(w, curves, rngs=rngs) for w in widths]))
      width = out_width
    dense = functools.partial(Dense, bias=False, rngs=rngs)
    self.embed = dense(width, embedding_width)
    self.hidden = dense(2 * embedding_width, embedding_width // 2)
    self.out = build_linear(embedding_width // 2, settings.num_classes, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    settings, approximate = self.settings, self.stem.numerics.approximate
    num_centers = grouping.scale_center_count(settings.num_centers, self.point_fraction)
    num_centers = max(num_centers, settings.num_curves)
    k = grouping.scale_group_size(settings.k, num_centers / settings.num_centers)
    stem_k = grouping.scale_group_size(settings.k, self.point_fraction)
    is_resampled = points.shape[-2] != num_centers
    # Without resampling, the first two stages use the stem's graph.
    graph_k = stem_k if is_resampled else k + 1
    graph = _build_graph(points, graph_k, approximate=approximate)
    stem_graph = graph[..., :stem_k]
    from_neighbor, from_center = self.stem.compute_terms(points, stem_graph)
    x = (
      grouping.pool_members(from_neighbor, stem_graph, approximate=approximate)
      + from_center
    )
    x = probe.record_early(activations.leaky_relu(x))

    is_farthest_first = False
    for stage, stride in enumerate(_STAGE_STRIDES):
      count = num_centers // stride
      if points.shape[-2] != count:
        centers = points if is_farthest_first else _sample_centers(points, count)
        centers, is_farthest_first = centers[..., :count, :], True
        members = grouping.query_ball(centers, points, _POOLING_RADIUS / count**0.5, k)
        points, x = centers, grouping.pool_members(x, members, approximate=approximate)
        graph_k = min(k + (stage < settings.curve_stages), count)
        graph = _build_graph(points, graph_k, approximate=approximate)
      for block in self.stages[stage]:
        x = block(points, x, graph, k)

    x = jax.nn.relu(self.embed(x))
    x = jnp.concatenate(
      [pooling.max_over_rows(x, approximate=approximate), x.mean(-2)], -1
    )
    x = apply_dropout(jax.nn.relu(self.hidden(x)), settings.dropout, key)
    return self.out(probe.record_embedding(x))


def _build_graph(
  points: BatchedCloud, k: int, *, approximate: bool
) -> Int[Array, "*batch n k"]:
  """Returns each point's `k` nearest points, starting with itself."""
  # Without the barrier, slices of the graph make XLA compile `top_k` to a full sort.
  return jax.lax.optimization_barrier(
    grouping.query_knn(points, points, k, approximate=approximate)
  )


def _sample_centers(points: BatchedCloud, count: int) -> Float[Array, "*batch count 3"]:
  """Returns farthest points. Beyond n, point 0 repeats, as in the public code."""
  indices = grouping.sample_farthest_points(points, min(count, points.shape[-2]))
  padding = [(0, 0)] * (indices.ndim - 1) + [(0, count - indices.shape[-1])]
  return grouping.gather_rows(points, jnp.pad(indices, padding))
