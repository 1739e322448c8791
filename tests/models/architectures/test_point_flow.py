"""PointFlow's continuous normalising flow."""

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import integrate, special

import pcjax
from pcjax.models import checkpoints, registry
from tests.support import toys
from tests.support.network_references import build_abstract_network
from tests.support.toys import KEY

POINTS = toys.make_clouds(1, points=5)[0]
LATENT = np.float32(np.random.default_rng(0).normal(size=8))
TINY_CONFIG = {"num_points": 16, "latent_size": 8, "encoder_width": 4, "width": 8}


def integrate_with_scipy(network, point):
  """Solves the paper's equations, with the log-determinant by finite differences."""
  weights = {k: np.float64(v[...]) for k, v in get_variables(network).items()}

  def compute_velocity(time, x):
    for index in range(4):
      layer = {k[7:]: v for k, v in weights.items() if k.startswith(f"flow.{index}.")}
      conditioning = LATENT @ layer["from_latent.kernel"] + layer["from_latent.bias"]
      gate, shift = np.split(conditioning + time * layer["from_time"], 2)
      x = (x @ layer["layer.kernel"] + layer["layer.bias"]) * special.expit(
        gate
      ) + shift
      x = np.tanh(x) if index < 3 else x
    return x

  def to_noise(x):
    scales, shifts = np.exp(weights["log_scales"]), weights["shifts"]
    span = 0, weights["root_of_duration"][0] ** 2
    path = integrate.solve_ivp(
      compute_velocity, span, x * scales[0] + shifts[0], rtol=1e-10, atol=1e-12
    )
    return path.y[:, -1] * scales[1] + shifts[1]

  jacobian = [
    (to_noise(point + h) - to_noise(point - h)) / 2e-4 for h in 1e-4 * np.eye(3)
  ]
  return to_noise(point), np.linalg.slogdet(jacobian)[1]


def get_variables(network):
  return {
    checkpoints.format_key(k): v for k, v in nnx.to_flat_state(nnx.state(network))
  }


@pytest.mark.parametrize("tolerance", [0.0, 1e-5])
def test_flow_and_log_determinant_match_scipy_and_invert(tolerance):
  network = registry.build_network("point_flow", TINY_CONFIG | {"tolerance": tolerance})
  network.root_of_duration[...] *= 0.8
  network.shifts[...] += 0.1
  # The mean of the estimates from these three probes is exact.
  probes = np.float32(np.sqrt(3) * np.eye(3)[:, None] + 0 * POINTS)
  noise, estimates = network.to_noise(LATENT, np.stack([POINTS] * 3), probes)
  expected, log_determinants = zip(
    *(integrate_with_scipy(network, p) for p in POINTS), strict=True
  )
  np.testing.assert_allclose(noise[0], expected, atol=1e-3)
  np.testing.assert_allclose(estimates.mean(0), log_determinants, atol=1e-3)
  np.testing.assert_allclose(network.from_noise(LATENT, noise[0]), POINTS, atol=1e-3)


def test_published_parameter_counts():
  network = build_abstract_network("point_flow", {})
  sizes = {k: v.get_value().size for k, v in get_variables(network).items()}
  parameter_sizes = {
    k: n for k, n in sizes.items() if not k.endswith((".mean", ".var"))
  }
  flow_size = sum(
    n
    for k, n in parameter_sizes.items()
    if k.startswith(("flow", "log", "shifts", "root"))
  )
  assert sum(parameter_sizes.values()) - flow_size == 365_184
  assert (
    flow_size - (3 * 512 + 3) == 927_513
  )  # Here a layer's shift has a bias as well.


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_bundled_flow_reconstructs_and_supports_cosa(pointnet, shapes):
  flow, chair = pcjax.load_autoencoder("point_flow"), shapes.clouds[0]
  decoded = jax.jit(lambda flow: flow(chair))(flow)
  distances = [pcjax.metrics.chamfer(decoded, cloud) for cloud in shapes.clouds]
  assert np.argmin(distances) == 0
  assert distances[0] < 8e-3
  prior = pcjax.Prior(flow, np.zeros((40, 1, 128), np.float32))
  options = {"prior": prior, "base_subspace": False, "steps": 150}
  assert pcjax.attacks.cosa(pointnet, chair, shapes.labels[0], KEY, **options).success
