"""The PointNet autoencoder of Achlioptas et al. (2018), as AdvPC uses it."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.models.layers import dense, mlp
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import Network, Settings
from pcjax.options import Count
from pcjax.types import BatchedCloud


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latent3DSettings(Settings):
  """The defaults are AdvPC's.

  Attributes:
    num_points: The decoded point count, which is independent of the input's.
    latent_size: The length of the latent.
  """

  num_points: Count = 1024
  latent_size: Count = 128


class Latent3D(Network):
  """Shared layers and max pooling compute the latent, and an MLP decodes it."""

  architecture = "latent_3d"
  kind = "autoencoder"
  settings: Latent3DSettings

  def create_layers(self, settings: Latent3DSettings, rngs: nnx.Rngs) -> None:
    num_points, latent_size = settings.num_points, settings.latent_size
    self.shared = dense.build_stack((3, 64, 128, 128, 256), rngs=rngs)
    self.pooled = dense.Dense(256, latent_size, rngs=rngs)
    self.decoder = mlp.MLP((latent_size, 256, 256, 3 * num_points), rngs=rngs)

  def encode(self, points: BatchedCloud) -> tuple[Float[Array, "*batch d"], None]:
    """Returns the latent, and None as the decoder's context."""
    subset = points[..., : max(1, round(self.point_fraction * points.shape[-2])), :]
    pooled = self.pooled.apply_and_max_pool(dense.apply_with_relu(self.shared, subset))
    return jnp.maximum(pooled, 0), None

  def decode(
    self, latent: Float[Array, "*batch d"], context: None = None
  ) -> Float[Array, "*batch m 3"]:
    """Returns a cloud whose point order is unrelated to the input's."""
    return self.decoder(latent).reshape(*latent.shape[:-1], 3, -1).mT

  def __call__(
    self, points: BatchedCloud, key: TrainingKey = None
  ) -> Float[Array, "*batch m 3"]:
    """Returns the reconstruction, which is deterministic."""
    return self.decode(*self.encode(points))
