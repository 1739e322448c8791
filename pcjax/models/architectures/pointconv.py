"""PointConv (Wu et al., 2019), with inverse density scaling."""

import dataclasses
import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.kernels import argmax, chunking, gather, pairwise
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import dense, grouping, mlp
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import (
  ClassifierSettings,
  Flag,
  Network,
  Rate,
  build_minimum_rule,
  split_normals,
)
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits, Cloud


class _Convolution(nnx.Module):
  """A continuous convolution, as a sum over each group's members.

  Attributes:
    layers: Map a member's [offset from the centre, features] to its values.
    basis: Map its offset to the basis functions of the filter.
    density: Map its inverse density, relative to the group's largest, to a factor.
    out: Maps the sums of factor * value * basis function to the output.
    bandwidth: The standard deviation of the density estimate's Gaussian.
  """

  def __init__(
    self, basis_size: int, widths: tuple[int, ...], bandwidth: float, *, rngs: nnx.Rngs
  ) -> None:
    self.layers = dense.build_stack(widths, rngs=rngs)
    self.basis = dense.build_stack((3, 8, 8, basis_size), rngs=rngs)
    self.density = dense.build_stack((1, 16, 8, 1), rngs=rngs)
    self.out = dense.Dense(widths[-1] * basis_size, widths[-1], rngs=rngs)
    self.bandwidth = bandwidth
    # With the default initialisation, the last ReLU would zero half of the members.
    self.density[-1].norm.scale[...] *= 0.1
    self.density[-1].norm.bias[...] += 1

  def convolve_groups(
    self,
    points: BatchedCloud,
    features: Float[Array, "*batch n a"],
    centers: Float[Array, "*batch m 3"],
    k: int,
  ) -> Float[Array, "*batch m b"]:
    """Returns the convolution at each of `centers`, over its `k` nearest points."""
    first, *rest = self.layers
    members = grouping.query_knn(
      centers, points, k, approximate=first.numerics.approximate
    )
    weights = self._compute_weights(
      grouping.gather_rows(points, members) - centers[..., None, :],
      grouping.gather_rows(self._estimate_inverse_density(points), members),
    )
    # The first layer is a term in the member plus a term in the centre.
    inputs = jnp.concatenate([points, features], -1)
    from_member = first.numerics.matmul(inputs, first.kernel[...])
    from_center = -first.numerics.matmul(centers, first.kernel[:3])
    terms, sample = grouping.normalize_terms(first, from_member, from_center, members)
    affine_maps = dense.fold_stack(rest, sample)

    def sum_cloud(from_member: Array, *group_tables: Array) -> Array:
      def sum_block(from_center: Array, members: Array, weights: Array) -> Array:
        x = jax.nn.relu(gather.take_rows(from_member, members) + from_center[:, None])
        for affine in affine_maps:
          x = jax.nn.relu(affine(x))
        return _sum_members(x, weights.reshape(*members.shape, -1))

      return chunking.map_cache_blocks(
        sum_block, k * rest[-1].kernel.shape[1], *group_tables
      )

    weights = weights.reshape(*members.shape[:-1], -1)
    return jax.nn.relu(
      self.out(chunking.map_clouds(sum_cloud, *terms, members, weights))
    )

  def convolve_cloud(
    self, points: BatchedCloud, features: Float[Array, "*batch n a"]
  ) -> Float[Array, "*batch b"]:
    """Returns the convolution at the centroid, over all `points`."""
    offsets = points - points.mean(-2, keepdims=True)
    weights = self._compute_weights(offsets, self._estimate_inverse_density(points))
    x = dense.apply_with_relu(self.layers, jnp.concatenate([offsets, features], -1))
    return jax.nn.relu(self.out(_sum_members(x, weights)))

  def _estimate_inverse_density(
    self, points: BatchedCloud
  ) -> Float[Array, "*batch n 1"]:
    estimate = functools.partial(estimate_density, bandwidth=self.bandwidth)
    return 1 / chunking.map_clouds(estimate, points)[..., None]

  def _compute_weights(
    self,
    offsets: Float[Array, "*groups k 3"],
    inverse_density: Float[Array, "*groups k 1"],
  ) -> Float[Array, "*groups k basis"]:
    """Returns each member's basis functions, times its density factor."""
    largest = argmax.max_rows(jnp.moveaxis(inverse_density, -2, 0), approximate=False)
    factors = dense.apply_with_relu(self.density, inverse_density / largest[..., None])
    return factors * dense.apply_with_relu(self.basis, offsets)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointConvSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    width: The width of the first layer. The other hidden widths are multiples of it.
    embedding_width: The output width of the third convolution.
    basis_size: The number of basis functions of each filter.
    num_centers: The centre count of the first convolution. The second has a quarter
      as many centres, each with an eighth as many neighbours.
    k: The neighbour count of the first convolution.
    coordinate_features: 1 to pass the coordinates as three input features as well.
    dropout: The rate in the head.
    normals: 1 to take clouds [N, 6], with each point's normal after its position.
  """

  width: Count = 64
  embedding_width: Count = 1024
  basis_size: Count = 16
  num_centers: Annotated[int, build_minimum_rule(8)] = 512
  k: Count = 32
  coordinate_features: Flag = 0
  dropout: Rate = 0.7
  normals: Flag = 0


class PointConv(Network):
  """Two convolutions over nearest neighbours, and a third over all remaining points."""

  architecture = "pointconv"
  settings: PointConvSettings

  def create_layers(self, settings: PointConvSettings, rngs: nnx.Rngs) -> None:
    w, embedding_width = settings.width, settings.embedding_width
    convolution = functools.partial(_Convolution, settings.basis_size, rngs=rngs)
    in_width = 3 * (1 + settings.coordinate_features + settings.normals)
    self.fine = convolution((in_width, w, w, 2 * w), 0.1)
    self.coarse = convolution((2 * w + 3, 2 * w, 2 * w, 4 * w), 0.2)
    self.embed = convolution((4 * w + 3, 4 * w, 8 * w, embedding_width), 0.4)
    head_widths = embedding_width, 8 * w, 4 * w, settings.num_classes
    self.head = mlp.Head(head_widths, settings.dropout, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    points, normals = split_normals(points, self.settings.normals)
    count = self.settings.num_centers
    k = grouping.scale_group_size(self.settings.k, self.point_fraction)
    x = points[..., : 3 * self.settings.coordinate_features]
    x = jnp.concatenate([x, normals], -1) if self.settings.normals else x
    fine = grouping.gather_rows(points, grouping.sample_farthest_points(points, count))
    x = probe.record_early(self.fine.convolve_groups(points, x, fine, k))
    coarse = fine[..., : count // 4, :]
    x = self.coarse.convolve_groups(fine, x, coarse, count // 8)
    return self.head(self.embed.convolve_cloud(coarse, x), key, probe)


def estimate_density(points: Cloud, bandwidth: float) -> Float[Array, " n"]:
  """Returns an unnormalised Gaussian kernel density at each point; at least 1."""

  @jax.checkpoint  # The backward pass recomputes the n * n terms.
  def sum_block(queries: Float[Array, "m 3"]) -> Float[Array, " m"]:
    distances = pairwise.compute_squared_distances(points, queries)
    return jnp.exp(distances * (-0.5 / bandwidth**2)).sum(0)

  return chunking.map_cache_blocks(sum_block, len(points), points)


def _sum_members(
  values: Float[Array, "*groups k c"], weights: Float[Array, "*groups k basis"]
) -> Float[Array, "*groups c*basis"]:
  """Returns the sum over each group of the outer product of `values` and `weights`."""
  # A matmul of `values.mT` would store a transposed copy for the backward pass.
  sums = jnp.einsum("...kc,...kb->...cb", values, weights, precision="highest")
  return sums.reshape(*values.shape[:-2], -1)
