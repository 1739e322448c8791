"""Set abstraction: shared layers on each group's members, then max pooling."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.kernels import chunking, gather
from pcjax.kernels.pooling import max_group_product
from pcjax.models.layers import dense, grouping
from pcjax.models.layers.grouping import Members
from pcjax.types import BatchedCloud


class GroupPool(nnx.Module):
  """Normed layers with ReLUs on each member of a group, then the group's maximum.

  The first layer's input is a term in the member plus a term in the centre, so its
  product runs once per point rather than once per member.
  """

  def __init__(self, widths: Sequence[int], *, rngs: nnx.Rngs, **options: bool) -> None:
    self.layers = dense.build_stack(widths, rngs=rngs, **options)

  def pool_offsets(
    self,
    points: BatchedCloud,
    features: Float[Array, "*batch n a"],
    centers: Float[Array, "*batch m 3"],
    members: Members,
  ) -> Float[Array, "*batch m b"]:
    """PointNet++'s set abstraction, in which a member's input is [p_j - c, f_j]."""
    first = self.layers[0]
    on_offset, on_feature = jnp.split(first.kernel[...], [3])
    matmul = first.numerics.matmul
    from_member = matmul(points, on_offset)
    if len(on_feature):
      from_member += matmul(features, on_feature)
    return self._pool_terms(from_member, -matmul(centers, on_offset), members)

  def pool_differences(
    self,
    features: Float[Array, "*batch n a"],
    center_features: Float[Array, "*batch m a"],
    members: Members,
  ) -> Float[Array, "*batch m b"]:
    """PCT's neighbour embedding, in which a member's input is [f_j - f_c, f_c]."""
    from_member, from_center = self.layers[0].compute_edge_terms(
      features, center_features
    )
    return self._pool_terms(from_member, from_center, members)

  def _pool_terms(
    self,
    from_member: Float[Array, "*batch n c"],
    from_center: Float[Array, "*batch m c"],
    members: Members,
  ) -> Float[Array, "*batch m b"]:
    first, *rest = self.layers
    terms, sample = grouping.normalize_terms(first, from_member, from_center, members)
    *hidden_maps, last_map = dense.fold_stack(rest, sample)

    def pool_cloud(from_member: Array, from_center: Array, members: Array) -> Array:
      def pool_block(from_center: Array, members: Array) -> Array:
        x = jax.nn.relu(gather.take_rows(from_member, members.T) + from_center)
        for affine in hidden_maps:
          x = jax.nn.relu(affine(x))
        kernel, _, numerics = last_map
        return max_group_product(x, kernel, numerics.matmul, numerics.approximate)

      width = members.shape[1] * last_map.kernel.shape[1]
      return chunking.map_cache_blocks(pool_block, width, from_center, members)

    pooled = chunking.map_clouds(pool_cloud, *terms, members)
    return jax.nn.relu(pooled + last_map.shift)
