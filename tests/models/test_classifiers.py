"""The properties that every classifier has, at a tiny size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from pcjax.models import registry
from pcjax.models.intermediates import Recorder
from pcjax.models.layers import dense
from pcjax.models.network import (
  freeze_for_inference,
  set_numerics,
)
from pcjax.models.numerics import Numerics
from tests.support import toys
from tests.support.network_references import (
  build_tiny_network,
)

pytestmark = [
  pytest.mark.usefixtures("quick_compile"),
  pytest.mark.parametrize("architecture", registry.CLASSIFIERS),
]

CLOUDS = 0.5 * toys.make_clouds(8)  # Dense enough for balls to have several members.
BATCH = CLOUDS.reshape(2, 4, -1, 3)


class ChannelRecorder(Recorder):
  """Adds the offset to every second channel; a layer norm cancels a uniform one."""

  def record_early(self, x):
    self.offset *= np.arange(x.shape[-1]) % 2
    return super().record_early(x)


def sum_margins(logits):
  return (logits[..., 0] - logits[..., 1]).sum()


@jax.jit
def differentiate_exact(network, clouds):
  """Returns the logits and the input gradient, with unfolded norms."""
  logits, pull_back = jax.vjp(network, clouds)
  return logits, pull_back(jax.grad(sum_margins)(logits))[0]


@functools.partial(jax.jit, static_argnums=1)
def differentiate_search(network, numerics, cloud, offset):
  """Returns the input gradient, and the intermediates with the logits."""

  def compute_margin(cloud):
    recorder = ChannelRecorder(offset)
    logits = freeze_for_inference(network, numerics)(cloud, None, recorder)
    return sum_margins(logits), {"logits": logits, **recorder.features}

  return jax.grad(compute_margin, has_aux=True)(cloud)


def run_exact(architecture):
  """Returns the flattened logits and gradient of each of `CLOUDS`."""
  outputs = differentiate_exact(build_tiny_network(architecture), BATCH)
  return [np.reshape(array, (len(CLOUDS), -1)) for array in jax.device_get(outputs)]


def run_search(architecture, numerics):
  """Returns the same as `run_exact`, from one call per cloud as in an attack."""
  network = build_tiny_network(architecture)
  outputs = [differentiate_search(network, numerics, cloud, 0.0) for cloud in CLOUDS]
  logits = np.stack([features["logits"] for _, features in outputs])
  return logits, np.stack([np.ravel(gradient) for gradient, _ in outputs])


def compute_relative_errors(actual, expected):
  return [
    np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)
    for a, b in zip(actual, expected, strict=True)
  ]


class EmulatedBfloat16(Numerics):
  """Rounds the same operands, but is differentiated by JAX's own float32 rules."""

  def matmul(self, x, kernel):
    if self._uses_bfloat16(x.size // x.shape[-1], kernel):
      x, kernel = (
        a + jax.lax.stop_gradient(jax.lax.reduce_precision(a, 8, 7) - a)
        for a in (x, kernel)
      )
    return jnp.matmul(x, kernel, precision="highest")


def test_clouds_under_two_batch_axes_are_independent(architecture):
  network = build_tiny_network(architecture)
  # Larger clouds would deepen a shared Hilbert curve and increase a shared deviation.
  other_batch = 6 * BATCH
  other_batch[1, 2] = BATCH[1, 2]
  first, second = (
    jax.device_get(differentiate_exact(network, batch))
    for batch in (BATCH, other_batch)
  )
  assert first[0].shape == (2, 4, 40)
  for before, after in zip(first, second, strict=True):
    np.testing.assert_array_equal(after[1, 2], before[1, 2])
    assert not np.allclose(after[0, 0], before[0, 0])


def test_float32_search_form_has_the_exact_gradient(architecture):
  logit_errors, gradient_errors = compute_relative_errors(
    run_search(architecture, Numerics(approximate=True)), run_exact(architecture)
  )
  assert logit_errors.max() < 1e-4
  assert np.median(gradient_errors) < 1e-3
  assert gradient_errors.max() < 2e-2  # A near-tie may select another point.


@pytest.mark.slow
@pytest.mark.cpu_only  # An accelerator also rounds the products that select an argmax.
def test_bfloat16_search_form_has_the_gradient_of_its_rounded_function(architecture):
  settings = {"approximate": True, "bfloat16_from": 8 * 8}
  actual = run_search(architecture, Numerics(**settings))
  expected = run_search(architecture, EmulatedBfloat16(**settings))
  _, gradient_errors = compute_relative_errors(actual, expected)
  assert 0 < np.median(gradient_errors) < 1e-2
  # Rounding changes some maxima and neighbours, so the exact gradient is farther away.
  logit_errors, gradient_errors = compute_relative_errors(
    actual, run_exact(architecture)
  )
  assert np.median(logit_errors) < 5e-2
  assert np.median(gradient_errors) < 0.7


def test_intermediates_come_from_the_pass_that_computes_the_logits(architecture):
  network, numerics = build_tiny_network(architecture), Numerics(approximate=True)
  differentiate = functools.partial(differentiate_search, network, numerics, CLOUDS[0])
  plain = jax.device_get(differentiate(0.0)[1])
  shifted = jax.device_get(differentiate(-0.5)[1])
  assert ("pointwise" in plain) == (architecture in ("pointnet", "dgcnn"))
  [last_layer] = [
    layer
    for _, layer in nnx.iter_modules(network)
    if isinstance(layer, dense.Dense) and layer.kernel.shape[1] == 40
  ]
  kernel, bias = jax.device_get((last_layer.kernel[...], last_layer.bias[...]))
  expected = plain["embedding"] @ kernel + bias
  np.testing.assert_allclose(plain["logits"], expected, rtol=1e-4, atol=1e-3)
  offset = -0.5 * (np.arange(plain["early"].shape[-1]) % 2)
  np.testing.assert_allclose(shifted["early"], plain["early"] + offset, atol=1e-4)
  assert np.abs(shifted["logits"] - plain["logits"]).max() > 1e-2


@pytest.mark.slow
def test_second_derivatives_are_finite_with_repeated_points(architecture):
  @jax.jit
  def differentiate_twice(network, points):
    gradient_fn = jax.grad(lambda points: jnp.square(network(points)).sum())
    return jax.jvp(gradient_fn, (points,), (CLOUDS[1],))

  network = build_tiny_network(architecture)
  for distinct_count in (1, 5, 32):
    points = np.resize(CLOUDS[0, :distinct_count], CLOUDS[0].shape)
    assert np.isfinite(differentiate_twice(network, points)).all()
  assert np.any(differentiate_twice(network, CLOUDS[0])[1])


@pytest.mark.slow
def test_training_mode_updates_every_layer_and_lowers_the_loss(architecture):
  network = nnx.clone(build_tiny_network(architecture))
  network.train()
  set_numerics(network, Numerics(approximate=True, bfloat16_from=16 * 16))
  graph, parameters, statistics = nnx.split(network, nnx.Param, nnx.BatchStat)

  @jax.jit
  @functools.partial(jax.value_and_grad, has_aux=True)
  def compute_loss(parameters):
    model = nnx.merge(graph, parameters, statistics, copy=True)
    losses = optax.softmax_cross_entropy_with_integer_labels(
      model(CLOUDS), np.arange(8)
    )
    return losses.mean(), nnx.state(model, nnx.BatchStat)

  parameters = initial_parameters = jax.device_get(parameters)
  (first_loss, new_statistics), gradients = jax.device_get(compute_loss(parameters))
  for gradient in jax.tree.leaves(gradients):
    assert np.isfinite(gradient).all()
    assert gradient.ndim == 1 or np.any(gradient)  # This includes CurveNet's policy.
  assert not any(
    jax.tree.leaves(jax.tree.map(np.array_equal, statistics, new_statistics))
  )

  for _ in range(15):
    parameters = jax.tree.map(
      lambda value, gradient: value - 3e-3 * np.sign(gradient), parameters, gradients
    )
    (loss, _), gradients = jax.device_get(compute_loss(parameters))
  assert loss < 0.9 * first_loss

  def compute_scaled_loss(factor):
    """Batch statistics cancel a factor on every kernel that has a norm."""
    scaled = nnx.merge(graph, initial_parameters, statistics, copy=True)
    for _, layer in nnx.iter_modules(scaled):
      if isinstance(layer, dense.Dense) and layer.norm is not None:
        layer.kernel.set_value(factor * layer.kernel.get_value())
    return float(compute_loss(nnx.state(scaled, nnx.Param))[0][0])

  assert compute_scaled_loss(2**10) == pytest.approx(compute_scaled_loss(2**12), 1e-2)
