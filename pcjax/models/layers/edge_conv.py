"""DGCNN's edge convolution, without materialising the edges."""

from flax import nnx
from jaxtyping import Array, Float

from pcjax.models.layers import grouping
from pcjax.models.layers.dense import Dense
from pcjax.models.layers.normalization import compute_moments


class EdgeConv(Dense):
  """The maximum, over each point's neighbours j, of a map of [x_j - x_i, x_i].

  That map is a term in j plus a term in i, so it runs once per point rather than
  once per edge. The activation is monotonic, so it is applied after pooling.
  """

  def __init__(self, in_width: int, out_width: int, *, rngs: nnx.Rngs) -> None:
    super().__init__(2 * in_width, out_width, bias=False, rngs=rngs)

  def pool_neighbors(
    self, x: Float[Array, "*batch n a"], k: int
  ) -> Float[Array, "*batch n b"]:
    """Pools over the `k` nearest points in the space of `x`."""
    approximate = self.numerics.approximate
    graph = grouping.query_knn(x, x, k, approximate=approximate)
    from_neighbor, from_center = self.compute_edge_terms(x, x)
    scale, shift = self.get_scale_and_shift(
      lambda: compute_moments(grouping.sample_edges(from_neighbor, from_center, graph))
    )
    pooled = grouping.pool_members(
      from_neighbor * scale, graph, approximate=approximate
    )
    return pooled + from_center * scale + shift
