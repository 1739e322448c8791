"""Builds CoSA's prior: k-means prototypes of each class's latents."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from scipy.cluster import vq

from pcjax.data.dataset import Dataset
from pcjax.runtime import batching


def encode_clouds(
  network: Any, data: Dataset, progress: bool
) -> Float[np.ndarray, "b d"]:
  """Returns each cloud's latent."""
  description = "encode" if progress else None
  return batching.map_rows(
    _encode_cloud, data.clouds, shared=network, batch_size=16, progress=description
  )


def compute_class_prototypes(
  latents: Float[np.ndarray, "b d"], data: Dataset, count: int, seed: int
) -> Float[np.ndarray, "classes count d"]:
  """Returns each class's prototypes, from the latents of `data`."""
  groups = (latents[data.labels == label] for label in range(data.num_classes))
  return np.stack([cluster_latents(group, count, seed) for group in groups])


def cluster_latents(
  latents: Float[np.ndarray, "n d"], count: int, seed: int
) -> Float[np.ndarray, "count d"]:
  """Returns the best k-means centres of 20 runs, padded with zeros to `count`."""
  centers, _ = vq.kmeans(latents, min(count, len(latents)), iter=20, rng=seed)
  return np.pad(centers, ((0, count - len(centers)), (0, 0)))


def _encode_cloud(points: jax.Array, network: Any, _: None) -> jax.Array:
  return network.encode(points)[0]
