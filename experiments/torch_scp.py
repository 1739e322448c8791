"""SCP in PyTorch: the algorithm of `pcjax.attacks.scp`, on a batch of clouds.

It has the same logit scale, Hessian block, Schur selection, rounds, early stopping and
float32 checks. Every step is a full forward and backward pass of the network.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from experiments import torch_baseline

Clouds = Float[Tensor, "b n 3"]
PerCloud = Float[Tensor, " b"]

_SAFETY_MARGIN = 1e-3
_CHECK_INTERVAL = 25
_POINTS_PER_PASS = 32


@dataclasses.dataclass(frozen=True)
class Options:
  """The options of `pcjax.attacks.scp` that this implementation has."""

  max_points: int
  start_points: int
  candidates: int
  tolerance: float
  rounds: int
  steps: int
  patience: int
  learning_rate: float
  chamfer_weight: float
  hausdorff_weight: float


def select_positive_definite_subset(
  hessian: Float[Tensor, "b 3*m 3*m"], tolerance: float, limit: int
) -> Bool[Tensor, "b m"]:
  """Accepts, in order, up to `limit` points whose Schur complement is positive."""
  identity = torch.eye(hessian.shape[1], device=hessian.device)
  complement = hessian + tolerance * identity
  is_accepted = torch.zeros_like(hessian[:, 0, ::3], dtype=torch.bool)
  for index in range(is_accepted.shape[1]):
    factor, error = torch.linalg.cholesky_ex(complement[:, :3, :3])
    is_accepted[:, index] = (error == 0) & (is_accepted.sum(1) < limit)
    rows = torch.linalg.solve_triangular(factor, complement[:, :3, 3:], upper=False)
    rows = torch.where(is_accepted[:, index, None, None], rows, 0)
    complement = complement[:, 3:, 3:] - rows.mT @ rows
  return is_accepted


def choose_points(
  compute_loss: Callable[[Clouds], PerCloud], clean: Clouds, options: Options
) -> tuple[Int[Tensor, "b n"], Int[Tensor, " b"]]:
  """Returns each cloud's points, accepted ones first, and the number accepted."""
  points = clean.clone().requires_grad_()
  [gradient] = torch.autograd.grad(
    compute_loss(points).sum(), points, create_graph=True
  )
  ranking = gradient.norm(dim=2).argsort(dim=1, descending=True, stable=True)
  indices = ranking[:, : options.candidates]
  coordinates, count = _take_points(gradient, indices).flatten(1), indices.shape[1]
  limit = min(options.start_points, options.max_points, count)
  hessian = clean.new_zeros(len(clean), 3 * count, 3 * count)
  is_accepted = torch.zeros_like(ranking, dtype=torch.bool)
  for start in range(0, count, _POINTS_PER_PASS):
    end, is_open = min(start + _POINTS_PER_PASS, count), is_accepted.sum(1) < limit
    if not is_open.any():
      break
    for row in range(3 * start, 3 * end):
      [product] = torch.autograd.grad(
        coordinates[:, row].sum(), points, retain_graph=True
      )
      hessian[:, row] = _take_points(product, indices).flatten(1)
    symmetric = hessian + hessian.mT
    symmetric /= symmetric.abs().amax((1, 2), keepdim=True).clamp(min=1e-30)
    block = symmetric[is_open, : 3 * end, : 3 * end]
    is_accepted[is_open, :end] = select_positive_definite_subset(
      block, options.tolerance, limit
    )
  order = (~is_accepted).byte().argsort(dim=1, stable=True)
  return ranking.gather(1, order), is_accepted.sum(1)


class Attack:
  """SCP on `network`. `compiled` is as for `torch_baseline.prepare_steps`."""

  def __init__(self, network: nn.Module, compiled: bool) -> None:
    self.network, self.compiled = network, compiled
    self.compute_objective = torch.compile(
      self._compute_objective, dynamic=False, disable=not compiled
    )

  def run(self, clean: Clouds, labels: Int[Tensor, " b"], options: Options) -> Clouds:
    """Returns the adversarial clouds, and the clean cloud where every round failed."""
    scale = self._estimate_logit_scale(clean)
    is_label = functional.one_hot(labels, torch_baseline.CLASS_COUNT).bool()

    def compute_cross_entropy(points: Clouds) -> PerCloud:
      logits = (self._compute_exact_logits(points) / scale[:, None]).double()
      log_odds = logits.masked_fill(is_label, -math.inf).logsumexp(1) - logits[is_label]
      loss = functional.softplus(log_odds)
      return loss / loss.detach()  # Otherwise it underflows at high confidence.

    ranking, accepted_count = choose_points(compute_cross_entropy, clean, options)
    indices = ranking[:, : options.max_points].contiguous()
    active_count = accepted_count.clamp(min=1)
    constant, low, high = (torch.full_like(scale, value) for value in (10, 0, 80))
    best, best_distance = clean, torch.full_like(scale, math.inf)
    for _ in range(options.rounds):
      points, distance = self._run_round(
        clean, is_label, scale, indices, active_count, constant, options
      )
      is_best = distance.isfinite() & (distance <= best_distance)
      best = torch.where(is_best[:, None, None], points, best)
      best_distance = torch.minimum(distance, best_distance)
      low, high = constant.where(is_best, low), high.where(is_best, constant)
      constant = (low + high) / 2
      active_count = active_count * (1 + best_distance.isinf())
    return best

  def _run_round(
    self,
    clean: Clouds,
    is_label: Bool[Tensor, "b c"],
    scale: PerCloud,
    indices: Int[Tensor, "b m"],
    active_count: Int[Tensor, " b"],
    constant: PerCloud,
    options: Options,
  ) -> tuple[Clouds, PerCloud]:
    """Returns the best verified iterate and its distance, or a distance of infinity."""
    ranks = torch.arange(indices.shape[1], device=clean.device)
    is_active = (ranks < active_count[:, None])[..., None]
    offsets = (1e-7 * torch.randn_like(_take_points(clean, indices))).requires_grad_()
    optimizer = torch.optim.Adam(
      [offsets], options.learning_rate, fused=self.compiled or None
    )
    best = candidate = clean
    best_distance = candidate_distance = torch.full_like(scale, math.inf)
    candidate_margin = margin_offset = last_progress = torch.zeros_like(scale)
    minima = torch.stack([best_distance, best_distance])
    is_running = torch.ones_like(scale, dtype=torch.bool)
    for step in range(options.steps + 1):
      optimizer.zero_grad()
      loss, points, margin, distance = self.compute_objective(
        offsets * is_active, clean, is_label, scale, indices, constant, options
      )
      loss.sum().backward()
      optimizer.step()

      is_adversarial = is_running & (margin < -_SAFETY_MARGIN - margin_offset)
      is_better = is_adversarial & (distance < candidate_distance)
      candidate = torch.where(is_better[:, None, None], points, candidate)
      candidate_distance = distance.where(is_better, candidate_distance)
      candidate_margin = margin.where(is_better, candidate_margin)
      monitored = torch.stack([loss.detach(), best_distance])
      has_improved = 1.01 * monitored < minima
      minima = monitored.where(has_improved, minima)
      last_progress = last_progress.masked_fill(has_improved.any(0), step)
      if (step + 1) % _CHECK_INTERVAL and step < options.steps:
        continue

      margin_offset = 0.8 * margin_offset
      if (has_candidate := candidate_distance < best_distance).any():
        with torch.no_grad():
          logits = self._compute_exact_logits(candidate)
        margin = torch_baseline.compute_margin(logits, is_label) / scale
        is_rejected = has_candidate & ~(margin < -_SAFETY_MARGIN)
        best = torch.where(is_rejected[:, None, None], best, candidate)
        best_distance = best_distance.where(is_rejected, candidate_distance)
        margin_offset = margin_offset.where(
          ~is_rejected, 2 * (margin - candidate_margin)
        )
        candidate, candidate_distance = best, best_distance
      is_running &= step + 1 - last_progress <= options.patience
      if not is_running.any():
        break
    return best, best_distance

  def _compute_objective(
    self,
    offsets: Float[Tensor, "b m 3"],
    clean: Clouds,
    is_label: Bool[Tensor, "b c"],
    scale: PerCloud,
    indices: Int[Tensor, "b m"],
    constant: PerCloud,
    options: Options,
  ) -> tuple[PerCloud, Clouds, PerCloud, PerCloud]:
    """Returns the loss and, without gradients, the cloud, its margin and distance."""
    points = clean.scatter_add(1, indices[..., None].expand_as(offsets), offsets)
    with torch.autocast(clean.device.type, torch.bfloat16, enabled=self.compiled):
      logits = self.network(points.mT).float()
    margin = torch_baseline.compute_margin(logits, is_label) / scale
    # The other points have not moved, so their distances are zero.
    squared = torch.stack(
      [
        _compute_nearest_distances(_take_points(a, indices), b)
        for a, b in ((points, clean), (clean, points))
      ]
    )
    distance = options.chamfer_weight * squared.sum(2).amax(0) / clean.shape[1]
    distance = distance + options.hausdorff_weight * squared.amax((0, 2))
    loss = functional.relu(margin + 2 * _SAFETY_MARGIN) + constant * distance
    return loss, points.detach(), margin.detach(), distance.detach()

  def _compute_exact_logits(self, points: Clouds) -> Float[Tensor, "b c"]:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
      return self.network(points.mT)

  @torch.no_grad()
  def _estimate_logit_scale(self, clean: Clouds) -> PerCloud:
    """As `pcjax.attacks.logit_scale.estimate_logit_scale`."""
    samples = np.random.default_rng(0).normal(size=clean.shape[1:])
    directions = functional.normalize(clean.new_tensor(samples), dim=1)
    center = clean.mean(1, keepdim=True)
    radius = (clean - center).norm(dim=2).amax(1)[:, None, None]
    logits, ranges = self._compute_exact_logits(clean), []
    for semi_axes in clean.new_tensor([[1.0, 0.15, 0.6], [0.25, 1.0, 0.25]]):
      probe = center + radius * directions * semi_axes
      change = self._compute_exact_logits(probe) - logits
      ranges.append(change.amax(1) - change.amin(1))
    first, second = logits.topk(2).values.T
    return torch.maximum(torch.stack(ranges).mean(0), first - second) / 28


def _take_points(clouds: Clouds, indices: Int[Tensor, "b m"]) -> Float[Tensor, "b m 3"]:
  return clouds.gather(1, indices[..., None].expand(-1, -1, 3))


def _compute_nearest_distances(
  queries: Float[Tensor, "b m 3"], points: Clouds
) -> Float[Tensor, "b m"]:
  """The squared distance from each query to its nearest point."""
  with torch.no_grad():
    norms = points.square().sum(2)[:, None]
    nearest = torch.baddbmm(norms, queries, points.mT, alpha=-2).min(2).indices
  return (queries - _take_points(points, nearest)).square().sum(2)
