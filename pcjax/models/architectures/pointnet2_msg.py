"""PointNet++ (Qi et al., 2017), with multi-scale grouping."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import dense, grouping, mlp, set_abstraction
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import (
  ClassifierSettings,
  Flag,
  Network,
  Rate,
  build_minimum_rule,
  split_normals,
)
from pcjax.types import BatchedCloud, BatchedLogits

_FINE_RADII = (0.1, 0.2, 0.4)
_COARSE_RADII = (0.2, 0.4, 0.8)


class _BallPool(set_abstraction.GroupPool):
  """One scale of a set abstraction, in which a member's input is [f_j, p_j - c]."""

  def __call__(
    self,
    points: BatchedCloud,
    features: Float[Array, "*batch n a"],
    centers: Float[Array, "*batch m 3"],
    members: grouping.Members,
  ) -> Float[Array, "*batch m b"]:
    kernel, matmul = self.layers[0].kernel[...], self.layers[0].numerics.matmul
    from_member = matmul(points, kernel[-3:])
    if features.shape[-1]:
      from_member += matmul(features, kernel[:-3])
    return self._pool_terms(from_member, -matmul(centers, kernel[-3:]), members)


def _pool_scales(
  pools: Sequence[_BallPool],
  radii: Sequence[float],
  member_counts: Sequence[int],
  points: BatchedCloud,
  features: Float[Array, "*batch n a"],
  centers: Float[Array, "*batch m 3"],
) -> Float[Array, "*batch m b"]:
  """Returns the concatenated features of each centre's balls, one ball per radius."""
  scales = [
    pool(points, features, centers, grouping.query_ball(centers, points, radius, k))
    for pool, radius, k in zip(pools, radii, member_counts, strict=True)
  ]
  return jnp.concatenate(scales, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointNet2MSGSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The first layer's width at the first level's middle radius. All other
      widths are proportional to it.
    num_centers: The first level's centre count. The second has a quarter as many, with
      balls of a sixteenth, an eighth and a quarter of `num_centers` members.
    k: The member count at the first level's middle radius. The smallest radius has
      half as many, and the largest four times as many.
    dropout: The rate in the head.
    normals: 1 to take clouds [N, 6], with each point's normal after its position.
  """

  width: Annotated[int, build_minimum_rule(2)] = 64
  num_centers: Annotated[int, build_minimum_rule(16)] = 512
  k: Annotated[int, build_minimum_rule(2)] = 32
  dropout: Rate = 0.4
  normals: Flag = 0


class PointNet2MSG(Network):
  """Two set abstractions over balls of three radii each, and a global one."""

  architecture = "pointnet2_msg"
  settings: PointNet2MSGSettings

  def create_layers(self, settings: PointNet2MSGSettings, rngs: nnx.Rngs) -> None:
    w, in_width = settings.width, 3 + 3 * settings.normals
    fine = (w // 2, w // 2, w), (w, w, 2 * w), (w, 3 * w // 2, 2 * w)
    coarse = (w, w, 2 * w), (2 * w, 2 * w, 4 * w), (2 * w, 2 * w, 4 * w)
    self.fine = nnx.List([_BallPool((in_width, *widths), rngs=rngs) for widths in fine])
    self.coarse = nnx.List(
      [_BallPool((5 * w + 3, *widths), rngs=rngs) for widths in coarse]
    )
    self.shared = dense.build_stack((10 * w + 3, 4 * w, 8 * w), rngs=rngs)
    self.pooled = dense.Dense(8 * w, 16 * w, rngs=rngs)
    head_widths = 16 * w, 8 * w, 4 * w, settings.num_classes
    self.head = mlp.Head(head_widths, settings.dropout, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    points, normals = split_normals(points, self.settings.normals)
    k = self.settings.k
    count = grouping.scale_center_count(self.settings.num_centers, self.point_fraction)
    member_counts = [
      grouping.scale_group_size(size, self.point_fraction)
      for size in (k // 2, k, 4 * k)
    ]
    fine = grouping.gather_rows(points, grouping.sample_farthest_points(points, count))
    x = _pool_scales(self.fine, _FINE_RADII, member_counts, points, normals, fine)
    coarse = fine[..., : count // 4, :]
    member_counts = [count // 16, count // 8, count // 4]
    x = _pool_scales(
      self.coarse, _COARSE_RADII, member_counts, fine, probe.record_early(x), coarse
    )
    x = dense.apply_with_relu(self.shared, jnp.concatenate([coarse, x], -1))
    return self.head(jax.nn.relu(self.pooled.apply_and_max_pool(x)), key, probe)
