"""Training objectives: classification, reconstruction, likelihood and upsampling."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax import validation
from pcjax.attacks import Goal, constraints, losses, minimize
from pcjax.attacks.optimization import scale_to_norm
from pcjax.geometry import distances
from pcjax.kernels import chunking
from pcjax.models import numerics
from pcjax.models.architectures import pu_net
from pcjax.models.layers import grouping
from pcjax.models.network import Network, freeze_for_inference
from pcjax.training.augmentations import augment_clouds, stretch_clouds
from pcjax.types import Cloud, Clouds, Label, Labels

_UPSAMPLING_NOISE = 0.005


@dataclasses.dataclass(frozen=True)
class Classification:
  """Cross-entropy on a random subset of each augmented cloud, in a random order.

  Attributes:
    label_smoothing: The fraction of the target that is spread over the classes.
    augmentations: Names from `augmentations.AUGMENTATIONS`.
    others_only: Spread it over the incorrect classes only, as DGCNN's authors do.
    farthest_fraction: The fraction of the clouds whose subset is their farthest points,
      which are as evenly spaced as those of the standard data sets.
  """

  label_smoothing: float = 0.0
  augmentations: tuple[str, ...] = ("stretch",)
  others_only: bool = False
  farthest_fraction: float = 0.0
  metric: ClassVar[str] = "accuracy"

  def compute_loss(
    self,
    network: Network,
    clouds: Clouds,
    labels: Labels,
    key: PRNGKeyArray,
    fraction: float,
  ) -> Float[Array, ""]:
    """Returns the batch's loss, on `fraction` of the points."""
    subset_key, augment_key, dropout_key = jax.random.split(key, 3)
    point_count = _get_subsample_size(network, clouds, fraction)
    subsampled = self.subsample_clouds(clouds, point_count, subset_key)
    augmented = augment_clouds(subsampled, self.augmentations, augment_key)
    return self._compute_batch_loss(network, augmented, labels, dropout_key)

  def subsample_clouds(
    self, clouds: Clouds, point_count: int, key: PRNGKeyArray
  ) -> Float[Array, "b point_count 3"]:
    """Returns farthest points of the first clouds, and random points of the others."""
    shuffled = clouds[:, jax.random.permutation(key, clouds.shape[1])]
    split = round(self.farthest_fraction * len(clouds))
    if not split or point_count >= clouds.shape[1]:
      return shuffled[:, :point_count]
    indices = grouping.sample_farthest_points(shuffled[:split], point_count)
    farthest = grouping.gather_rows(shuffled[:split], indices)
    return jnp.concatenate([farthest, shuffled[split:, :point_count]])

  def _compute_batch_loss(
    self, network: Network, clouds: Clouds, labels: Labels, key: PRNGKeyArray
  ) -> Float[Array, ""]:
    logits, penalty = network.apply_with_penalty(clouds, key)
    class_count = logits.shape[-1]
    smoothing = self.label_smoothing * class_count / (class_count - self.others_only)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, class_count), smoothing)
    return optax.softmax_cross_entropy(logits, targets).mean() + penalty

  def compute_metric(
    self, network: Network, cloud: Cloud, label: Label, fraction: float
  ) -> Float[Array, ""]:
    """Returns whether `cloud` is classified correctly from `fraction` of it."""
    subsampled = cloud[: _get_subsample_size(network, cloud, fraction)]
    return network(subsampled).argmax() == label


@dataclasses.dataclass(frozen=True)
class AdversarialClassification(Classification):
  """The mean of the loss on each cloud and on an attacked copy of it.

  Attributes:
    epsilon: The maximum displacement of a point.
    steps: Steps of ascent on the cross-entropy, each a quarter of `epsilon` long.
  """

  epsilon: float = 0.05
  steps: int = 7

  def _compute_batch_loss(
    self, network: Network, clouds: Clouds, labels: Labels, key: PRNGKeyArray
  ) -> Float[Array, ""]:
    attack_key, dropout_key = jax.random.split(key)
    adversarial = self.attack_clouds(network, clouds, labels, attack_key)
    clouds, labels = jnp.concatenate([clouds, adversarial]), jnp.tile(labels, 2)
    return super()._compute_batch_loss(network, clouds, labels, dropout_key)

  def attack_clouds(
    self, network: Network, clouds: Clouds, labels: Labels, key: PRNGKeyArray
  ) -> Clouds:
    """Returns `clouds` after gradient ascent on `network` in evaluation mode."""
    model = jax.lax.stop_gradient(
      freeze_for_inference(network, numerics.get_fast_numerics(training=True))
    )

    def attack_cloud(cloud: Cloud, label: Label, start: Cloud) -> Cloud:
      return cloud + minimize(
        lambda perturbation, _: losses.odds(model(cloud + perturbation), Goal(label)),
        key,
        start=start,
        optimizer=scale_to_norm(self.epsilon / 4, axis=-1),
        steps=self.steps,
        project=lambda perturbation: constraints.clip_moves(perturbation, self.epsilon),
      )

    noise = 0.4 * self.epsilon * jax.random.uniform(key, clouds.shape, minval=-1)
    return chunking.map_clouds(attack_cloud, clouds, labels, noise)


@dataclasses.dataclass(frozen=True)
class Reconstruction:
  """The distance between a cloud and its reconstruction. The network subsamples it.

  Attributes:
    coverage_weight: The relative weight of the distances from the cloud to the decoded
      points. At 1, the decoded points cluster and leave holes, which increases CD.
  """

  coverage_weight: float = 2.5
  metric: ClassVar[str] = "chamfer"

  def compute_loss(
    self,
    network: Network,
    clouds: Clouds,
    labels: Labels,
    key: PRNGKeyArray,
    fraction: float,
  ) -> Float[Array, ""]:
    """Returns the root of the Chamfer loss, so that no single shape dominates."""
    order_key, stretch_key, network_key = jax.random.split(key, 3)
    # A new first point gives new patches.
    clouds = jnp.roll(clouds, jax.random.randint(order_key, (), 0, clouds.shape[1]), 1)
    clouds = stretch_clouds(clouds, stretch_key, 1.15, 0.02)
    return self._compute_chamfer_loss(network(clouds, network_key), clouds)

  def _compute_chamfer_loss(
    self, decoded: Float[Array, "b m 3"], clouds: Clouds
  ) -> Float[Array, ""]:
    def compute_cloud_loss(decoded: Float[Array, "m 3"], cloud: Cloud) -> Array:
      to_cloud, to_decoded = distances.compute_bidirectional_distances(decoded, cloud)
      return jnp.sqrt(to_cloud.mean() + self.coverage_weight * to_decoded.mean())

    return chunking.map_clouds(compute_cloud_loss, decoded, clouds).mean()

  def compute_metric(
    self, network: Network, cloud: Cloud, label: Label, fraction: float
  ) -> Float[Array, ""]:
    """Returns the CD between `cloud` and its reconstruction."""
    return distances.chamfer(network(cloud), cloud)


@dataclasses.dataclass(frozen=True)
class Likelihood(Reconstruction):
  """Minus the log-likelihood of a cloud's points under the flow of its latent.

  Attributes:
    points: The number of points of each cloud that the likelihood is computed on.
    blur: The standard deviation of their noise, which bounds a flat surface's density.
  """

  points: int = 2048
  blur: float = 0.005

  def compute_loss(
    self,
    network: Any,
    clouds: Clouds,
    labels: Labels,
    key: PRNGKeyArray,
    fraction: float,
  ) -> Float[Array, ""]:
    """Returns the loss in nats per coordinate."""
    order_key, blur_key, probe_key = jax.random.split(key, 3)
    clouds = jax.random.permutation(order_key, clouds, axis=1)
    sample = clouds[:, -self.points :]
    sample += self.blur * jax.random.normal(blur_key, sample.shape)
    probes = jax.random.rademacher(probe_key, sample.shape, sample.dtype)
    latent, _ = network.encode(clouds)
    noise, log_determinants = network.to_noise(latent, sample, probes)
    return -jax.scipy.stats.norm.logpdf(noise).mean() - log_determinants.mean() / 3


@dataclasses.dataclass(frozen=True)
class Upsampling(Reconstruction):
  """The distance between a cloud and what is upsampled from a quarter of its points.

  The cloud is first halved in size, which makes that quarter as dense as a whole one.
  So the data needs no denser sampling than the clouds that will be upsampled.
  """

  def compute_loss(
    self,
    network: Network,
    clouds: Clouds,
    labels: Labels,
    key: PRNGKeyArray,
    fraction: float,
  ) -> Float[Array, ""]:
    """Returns the Chamfer loss of noisy clouds, shifted anywhere in the unit ball."""
    order_key, stretch_key, noise_key = jax.random.split(key, 3)
    shuffled = jax.random.permutation(order_key, clouds, axis=1)
    clouds = stretch_clouds(shuffled / 2, stretch_key, 1.25, 0.5)
    sparse = clouds[:, : clouds.shape[1] // pu_net.UPSAMPLING_RATIO]
    sparse += _UPSAMPLING_NOISE * jax.random.normal(noise_key, sparse.shape)
    return self._compute_chamfer_loss(network(sparse), clouds)

  def compute_metric(
    self, network: Network, cloud: Cloud, label: Label, fraction: float
  ) -> Float[Array, ""]:
    """Returns the CD between `cloud` and its upsampled first quarter, at full scale."""
    sparse = cloud[: len(cloud) // pu_net.UPSAMPLING_RATIO]
    return distances.chamfer(2 * network(sparse / 2), cloud)


def _get_subsample_size(
  network: Network, clouds: Float[Array, "*b n 3"], fraction: float
) -> int:
  """Returns `fraction` of the point count, but at least the network's centre count."""
  centers = [network.config.get(name, 0) for name in ("num_centers", "num_patches")]
  return max(validation.MIN_POINTS, *centers, round(fraction * clouds.shape[-2]))
