"""PointFlow's autoencoder (Yang et al., 2019): a latent, and a flow of each point.

The flow maps a cloud's points to Gaussian noise, and decoding runs it backwards.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pcjax.models.layers import dense
from pcjax.models.layers.dropout import TrainingKey
from pcjax.models.network import Network, Rate, Settings
from pcjax.options import Count
from pcjax.types import BatchedCloud

Latent = Float[Array, "*batch d"]

_MAX_ADAPTIVE_STEPS = 1024


class _BoundLayer(NamedTuple):
  """A `_GatedLayer` for one latent. The adjoint method needs explicit arrays."""

  kernel: Float[Array, "a b"]
  bias: Float[Array, " b"]
  intercept: Float[Array, "*batch 1 2*b"]
  slope: Float[Array, " 2*b"]

  def __call__(self, time: Float[Array, ""], x: Float[Array, "*batch n a"]) -> Array:
    gate, shift = jnp.split(self.intercept + time * self.slope, 2, axis=-1)
    # With the gate on the kernel, its gradient needs no slow sum over all the points.
    gate = jax.nn.sigmoid(gate)
    return x @ (self.kernel * gate) + (self.bias * gate + shift)


class _GatedLayer(nnx.Module):
  """An affine map with an output gate and shift that depend on time and latent."""

  def __init__(
    self, in_width: int, out_width: int, latent_size: int, *, rngs: nnx.Rngs
  ) -> None:
    self.layer = dense.build_linear(in_width, out_width, gain=3.0, rngs=rngs)
    self.from_latent = dense.build_linear(latent_size, 2 * out_width, rngs=rngs)
    self.from_time = nnx.Param(jax.random.normal(rngs.params(), (2 * out_width,)))

  def bind_latent(self, latent: Latent) -> _BoundLayer:
    intercept = self.from_latent(latent)[..., None, :]
    kernel, bias = self.layer.kernel[...], self.layer.get_bias()
    return _BoundLayer(kernel, bias, intercept, self.from_time[...])


VectorField = tuple[list[_BoundLayer], Float[Array, ""]]  # Layers and flow duration.


def _compute_velocity(
  progress: Float[Array, ""], x: BatchedCloud, field: VectorField
) -> BatchedCloud:
  (*hidden, last), duration = field
  for layer in hidden:
    x = jnp.tanh(layer(progress * duration, x))
  return duration * last(progress * duration, x)


def _compute_reverse_velocity(
  progress: Float[Array, ""], x: BatchedCloud, field: VectorField
) -> BatchedCloud:
  return -_compute_velocity(1 - progress, x, field)


def _compute_velocity_and_divergence(
  progress: Float[Array, ""],
  state: tuple[BatchedCloud, Array],
  args: tuple[VectorField, BatchedCloud],
) -> tuple[BatchedCloud, Float[Array, "*batch n"]]:
  field, probes = args
  velocity, tangent = jax.jvp(
    lambda x: _compute_velocity(progress, x, field), state[:1], (probes,)
  )
  return velocity, (tangent * probes).sum(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PointFlowSettings(Settings):
  """The defaults are the published size.

  Attributes:
    num_points: The decoded point count, which is independent of the input's.
    latent_size: The length of the latent.
    encoder_width: The width of the encoder's first layer.
    width: The width of the flow's three hidden layers.
    tolerance: The tolerance of the adaptive Dormand-Prince solver, or 0 to use `steps`.
    steps: The number of equal steps of that solver.
  """

  num_points: Count = 1024
  latent_size: Count = 128
  encoder_width: Count = 128
  width: Count = 512
  tolerance: Rate = 1e-5
  steps: Count = 3


class PointFlow(Network):
  """A PointNet computes the latent, which conditions a continuous normalising flow."""

  architecture = "point_flow"
  kind = "autoencoder"
  settings: PointFlowSettings

  def create_layers(self, settings: PointFlowSettings, rngs: nnx.Rngs) -> None:
    w, width, latent_size = settings.encoder_width, settings.width, settings.latent_size
    self.shared = dense.build_stack((3, w, w, 2 * w), rngs=rngs)
    self.pooled = dense.Dense(2 * w, 4 * w, rngs=rngs)
    self.head = dense.build_stack((4 * w, 2 * w, latent_size), rngs=rngs)
    self.out = dense.build_linear(latent_size, latent_size, rngs=rngs)
    widths = itertools.pairwise((3, width, width, width, 3))
    self.flow = nnx.List([_GatedLayer(a, b, latent_size, rngs=rngs) for a, b in widths])
    # The affine maps before and after the flow, as log-scales and shifts.
    self.log_scales = nnx.Param(jnp.array([[1.2] * 3, [0.0] * 3]))
    self.shifts = nnx.Param(jnp.zeros((2, 3)))
    self.root_of_duration = nnx.Param(jnp.ones(1))

  def encode(self, points: BatchedCloud) -> tuple[Latent, None]:
    """Returns the latent, and None as the decoder's context."""
    subset = points[..., : max(1, round(self.point_fraction * points.shape[-2])), :]
    pooled = self.pooled.apply_and_max_pool(dense.apply_with_relu(self.shared, subset))
    return self.out(dense.apply_with_relu(self.head, pooled)), None

  def decode(self, latent: Latent, context: None = None) -> BatchedCloud:
    """Returns the inverse flow of one fixed noise sample."""
    shape = self.settings.num_points, 3
    noise = jax.random.normal(jax.random.key(0), shape, jnp.float32)
    return self.from_noise(latent, noise + jnp.zeros_like(latent[..., None, :1]))

  def from_noise(self, latent: Latent, noise: BatchedCloud) -> BatchedCloud:
    """The inverse of `to_noise`."""
    scales = jnp.exp(self.log_scales[...])
    x = (noise - self.shifts[1]) / scales[1]
    x = self._solve_ode(_compute_reverse_velocity, x, self._build_field(latent))
    return (x - self.shifts[0]) / scales[0]

  def to_noise(
    self, latent: Latent, points: BatchedCloud, probes: BatchedCloud
  ) -> tuple[BatchedCloud, Float[Array, "*batch n"]]:
    """Returns the flow of `points`, and Hutchinson's estimate of each log-determinant.

    It is unbiased if the `probes` have the identity as their covariance.
    """
    scales = jnp.exp(self.log_scales[...])
    start = points * scales[0] + self.shifts[0], jnp.zeros_like(points[..., 0])
    x, log_determinants = self._solve_ode(
      _compute_velocity_and_divergence, start, (self._build_field(latent), probes)
    )
    return x * scales[1] + self.shifts[1], log_determinants + self.log_scales[...].sum()

  def __call__(self, points: BatchedCloud, key: TrainingKey = None) -> BatchedCloud:
    """Returns the reconstruction, which is deterministic."""
    return self.decode(*self.encode(points))

  def _build_field(self, latent: Latent) -> VectorField:
    return [layer.bind_latent(latent) for layer in self.flow], self.root_of_duration[
      0
    ] ** 2

  def _solve_ode(self, derivative: Callable[..., Any], start: Any, args: Any) -> Any:
    """Returns the state after integrating `derivative` over progress from 0 to 1."""
    import diffrax  # Slow to import, and only this network needs it.

    tolerance, steps = self.settings.tolerance, self.settings.steps
    controller: Any = diffrax.ConstantStepSize()
    if tolerance:
      controller = diffrax.PIDController(rtol=tolerance, atol=tolerance)
    solution = diffrax.diffeqsolve(
      diffrax.ODETerm(derivative),
      diffrax.Dopri5(),
      t0=0.0,
      t1=1.0,
      dt0=1 / steps,
      y0=start,
      args=args,
      adjoint=diffrax.BacksolveAdjoint(),
      stepsize_controller=controller,
      max_steps=_MAX_ADAPTIVE_STEPS if tolerance else steps,
      throw=False,  # A failed solve returns infinities, which never count as success.
    )
    return jax.tree.map(lambda saved: saved[0], solution.ys)
