"""CoSA's autoencoder: Point-MAE's encoder (Pang et al., 2022), pooled to one latent.

The decoder turns each of a few centres into a patch. Centres are decoded
independently and jittered in training, so the shape has to come from the latent.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.errors import InputError
from pcjax.models.layers import dense, grouping, patch_embedding
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import Network, Rate, Settings
from pcjax.options import Count
from pcjax.types import BatchedCloud

_PATCH_SIZE = 32
_HEAD_WIDTH = 48
_FREQUENCIES = (1.5, 3.0, 6.0, 12.0)
_ENCODING_WIDTH = 3 + 6 * len(_FREQUENCIES)


def _encode_positions(centers: Float[Array, "*g 3"]) -> Float[Array, "*g features"]:
  """Returns positions with their Fourier features, which speed up learning detail."""
  angles = jnp.concatenate([centers * frequency for frequency in _FREQUENCIES], -1)
  return jnp.concatenate([centers, jnp.sin(angles), jnp.cos(angles)], -1)


def _standardize(x: Float[Array, "*rows c"]) -> Float[Array, "*rows c"]:
  """Layer norm without a scale or a bias, which the next layer can supply."""
  return jax.nn.standardize(x, axis=-1, epsilon=1e-5)


class _FeedForward(nnx.Module):
  def __init__(self, width: int, hidden_width: int, *, rngs: nnx.Rngs) -> None:
    self.up = dense.build_linear(width, hidden_width, rngs=rngs)
    self.down = dense.build_linear(hidden_width, width, rngs=rngs)

  def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    return self.down(jax.nn.silu(self.up(x)))


class _TransformerBlock(nnx.Module):
  def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
    self.qkv = dense.build_linear(width, 3 * width, rngs=rngs)
    self.project = dense.build_linear(width, width, rngs=rngs)
    self.feed_forward = _FeedForward(width, 2 * width, rngs=rngs)

  def __call__(self, x: Float[Array, "*batch g c"]) -> Float[Array, "*batch g c"]:
    heads = self.qkv(_standardize(x)).reshape(*x.shape[:-1], -1, _HEAD_WIDTH)
    attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=-2))
    x += self.project(attended.reshape(x.shape))
    return x + self.feed_forward(_standardize(x))


class _DecoderBlock(nnx.Module):
  """A residual layer whose input the latent scales and shifts."""

  def __init__(self, width: int, latent_size: int, *, rngs: nnx.Rngs) -> None:
    self.modulation = dense.build_linear(latent_size, 2 * width, rngs=rngs)
    self.feed_forward = _FeedForward(width, width, rngs=rngs)

  def __call__(
    self, x: Float[Array, "*batch m c"], latent: Float[Array, "*batch d"]
  ) -> Float[Array, "*batch m c"]:
    scale, shift = jnp.split(self.modulation(latent)[..., None, :], 2, axis=-1)
    return x + self.feed_forward(_standardize(x) * (1 + scale) + shift)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointMAESettings(Settings):
  """The defaults are those of the bundled prior.

  Attributes:
    num_points: The decoded point count.
    num_patches: The encoder's patch count.
    num_centers: The decoder's centre count, a divisor of `num_points`. The centres are
      farthest points, or the centroid if there is one.
    center_noise: The standard deviation of the centres' jitter in training.
    latent_size: The length of the latent.
    width: The transformer's width, a multiple of 48.
    depth: The number of blocks in the encoder, and in the decoder.
    decoder_width: The decoder's width.
  """

  num_points: Count = 1024
  num_patches: Count = 64
  num_centers: Count = 32
  center_noise: Rate = 0.08
  latent_size: Count = 384
  width: Count = 192
  depth: Count = 4
  decoder_width: Count = 256

  def validate(self) -> None:
    if self.num_points % self.num_centers:
      raise InputError(
        f"num_centers={self.num_centers} must divide {self.num_points} points."
      )
    if self.width % _HEAD_WIDTH:
      raise InputError(f"width={self.width} must be a multiple of {_HEAD_WIDTH}.")


class PointMAE(Network):
  """Encodes a cloud as a latent and some centres, and decodes it from them."""

  architecture = "point_mae"
  kind = "autoencoder"
  settings: PointMAESettings

  def create_layers(self, settings: PointMAESettings, rngs: nnx.Rngs) -> None:
    width, decoder_width = settings.width, settings.decoder_width
    depth, latent_size = settings.depth, settings.latent_size
    self.tokens = patch_embedding.PatchEncoder(16, width, rngs=rngs)
    self.position = dense.build_linear(_ENCODING_WIDTH, width, rngs=rngs)
    self.blocks = nnx.List([_TransformerBlock(width, rngs=rngs) for _ in range(depth)])
    self.widen = dense.build_linear(width, latent_size, rngs=rngs)
    self.pool = dense.Dense(2 * latent_size, latent_size, rngs=rngs)

    self.query = dense.build_linear(_ENCODING_WIDTH, decoder_width, rngs=rngs)
    self.decoder = nnx.List(
      [_DecoderBlock(decoder_width, latent_size, rngs=rngs) for _ in range(depth)]
    )
    output_width = 3 * settings.num_points // settings.num_centers
    self.offsets = dense.build_linear(decoder_width, output_width, rngs=rngs)

  def encode(
    self, points: BatchedCloud, key: TrainingKey = None
  ) -> tuple[Float[Array, "*batch d"], Float[Array, "*batch m 3"]]:
    """Returns the latent and the decoder's centres. A `key` masks patches."""
    num_patches, num_centers = self.settings.num_patches, self.settings.num_centers
    visible = jnp.arange(num_patches)
    if key is not None:
      # Point-MAE's pre-training masks patches at random in the same way.
      visible_count = max(1, round(self.point_fraction * num_patches))
      visible = jax.random.permutation(key, visible)[:visible_count]
    indices = grouping.sample_farthest_points(points, max(num_patches, num_centers))
    centers = grouping.gather_rows(points, indices)
    x = self.tokens(points, centers[..., visible, :], _PATCH_SIZE)
    position = self.position(_encode_positions(centers[..., visible, :]))
    for block in self.blocks:
      x = block(x + position)
    x = self.widen(_standardize(x))
    latent = _standardize(self.pool(jnp.concatenate([x.max(-2), x.mean(-2)], -1)))
    if num_centers == 1:
      return latent, points.mean(-2, keepdims=True)
    return latent, centers[..., :num_centers, :]

  def decode(
    self, latent: Float[Array, "*batch d"], centers: Float[Array, "*batch m 3"]
  ) -> BatchedCloud:
    """Returns a cloud that is ordered by patch, unrelated to the input's order."""
    x = self.query(_encode_positions(centers))
    for block in self.decoder:
      x = block(x, latent)
    offsets = self.offsets(_standardize(x)).reshape(*centers.shape[:-1], -1, 3)
    return (centers[..., None, :] + 0.1 * offsets).reshape(*latent.shape[:-1], -1, 3)

  def __call__(self, points: BatchedCloud, key: TrainingKey = None) -> BatchedCloud:
    """Returns the reconstruction. A `key` masks patches and jitters the centres."""
    if key is None:
      return self.decode(*self.encode(points))
    mask_key, noise_key = jax.random.split(key)
    latent, centers = self.encode(points, mask_key)
    noise = self.settings.center_noise * jax.random.normal(noise_key, centers.shape)
    return self.decode(latent, centers + noise)
