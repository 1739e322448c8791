"""CurveNet's curve grouping and curve aggregation (Xiang et al., 2021)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pcjax.models.layers import activations, dense, grouping, normalization
from pcjax.models.numerics import exact_matmul


class CurveGrouping(nnx.Module):
  """Walks on the neighbour graph, under a learned policy.

  Each step takes the candidate with the highest score. Its derivative is that of the
  softmax of the scores (the straight-through estimator), in training and evaluation.
  """

  def __init__(
    self, width: int, num_curves: int, curve_length: int, *, rngs: nnx.Rngs
  ) -> None:
    self.gate = dense.build_linear(width, 1, bias=False, rngs=rngs)
    self.policy = dense.Dense(2 * width, 1, bias=False, rngs=rngs)
    self.momentum = dense.Dense(2 * width, 2, bias=False, rngs=rngs)
    self.num_curves, self.curve_length = num_curves, curve_length

  def __call__(
    self, x: Float[Array, "*batch n c"], graph: Int[Array, "*batch n k"]
  ) -> Float[Array, "*batch curves length c"]:
    """Returns the gated features along each curve, without its start point."""
    gates = jax.nn.sigmoid(self.gate(x))
    x *= gates
    indices = select_start_indices(gates[..., 0], self.num_curves)
    current = descriptor = grouping.gather_rows(x, indices)
    steps = []
    for step in range(self.curve_length):
      candidate_indices = grouping.gather_rows(graph, indices)
      candidates = grouping.gather_rows(x, candidate_indices)
      if step:
        descriptor = self._update_descriptor(descriptor, current)
      scores = self._score_candidates(candidates, descriptor)
      if step:
        scores *= _compute_crossover_factors(descriptor, current, candidates)
      is_selected = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool)
      probabilities = jax.nn.softmax(scores)
      weights = is_selected + (probabilities - lax.stop_gradient(probabilities))
      current = (weights[..., None] * candidates).sum(-2)
      indices = jnp.where(is_selected, candidate_indices, 0).max(-1)
      steps.append(current)
    return jnp.stack(steps, -2)

  def _score_candidates(
    self,
    candidates: Float[Array, "*batch curves k c"],
    descriptor: Float[Array, "*batch curves c"],
  ) -> Float[Array, "*batch curves k"]:
    """`policy([candidate, descriptor])`, without the concatenation."""
    on_candidate, on_descriptor = jnp.split(self.policy.kernel[:, 0], 2)
    product = (candidates * on_candidate).sum(-1)
    product += (descriptor * on_descriptor).sum(-1, keepdims=True)
    scale, shift = self.policy.get_scale_and_shift(
      lambda: normalization.compute_moments(product[..., None])
    )
    return product * scale + shift

  def _update_descriptor(
    self,
    descriptor: Float[Array, "*batch curves c"],
    current: Float[Array, "*batch curves c"],
  ) -> Float[Array, "*batch curves c"]:
    """Returns a weighted sum of `current` and `descriptor`."""
    weights = jax.nn.softmax(self.momentum(jnp.concatenate([current, descriptor], -1)))
    # The public code reshapes [2, curves] to [curves, 2] without a transpose, so each
    # curve uses the weights of two others. Its checkpoints were trained that way.
    weights = weights.mT.reshape(weights.shape)
    return weights[..., :1] * current + weights[..., 1:] * descriptor


class CurveAggregation(nnx.Module):
  """Attention from each point to summaries of the curves, as a residual branch.

  Index 0 of `keys` and `values` is for the summary of each curve (inter-curve), and
  index 1 is for the summary of each step over all curves (intra-curve).
  """

  def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
    half = width // 2
    self.score = dense.build_linear(width, 1, bias=False, rngs=rngs)
    self.query = dense.build_linear(width, half, bias=False, rngs=rngs)
    self.keys = nnx.List(
      [dense.build_linear(width, half, bias=False, rngs=rngs) for _ in range(2)]
    )
    self.values = nnx.List(
      [dense.build_linear(half, half, bias=False, rngs=rngs) for _ in range(2)]
    )
    self.out = dense.Dense(2 * half, width, bias=False, rngs=rngs)

  def __call__(
    self, x: Float[Array, "*batch n c"], curves: Float[Array, "*batch curves length c"]
  ) -> Float[Array, "*batch n c"]:
    scores, queries, attended = self.score(curves), self.query(x), []
    for axis, key, value in zip((-2, -3), self.keys, self.values, strict=True):
      keys = key((curves * jax.nn.softmax(scores, axis)).sum(axis))
      weights = jax.nn.softmax(exact_matmul(queries, keys.mT))
      attended.append(exact_matmul(weights, value(keys)))
    return activations.leaky_relu(x + self.out(jnp.concatenate(attended, -1)))


def select_start_indices(
  gates: Float[Array, "*batch n"], count: int
) -> Int[Array, "*batch count"]:
  """Returns the indices of the `count` largest `gates`: sorted, but the smallest last.

  The order affects the logits (see `_update_descriptor`). This is the order of
  PyTorch's unsorted `topk` on CUDA, where the public checkpoints run.
  """
  indices = lax.top_k(lax.stop_gradient(gates), count)[1]
  return jnp.concatenate([jnp.sort(indices[..., :-1]), indices[..., -1:]], -1)


def _compute_crossover_factors(
  descriptor: Float[Array, "*batch curves c"],
  current: Float[Array, "*batch curves c"],
  candidates: Float[Array, "*batch curves k c"],
) -> Float[Array, "*batch curves k"]:
  """`clip(1 + cosine, 0, 1)` of the turn to each candidate, without a gradient."""
  direction = lax.stop_gradient(current - descriptor)[..., None, :]
  displacements = lax.stop_gradient(candidates - current[..., None, :])
  norms = jnp.linalg.norm(direction, axis=-1) * jnp.linalg.norm(displacements, axis=-1)
  return jnp.clip(
    1 + (direction * displacements).sum(-1) / jnp.maximum(norms, 1e-8), 0, 1
  )
