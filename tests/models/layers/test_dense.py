"""Dense layers, their batch norm and their max pooling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from pcjax.models.layers import dense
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
def test_argmax_pooling_equals_the_plain_maximum(approximate):
  layer = randomize_norm(dense.Dense(3, 24, rngs=nnx.Rngs(0)))
  layer.eval()
  fast = freeze_for_inference(layer, Numerics(approximate=approximate))
  x = jnp.asarray(toys.make_clouds(2))
  assert_same_function(fast.apply_and_max_pool, lambda x: layer(x).max(-2), x, 1e-5)


@pytest.mark.parametrize("approximate", [False, True])
def test_blockwise_pooling_of_a_large_cloud_equals_the_plain_maximum(approximate):
  layer = dense.build_linear(3, 50, rngs=nnx.Rngs(0))
  layer.numerics = Numerics(approximate=approximate)
  points = jnp.asarray(toys.make_clouds(1, points=2501)[0])
  pooled = jax.jit(lambda points: layer.apply_and_max_pool(points))
  plain = jax.jit(lambda points: layer(points).max(0))
  np.testing.assert_allclose(pooled(points), plain(points), rtol=1e-4, atol=1e-6)
  if not approximate:
    gradients = (jax.grad(lambda p, f=f: f(p).sum())(points) for f in (pooled, plain))
    np.testing.assert_allclose(*gradients, atol=1e-6)


def test_pooled_layer_in_training_mode_equals_flax_batch_norm():
  layer = randomize_norm(dense.Dense(3, 24, rngs=nnx.Rngs(0)))
  norm = nnx.BatchNorm(24, momentum=0.9, rngs=nnx.Rngs(0))
  for name in ("scale", "bias", "mean", "var"):
    getattr(norm, name)[...] = getattr(layer.norm, name)[...]
  x = jnp.asarray(toys.make_clouds(4, points=32))
  np.testing.assert_allclose(
    layer.apply_and_max_pool(x), norm(x @ layer.kernel[...]).max(1), atol=1e-4
  )
  np.testing.assert_allclose(layer.norm.mean[...], norm.mean[...], atol=1e-6)
  np.testing.assert_allclose(layer.norm.var[...], norm.var[...], atol=1e-6)


@pytest.mark.cpu_only
def test_devices_share_their_batch_statistics():
  x = np.float32(np.random.default_rng(0).normal([[[0]], [[5]]], size=(2, 4, 3)))
  layer = dense.Dense(3, 5, rngs=nnx.Rngs(0))
  expected = nnx.clone(layer)(x)
  layer.norm.device_axis = "devices"
  actual = jax.pmap(lambda x: nnx.clone(layer)(x), axis_name="devices")(x)
  np.testing.assert_allclose(actual, expected, atol=1e-4)
