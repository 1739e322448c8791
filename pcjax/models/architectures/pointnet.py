"""PointNet (Qi et al., 2017), with both transforms, one or none."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pcjax.geometry import linalg
from pcjax.models.intermediates import NULL_PROBE, Probe
from pcjax.models.layers import dense, dropout, shortlist
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import ClassifierSettings, Flag, Network, Rate, split_normals
from pcjax.models.numerics import exact_matmul
from pcjax.options import NumberRule
from pcjax.types import BatchedCloud, BatchedLogits, Cloud, Logits

_ORTHOGONALITY_WEIGHT = 1e-3

# `pool(compute_features, layer, x)` is `layer(compute_features(x)).max(-2)`.
_Pooling = Callable[[shortlist.RowFunction, dense.Dense, Array], Array]


class _Backbone(nnx.Module):
  """Shared layers, max pooling and a head, as in both T-Net and the classifier."""

  def __init__(
    self,
    widths: Sequence[int],
    out_width: int,
    *,
    relu_before_pool: bool = True,
    out_gain: float = 1.0,
    rngs: nnx.Rngs,
  ) -> None:
    self.shared = dense.build_stack(widths, rngs=rngs)
    self.pooled = dense.Dense(widths[-1], 1024, rngs=rngs)
    self.head = dense.build_stack((1024, 512, 256), rngs=rngs)
    self.out = dense.build_linear(256, out_width, gain=out_gain, rngs=rngs)
    self.relu_before_pool = relu_before_pool

  def compute_embedding(
    self, x: Float[Array, "*batch 1024"]
  ) -> Float[Array, "*batch 256"]:
    """Maps the maxima of `pooled` to the input of `out`."""
    if self.relu_before_pool:
      x = jax.nn.relu(x)  # It is monotonic, so it commutes with the maximum.
    return dense.apply_with_relu(self.head, x)


class _Transform(_Backbone):
  """T-Net: a matrix for each cloud, initialised to the identity."""

  def __init__(self, in_width: int, width: int, *, rngs: nnx.Rngs) -> None:
    super().__init__((in_width, 64, 128), width**2, out_gain=0.0, rngs=rngs)
    self.width = width

  def compute_matrix(
    self, x: Float[Array, "*batch n c"], pool: _Pooling
  ) -> Float[Array, "*batch w w"]:
    compute_features = functools.partial(dense.apply_with_relu, self.shared)
    embedding = self.compute_embedding(pool(compute_features, self.pooled, x))
    residual = self.out(embedding).reshape(*x.shape[:-2], self.width, self.width)
    return residual + jnp.eye(self.width, dtype=residual.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointNetSettings(ClassifierSettings):
  """The defaults are those of the attack literature.

  Attributes:
    transforms: 1 for the input transform only; 2 for the feature transform too; 0 for
      neither, with five shared layers instead of three.
    dropout: The rate before the last layer.
    normals: 1 to take clouds [N, 6], with each point's normal after its position.
  """

  transforms: Annotated[int, NumberRule("0, 1 or 2", 0, 2, integer=True)] = 1
  dropout: Rate = 0.3
  normals: Flag = 0


class PointNet(Network):
  """Shared layers on each point, and max pooling over the points."""

  architecture = "pointnet"
  settings: PointNetSettings

  def create_layers(self, settings: PointNetSettings, rngs: nnx.Rngs) -> None:
    num_classes, transforms = settings.num_classes, settings.transforms
    width = 3 + 3 * settings.normals
    self.transform = nnx.data(_Transform(width, 3, rngs=rngs) if transforms else None)
    self.feature_transform = nnx.data(
      _Transform(64, 64, rngs=rngs) if transforms == 2 else None
    )
    widths = (width, 64, 128) if transforms else (width, 64, 64, 64, 128)
    self.body = _Backbone(
      widths, num_classes, relu_before_pool=not transforms, rngs=rngs
    )

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> BatchedLogits:
    return self.apply_with_penalty(points, key, probe)[0]

  def apply_with_penalty(
    self, points: BatchedCloud, key: TrainingKey = None, probe: Probe = NULL_PROBE
  ) -> tuple[BatchedLogits, Array | float]:
    """Returns the logits, and the feature transform's orthogonality penalty."""
    return self._apply_with_pooling(points, _pool_all_rows, key, probe)

  def build_cache(self, points: Cloud) -> list[shortlist.Shortlist]:
    """Returns the shortlist of each pooled layer, as in `IncrementalNetwork`."""
    cache = []

    def pool_and_record(*inputs: Any) -> Array:
      maxima, entry = shortlist.build_shortlist(*inputs)
      cache.append(entry)
      return maxima

    self._apply_with_pooling(points, pool_and_record)
    return cache

  def apply_cache(
    self,
    points: Cloud,
    cache: list[shortlist.Shortlist],
    indices: Int[Array, " m"],
  ) -> Logits:
    """Returns the logits, pooled over the shortlists and the points at `indices`."""
    entries = iter(cache)

    def pool_shortlist(
      compute_features: shortlist.RowFunction, layer: dense.Dense, x: Array
    ) -> Array:
      return shortlist.apply_shortlist(
        compute_features, layer, x, next(entries), indices
      )

    return self._apply_with_pooling(points, pool_shortlist)[0]

  def _apply_with_pooling(
    self,
    points: BatchedCloud,
    pool: _Pooling,
    key: TrainingKey = None,
    probe: Probe = NULL_PROBE,
  ) -> tuple[BatchedLogits, Array | float]:
    x, penalty, body = points, jnp.zeros(()), self.body
    points, normals = split_normals(x, self.settings.normals)
    if self.transform is not None:  # It reads the normals, but does not transform them.
      x = exact_matmul(points, self.transform.compute_matrix(x, pool))
      x = jnp.concatenate([x, normals], -1) if self.settings.normals else x
    early_layers = body.shared[:2]
    if self.feature_transform is not None:
      x, early_layers = jax.nn.relu(body.shared[0](x)), body.shared[1:2]
      matrix = self.feature_transform.compute_matrix(x, pool)
      x = exact_matmul(x, matrix)
      error = exact_matmul(matrix, matrix.mT) - jnp.eye(64)
      penalty = linalg.safe_norm(error.reshape(-1, 64 * 64), -1).mean()

    def compute_features(x: Array) -> Array:
      x = probe.record_early(dense.apply_with_relu(early_layers, x))
      features = dense.apply_with_relu(body.shared[2:], x)
      probe.record_pointwise(lambda: body.pooled(features))
      return features

    x = body.compute_embedding(pool(compute_features, body.pooled, x))
    x = dropout.apply_dropout(x, self.settings.dropout, key)
    return body.out(probe.record_embedding(x)), _ORTHOGONALITY_WEIGHT * penalty


def _pool_all_rows(
  compute_features: shortlist.RowFunction, layer: dense.Dense, x: Array
) -> Array:
  return layer.apply_and_max_pool(compute_features(x))
