"""DGCNN's edge convolution."""

import jax.numpy as jnp
import pytest
from flax import nnx

from pcjax.models.layers.edge_conv import EdgeConv
from pcjax.models.network import (
  freeze_for_inference,
)
from pcjax.models.numerics import Numerics
from tests.support import toys
from tests.support.network_references import (
  assert_same_function,
  randomize_norm,
)


@pytest.mark.parametrize("approximate", [False, True])
def test_factorized_edges_equal_materialized_edges(approximate):
  layer = randomize_norm(EdgeConv(3, 8, rngs=nnx.Rngs(0)))
  layer.eval()
  fast = freeze_for_inference(layer, Numerics(approximate=approximate))

  def pool_all_edges(x):
    graph = jnp.argsort(((x[:, None] - x) ** 2).sum(-1))[:, :5]
    centers = jnp.broadcast_to(x[:, None], x[graph].shape)
    return layer(jnp.concatenate([x[graph] - centers, centers], -1)).max(1)

  x = jnp.asarray(toys.make_clouds(1)[0])
  assert_same_function(lambda x: fast.pool_neighbors(x, 5), pool_all_edges, x, 1e-4)
