"""PointMLP (Ma et al., 2022), in its full and Elite sizes."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pcjax.kernels import argmax, chunking, gather
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import dense, grouping, mlp, pooling
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import (
  ClassifierSettings,
  Flag,
  Network,
  Rate,
  build_minimum_rule,
)
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits

_EPSILON = 1e-5
# Keeps the derivatives of the square root finite when all points coincide.
_MIN_VARIANCE = 1e-16
# Wider layers get no smaller blocks, since each block reads the whole kernel again.
_MAX_BLOCKING_WIDTH = 256


def _add_residual(
  first: dense.Dense | dense.Affine,
  second: dense.Dense | dense.Affine,
  x: Float[Array, "*rows c"],
) -> Float[Array, "*rows c"]:
  """Returns a residual block's output before its last ReLU."""
  return x + second(jax.nn.relu(first(x)))


class _ResidualBlock(nnx.Module):
  """Two normed layers with a skip connection."""

  def __init__(self, width: int, hidden_width: int, *, rngs: nnx.Rngs) -> None:
    self.first = dense.Dense(width, hidden_width, bias=False, rngs=rngs)
    self.second = dense.Dense(hidden_width, width, bias=False, rngs=rngs)

  def __call__(self, x: Float[Array, "*rows c"]) -> Float[Array, "*rows c"]:
    return jax.nn.relu(_add_residual(self.first, self.second, x))


def _fold_blocks(
  blocks: Sequence[_ResidualBlock], sample: Float[Array, "*rows c"]
) -> list[tuple[dense.Affine, dense.Affine]]:
  """Returns each block's affine maps, with batch statistics from `sample`."""
  affine_maps = []
  for block in blocks:
    first = block.first.fold_batch_statistics(sample)
    second = block.second.fold_batch_statistics(jax.nn.relu(first(sample)))
    sample = jax.nn.relu(_add_residual(first, second, sample))
    affine_maps.append((first, second))
  return affine_maps


def _compute_deviation(
  features: Float[Array, "n c"],
  center_features: Float[Array, "m c"],
  members: Int[Array, "m k"],
) -> Float[Array, ""]:
  """Returns the sample standard deviation of all entries of f_j - f_c in one cloud."""
  differences = gather.take_rows(features, members.T) - center_features
  count = differences.size
  square_sum = (differences**2).sum(0).sum() - differences.sum(0).sum() ** 2 / count
  return jnp.sqrt(jnp.maximum(square_sum / max(1, count - 1), _MIN_VARIANCE))


class _Stage(nnx.Module):
  """The geometric affine module, then residual blocks before and after max pooling."""

  def __init__(
    self, in_width: int, width: int, hidden_width: int, depth: int, *, rngs: nnx.Rngs
  ) -> None:
    self.affine_scale = nnx.Param(jnp.ones(in_width))
    self.affine_bias = nnx.Param(jnp.zeros(in_width))
    self.transfer = dense.Dense(2 * in_width, width, bias=False, rngs=rngs)
    self.pre_blocks, self.post_blocks = (
      nnx.List([_ResidualBlock(width, hidden_width, rngs=rngs) for _ in range(depth)])
      for _ in range(2)
    )

  def __call__(
    self,
    features: Float[Array, "*batch n a"],
    center_indices: Int[Array, "*batch m"],
    members: grouping.Members,
  ) -> Float[Array, "*batch m b"]:
    x = self._pool_groups(
      *self._compute_terms(features, center_indices, members), members
    )
    for block in self.post_blocks:
      x = block(x)
    return x

  def _compute_terms(
    self,
    features: Float[Array, "*batch n a"],
    center_indices: Int[Array, "*batch m"],
    members: grouping.Members,
  ) -> tuple[Float[Array, "*batch n b"], Float[Array, "*batch m b"]]:
    """Returns `transfer`'s product, as a term in member j and a term in centre c.

    Its input is [affine_scale * (f_j - f_c) / deviation + affine_bias, f_c].
    """
    on_difference, on_center = jnp.split(self.transfer.kernel[...], 2)
    matmul = self.transfer.numerics.matmul
    center_features = grouping.gather_rows(features, center_indices)
    deviation = chunking.map_clouds(
      _compute_deviation, features, center_features, members
    )
    scale = self.affine_scale[...] / (deviation[..., None, None] + _EPSILON)
    from_member = matmul(features * scale, on_difference)
    from_center = matmul(center_features, on_center)
    from_center += matmul(self.affine_bias[...], on_difference)
    return from_member, from_center - grouping.gather_rows(from_member, center_indices)

  def _pool_groups(
    self,
    from_member: Float[Array, "*batch n b"],
    from_center: Float[Array, "*batch m b"],
    members: grouping.Members,
  ) -> Float[Array, "*batch m b"]:
    """Returns each group's maximum, after `transfer`'s norm and `pre_blocks`."""
    terms, sample = grouping.normalize_terms(
      self.transfer, from_member, from_center, members
    )
    affine_maps = _fold_blocks(self.pre_blocks, sample)

    def pool_block(from_member: Array, from_center: Array, members: Array) -> Array:
      x = gather.take_rows(from_member, members.T) + from_center
      for first, second in affine_maps:
        x = _add_residual(first, second, jax.nn.relu(x))
      return argmax.max_rows(x, approximate=self.transfer.numerics.approximate)

    def pool_cloud(from_member: Array, from_center: Array, members: Array) -> Array:
      return chunking.map_cache_blocks(
        lambda *tables: pool_block(from_member, *tables),
        members.shape[1] * min(from_member.shape[1], _MAX_BLOCKING_WIDTH),
        from_center,
        members,
      )

    return jax.nn.relu(chunking.map_clouds(pool_cloud, *terms, members))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointMLPSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The embedding's width. Each stage doubles it, up to `max_width`.
    max_width: The upper bound on a stage's width.
    bottleneck_ratio: A residual block's width divided by its hidden width.
    stage1_depth: The first stage's block count, both before and after pooling.
    stage2_depth: The same for the second stage.
    stage3_depth: The same for the third stage.
    stage4_depth: The same for the fourth stage.
    head_width: The width of the head's first layer. The second has half of it.
    num_centers: The first stage's centre count. Each later stage has half as many.
    k: The neighbour count of each centre.
    skip_origin: 1 if farthest-point sampling skips points near the origin, as the
      public code's CUDA kernel does, or else 0.
    dropout: The rate in the head.
  """

  width: Count = 64
  max_width: Count = 1024
  bottleneck_ratio: Count = 1
  stage1_depth: Count = 2
  stage2_depth: Count = 2
  stage3_depth: Count = 2
  stage4_depth: Count = 2
  head_width: Annotated[int, build_minimum_rule(2)] = 512
  num_centers: Count = 512
  k: Count = 24
  skip_origin: Flag = 1
  dropout: Rate = 0.5

  def validate(self) -> None:
    # The last stage groups a quarter of the centres.
    self.require_minimum("num_centers", max(8, 4 * self.k))
    self.require_minimum("width", -(-self.bottleneck_ratio // 2))
    self.require_minimum("max_width", self.bottleneck_ratio)


class PointMLP(Network):
  """Four stages of residual MLPs over groups of nearest neighbours."""

  architecture = "pointmlp"
  settings: PointMLPSettings

  def create_layers(self, settings: PointMLPSettings, rngs: nnx.Rngs) -> None:
    width, head_width = settings.width, settings.head_width
    self.embed = dense.Dense(3, width, bias=False, rngs=rngs)
    self.stages: nnx.List[_Stage] = nnx.List([])
    for number in range(1, 5):
      depth = getattr(settings, f"stage{number}_depth")
      in_width, width = width, min(2 * width, settings.max_width)
      hidden_width = width // settings.bottleneck_ratio
      self.stages.append(_Stage(in_width, width, hidden_width, depth, rngs=rngs))
    head_widths = width, head_width, head_width // 2, settings.num_classes
    self.head = mlp.Head(head_widths, settings.dropout, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    settings, approximate = self.settings, self.embed.numerics.approximate
    k = grouping.scale_group_size(settings.k, self.point_fraction)
    count = grouping.scale_center_count(settings.num_centers, self.point_fraction)
    later_k = grouping.scale_group_size(settings.k, count / settings.num_centers)
    x = probe.record_early(jax.nn.relu(self.embed(points)))
    center_indices = grouping.sample_farthest_points(
      points, count, skip_origin=bool(settings.skip_origin)
    )
    for stage in self.stages:
      centers = grouping.gather_rows(points, center_indices)
      members = grouping.query_knn(centers, points, k, approximate=approximate)
      x = stage(x, center_indices, members)
      # The centres are in farthest-point order, so the next stage's are a prefix.
      points, k, count = centers, later_k, centers.shape[-2] // 2
      center_indices = jnp.broadcast_to(jnp.arange(count), (*x.shape[:-2], count))
    return self.head(pooling.max_over_rows(x, approximate=approximate), key, probe)
