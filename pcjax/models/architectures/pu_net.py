"""PU-Net (Yu et al., 2018), the upsampler in DUP-Net."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.geometry import neighbors
from pcjax.kernels import chunking, gather
from pcjax.models.layers import dense, grouping, mlp, set_abstraction
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import Flag, Network, Settings
from pcjax.options import Count
from pcjax.types import BatchedCloud, Cloud

UPSAMPLING_RATIO = 4
_RADII = (0.05, 0.1, 0.2, 0.3)
_OFFSET_SCALE = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class PUNetSettings(Settings):
  """The defaults are the published size.

  Attributes:
    width: The width of the first layer. The other widths are multiples of it.
    k: The member count of each ball.
    residual: With 0, the output is positions, and the finest features stay in sampling
      order, so they are concatenated with those of other points. With 1 they are in
      input order, and the output is offsets, which are learnt much faster.
  """

  width: Count = 32
  k: Count = 32
  residual: Flag = 0


class PUNet(Network):
  """Features at four scales, from which each of four branches computes a new point."""

  architecture = "pu_net"
  kind = "upsampler"
  settings: PUNetSettings

  def create_layers(self, settings: PUNetSettings, rngs: nnx.Rngs) -> None:
    width = settings.width
    widths = [width * 2**level for level in range(len(_RADII))]
    self.levels = nnx.List(
      [
        set_abstraction.GroupPool(
          (3 + w * (w > width), w, w, 2 * w), norm=False, rngs=rngs
        )
        for w in widths
      ]
    )
    self.carries = nnx.List(
      [dense.build_linear(2 * w, 2 * width, rngs=rngs) for w in widths[1:]]
    )
    branch_widths = (3 + 8 * width, 8 * width, 4 * width)
    self.branches = nnx.List(
      [
        dense.build_stack(branch_widths, norm=False, rngs=rngs)
        for _ in range(UPSAMPLING_RATIO)
      ]
    )
    self.out = mlp.MLP((4 * width, 2 * width, 3), rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None
  ) -> Float[Array, "*batch upsampled 3"]:
    """Returns the concatenated clouds of the branches, each in the input's order."""
    return chunking.map_clouds(self._upsample_cloud, jnp.asarray(points))

  def _upsample_cloud(self, points: Cloud) -> Float[Array, "upsampled 3"]:
    residual, count = self.settings.residual, len(points)
    farthest = grouping.gather_rows(
      points, grouping.sample_farthest_points(points, count >> residual)
    )
    sources, x, features = points, points[:, :0], [points]
    for level, (pool, radius) in enumerate(zip(self.levels, _RADII, strict=True)):
      centers = points if residual and not level else farthest[: count >> level]
      members = grouping.query_ball(centers, sources, radius, self.settings.k)
      sources, x = centers, pool.pool_offsets(sources, x, centers, members)
      features.append(
        self._interpolate_features(level - 1, x, centers, points) if level else x
      )
    x = jnp.concatenate(features, -1)
    output = self.out(
      jnp.concatenate([dense.apply_with_relu(b, x) for b in self.branches])
    )
    return (
      jnp.tile(points, (UPSAMPLING_RATIO, 1)) + _OFFSET_SCALE * output
      if residual
      else output
    )

  def _interpolate_features(
    self,
    index: int,
    x: Float[Array, "m a"],
    centers: Float[Array, "m 3"],
    points: Cloud,
  ) -> Float[Array, "n b"]:
    """Returns the features at `points`, each from its three nearest `centers`."""
    projection = self.carries[index]
    indices = neighbors.knn(
      points, centers, min(3, len(centers)), approximate=projection.numerics.approximate
    ).T
    squared_distances = ((gather.take_rows(centers, indices) - points) ** 2).sum(
      -1, keepdims=True
    )
    weights = 1 / (squared_distances + 1e-8)
    # The weights sum to one, so the projection can come first, on fewer rows.
    projected = gather.take_rows(projection(x), indices)
    return jax.nn.relu((weights / weights.sum(0) * projected).sum(0))
