"""DUP-Net and its upsampler, PU-Net."""

import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import pcjax
from pcjax import defenses
from pcjax.models import registry
from tests.support.toys import KEY


def apply_defense(defense, cloud, key=KEY, **options):
  """Returns the cloud that the defended model receives."""
  return np.asarray(defense(jnp.ravel, **options)(cloud, key)).reshape(-1, 3)


def test_equals_pu_net_if_sor_removes_nothing(shapes):
  cloud, upsampler = shapes.clouds[0][:128], pcjax.load_upsampler()
  dense = np.asarray(jax.jit(lambda network: network(cloud))(upsampler))
  received = {
    output: apply_defense(defenses.dup_net, cloud, alpha=1e9, output=output)
    for output in ("all", "first", "fps")
  }
  np.testing.assert_allclose(received["all"], dense, atol=1e-6)
  np.testing.assert_allclose(received["first"], dense[:128], atol=1e-6)
  np.testing.assert_allclose(
    received["fps"], dense[pcjax.geometry.farthest_points(dense, 128)], atol=1e-6
  )
  model = defenses.dup_net(jnp.ravel, alpha=1e9)
  gradient = jax.jit(jax.grad(lambda x: model.search(x, KEY).sum()))(cloud)
  np.testing.assert_array_equal(gradient, 4)


def test_bundled_pu_net_improves_surface_coverage(shapes):
  surfaces = pcjax.sample_shapes(num_points=8192).clouds
  upsample = jax.jit(lambda network, cloud: network(cloud))
  for surface in surfaces[:2]:
    sparse = surface[np.random.default_rng(0).permutation(8192)[:1024]]
    dense = upsample(pcjax.load_upsampler(), sparse)
    squared_distances, before = (
      cdist(surface, x, "sqeuclidean") for x in (dense, sparse)
    )
    assert squared_distances.min(1).mean() < 0.6 * before.min(1).mean()
    assert squared_distances.min(0).mean() < 0.4 * before.min(1).mean()


@pytest.mark.parametrize(
  ("dtype", "tolerance"),
  [(np.float32, 1e-4), pytest.param(np.float64, 1e-9, marks=pytest.mark.slow)],
)
def test_pu_net_matches_pytorch(golden, dtype, tolerance):
  state, outputs = golden("pu_net")
  network = pcjax.import_torch(state)
  with jax.enable_x64(dtype is np.float64):
    network = jax.tree.map(lambda leaf: leaf.astype(dtype), network)
    actual = jax.jit(lambda network, x: network(x))(network, dtype(outputs["points"]))
  for row, expected in zip(np.asarray(actual), outputs["output"], strict=True):
    assert np.abs(row - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_public_pu_net_imports_and_defends(shared, run_cli):
  file = shlex.quote(str(shared / "checkpoints/ifdefense_punet/pu-in_1024-up_4.pth"))
  assert "--upsampler=imported" in run_cli(f"import --checkpoint={file} --out=imported")
  output = run_cli("predict --defense=dup_net --upsampler=imported --limit=2")
  assert "with imported" in output
  assert "Accuracy: 100.0%" in output
  assert "for classifiers" in run_cli(f"import --checkpoint={file} --out=o --up=z", 2)


@pytest.fixture(scope="module")
def network():
  return registry.build_network(
    "pointnet", {"num_classes": 4, "transforms": 0, "dropout": 0.0}
  )
