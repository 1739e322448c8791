"""MiniPert: minimal adversarial examples, with a gate on each point's displacement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from pcjax.attacks import constraints, losses
from pcjax.attacks.base import define_attack
from pcjax.attacks.criteria import Criterion
from pcjax.attacks.optimization import START_NOISE, minimize
from pcjax.attacks.options import Budget, MaybeCount, Scalar, Steps
from pcjax.attacks.result import FinalCloud
from pcjax.attacks.spec import AttackSpec
from pcjax.geometry import distances
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud


class _Params(NamedTuple):
  gates: Float[Array, " n"]
  offsets: Cloud


@define_attack(AttackSpec("sparse", "move_some", "published"))
def mini_pert(
  model: Classifier,
  goal: Criterion,
  points: Cloud,
  key: PRNGKeyArray,
  *,
  epsilon: Budget = None,
  max_points: MaybeCount = None,
  steps: Steps = 250,
  learning_rate: Scalar = 0.01,
  sparsity_weight: Scalar = 0.15,
  hausdorff_weight: Scalar = 50.0,
) -> FinalCloud:
  """MiniPert (Kim et al., 2021): moves few points, by a penalty on per-point gates.

  Half of the gates start near 1, and need about 100 steps to reach 0, where they stay.

  Args:
    max_points: If set, only that many points move: those with the largest gates.
    sparsity_weight: The weight of the gates' sum.
    hausdorff_weight: The weight of HD.
  """
  open_key, gate_key, noise_key, descent_key, prediction_key = jax.random.split(key, 5)

  def apply_params(params: _Params) -> Cloud:
    gates = jnp.clip(params.gates, 0, 1)
    if max_points is not None and max_points < len(points):
      indices = jax.lax.top_k(params.gates, max_points)[1]
      gates = jnp.zeros_like(gates).at[indices].set(gates[indices])
    return points + constraints.clip_moves(gates[:, None] * params.offsets, epsilon)

  def compute_loss(params: _Params, key: PRNGKeyArray) -> Float[Array, ""]:
    cloud = apply_params(params)
    hausdorff = distances.chamfer_and_hausdorff(cloud, points, approximate=True)[1]
    penalty = sparsity_weight * jnp.clip(params.gates, 0, 1).sum()
    penalty += hausdorff_weight * hausdorff
    return losses.margin(model.search(cloud, key), goal) + penalty

  jitter = jax.random.uniform(gate_key, (len(points),), points.dtype)
  is_open = jax.random.bernoulli(open_key, shape=jitter.shape)
  start = _Params(
    jnp.where(is_open, 0.9999 + 0.99e-4 * jitter, 1e-5 * jitter),
    START_NOISE * jax.random.normal(noise_key, points.shape, points.dtype),
  )
  params = minimize(
    compute_loss,
    descent_key,
    start=start,
    optimizer=optax.adam(learning_rate),
    steps=steps,
    draws=model.draws,
  )
  return FinalCloud(apply_params(params), prediction_key)
