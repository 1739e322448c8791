"""PointNet++ (Qi et al., 2017), with single-scale grouping."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx

from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import dense, grouping, mlp, set_abstraction
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import (
  ClassifierSettings,
  Flag,
  Network,
  build_minimum_rule,
  split_normals,
)
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits

_RADII = (0.2, 0.4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointNet2Settings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The width of the first layer. The other widths are multiples of it.
    num_centers: The centre count of the first level. The second has a quarter as many
      centres, each with an eighth as many members.
    k: The member count of each ball of the first level.
    normals: 1 to take clouds [N, 6], with each point's normal after its position.
  """

  width: Count = 64
  num_centers: Annotated[int, build_minimum_rule(8)] = 512
  k: Count = 32
  normals: Flag = 0


class PointNet2(Network):
  """Two set abstractions over balls, and a global one."""

  architecture = "pointnet2"
  settings: PointNet2Settings

  def create_layers(self, settings: PointNet2Settings, rngs: nnx.Rngs) -> None:
    w, in_width = settings.width, 3 + 3 * settings.normals
    self.fine = set_abstraction.GroupPool((in_width, w, w, 2 * w), rngs=rngs)
    self.coarse = set_abstraction.GroupPool((2 * w + 3, 2 * w, 2 * w, 4 * w), rngs=rngs)
    self.shared = dense.build_stack((4 * w + 3, 4 * w, 8 * w), rngs=rngs)
    self.pooled = dense.Dense(8 * w, 16 * w, rngs=rngs)
    self.head = mlp.Head((16 * w, 8 * w, 4 * w, settings.num_classes), 0.4, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    points, normals = split_normals(points, self.settings.normals)
    count = self.settings.num_centers
    k = grouping.scale_group_size(self.settings.k, self.point_fraction)
    fine = grouping.gather_rows(points, grouping.sample_farthest_points(points, count))
    members = grouping.query_ball(fine, points, _RADII[0], k)
    x = probe.record_early(self.fine.pool_offsets(points, normals, fine, members))
    coarse = fine[..., : count // 4, :]
    members = grouping.query_ball(coarse, fine, _RADII[1], count // 8)
    x = self.coarse.pool_offsets(fine, x, coarse, members)
    x = dense.apply_with_relu(self.shared, jnp.concatenate([coarse, x], -1))
    return self.head(jax.nn.relu(self.pooled.apply_and_max_pool(x)), key, probe)
