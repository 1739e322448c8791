"""The import of AOF's public autoencoder."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import pcjax
from pcjax.models import registry


def test_public_autoencoder_reconstructs_as_in_pytorch(shared, tmp_path):
  [file] = (shared / "checkpoints/aof_autoencoder_mn40").glob("*.pth")
  pcjax.import_torch(file, tmp_path)
  clouds = pcjax.load_clouds(
    shared / "data/modelnet40/ply_data_test1.h5", limit=32
  ).clouds
  decoded = jax.jit(lambda network: network(clouds))(pcjax.load_autoencoder(tmp_path))
  squared_distances = [
    cdist(a, b, "sqeuclidean") for a, b in zip(decoded, clouds, strict=True)
  ]
  loss = np.mean(
    [each.min(0).mean() + each.min(1).mean() for each in squared_distances]
  )
  assert loss == pytest.approx(0.0048, abs=5e-5)


@pytest.fixture(scope="module")
def network():
  return registry.build_network(
    "pointnet", {"num_classes": 4, "transforms": 0, "dropout": 0.0}
  )
