"""CoSA's autoencoder."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pcjax
from tests.support import toys
from tests.support.network_references import (
  build_abstract_network,
)


@pytest.mark.parametrize("center_count", [1, 8])
def test_decoder_accepts_any_center_count(center_count):
  config = {"num_points": 64, "num_patches": 4, "num_centers": center_count, "depth": 1}
  abstract = build_abstract_network("point_mae", config)
  network = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), abstract)
  network.eval()
  cloud = toys.make_clouds(1)[0]
  latent, centers = jax.jit(type(network).encode)(network, cloud)
  assert latent.shape == (384,)
  assert jax.eval_shape(type(network).decode, network, latent, centers).shape == (64, 3)
  farthest = cloud[pcjax.geometry.farthest_points(cloud, center_count)]
  expected = cloud.mean(0)[None] if center_count == 1 else farthest
  np.testing.assert_allclose(centers, expected, atol=1e-6)


def test_bundled_decoder_depends_on_its_latent(shapes):
  @jax.jit
  def compute_errors(autoencoder, clouds):
    latents, centers = autoencoder.encode(clouds)
    return [
      jax.vmap(pcjax.metrics.chamfer)(autoencoder.decode(x, centers), clouds)
      for x in (latents, jnp.roll(latents, 1, 0))
    ]

  autoencoder = pcjax.load_prior("modelnet40").autoencoder
  errors, swapped_errors = compute_errors(autoencoder, shapes.clouds)
  assert errors.mean() < 2e-3
  assert (swapped_errors > 1.3 * errors).all()
