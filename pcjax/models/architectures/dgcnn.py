"""DGCNN (Wang et al., 2019)."""

import dataclasses
import itertools

import jax.numpy as jnp
from flax import nnx

from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import activations, dense, dropout
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.layers.edge_conv import EdgeConv
from pcjax.models.network import ClassifierSettings, Network
from pcjax.options import Count
from pcjax.types import BatchedCloud, BatchedLogits


@dataclasses.dataclass(frozen=True, kw_only=True)
class DGCNNSettings(ClassifierSettings):
  """The defaults are the published size.

  Attributes:
    k: The neighbour count of each point.
  """

  k: Count = 20


class DGCNN(Network):
  """Four edge convolutions, each on the `k`-neighbour graph of its own input."""

  architecture = "dgcnn"
  settings: DGCNNSettings

  def create_layers(self, settings: DGCNNSettings, rngs: nnx.Rngs) -> None:
    widths = itertools.pairwise((3, 64, 64, 128, 256))
    self.edges = nnx.List([EdgeConv(a, b, rngs=rngs) for a, b in widths])
    self.embed = dense.Dense(512, 1024, bias=False, rngs=rngs)
    self.head = nnx.List(
      [dense.Dense(2048, 512, bias=False, rngs=rngs), dense.Dense(512, 256, rngs=rngs)]
    )
    self.out = dense.build_linear(256, settings.num_classes, rngs=rngs)

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    k = self.settings.k
    if self.point_fraction < 1:
      k = max(2, round(k * self.point_fraction**0.5))
    x, layer_outputs = points, []
    for index, edge in enumerate(self.edges):
      x = activations.leaky_relu(edge.pool_neighbors(x, k))
      x = probe.record_early(x) if index == 1 else x
      layer_outputs.append(x)
    pointwise = activations.leaky_relu(self.embed(jnp.concatenate(layer_outputs, -1)))
    probe.record_pointwise(lambda: pointwise)
    x = jnp.concatenate([pointwise.max(-2), pointwise.mean(-2)], -1)
    for index, layer in enumerate(self.head):
      x = dropout.apply_dropout(activations.leaky_relu(layer(x)), 0.5, key, index)
    return self.out(probe.record_embedding(x))
