"""PointNet, DGCNN and a Carlini-Wagner step in PyTorch, as the field writes them.

Channels come first, convolutions and batch norms are separate modules, every edge's
features are built, and Adam updates the whole batch.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

CLASS_COUNT = 40


def _build_convolution(a: int, b: int, bias: bool = True) -> nn.Sequential:
  return nn.Sequential(nn.Conv1d(a, b, 1, bias=bias), nn.BatchNorm1d(b))


def _build_linear(a: int, b: int, bias: bool = True) -> nn.Sequential:
  return nn.Sequential(nn.Linear(a, b, bias=bias), nn.BatchNorm1d(b))


class _Tower(nn.Module):
  def __init__(self, outputs: int, relu_before_pool: bool) -> None:
    super().__init__()
    self.shared = nn.ModuleList(
      [_build_convolution(3, 64), _build_convolution(64, 128)]
    )
    self.pooled = _build_convolution(128, 1024)
    self.head = nn.ModuleList([_build_linear(1024, 512), _build_linear(512, 256)])
    self.out = nn.Sequential(nn.Linear(256, outputs))
    self.relu_before_pool = relu_before_pool

  def forward(self, x: Float[Tensor, "b 3 n"]) -> Float[Tensor, "b outputs"]:
    for layer in self.shared:
      x = functional.relu(layer(x))
    x = self.pooled(x)
    x = (functional.relu(x) if self.relu_before_pool else x).max(2).values
    for layer in self.head:
      x = functional.relu(layer(x))
    return self.out(x)


class PointNet(nn.Module):
  """PointNet with the input transform."""

  def __init__(self) -> None:
    super().__init__()
    self.transform, self.body = _Tower(9, True), _Tower(CLASS_COUNT, False)

  def forward(self, x: Float[Tensor, "b 3 n"]) -> Float[Tensor, "b 40"]:
    matrix = self.transform(x).view(-1, 3, 3) + torch.eye(3, device=x.device)
    return self.body(torch.bmm(x.transpose(1, 2), matrix).transpose(1, 2))


def _compute_edge_features(
  x: Float[Tensor, "b c n"], k: int = 20
) -> Float[Tensor, "b 2*c n k"]:
  batch, channels, count = x.shape
  norms = (x * x).sum(1, keepdim=True)
  negative_distances = 2 * x.transpose(1, 2) @ x - norms - norms.transpose(1, 2)
  offsets = count * torch.arange(batch, device=x.device).view(-1, 1, 1)
  rows = x.transpose(1, 2).reshape(-1, channels)
  neighbors = rows[(negative_distances.topk(k).indices + offsets).view(-1)].view(
    batch, count, k, -1
  )
  centers = rows.view(batch, count, 1, channels).expand_as(neighbors)
  return torch.cat([neighbors - centers, centers], 3).permute(0, 3, 1, 2).contiguous()


class DGCNN(nn.Module):
  """DGCNN with 20 neighbours."""

  def __init__(self) -> None:
    super().__init__()
    self.edges = nn.ModuleList(
      nn.Sequential(nn.Conv2d(2 * a, b, 1, bias=False), nn.BatchNorm2d(b))
      for a, b in itertools.pairwise((3, 64, 64, 128, 256))
    )
    self.embed = _build_convolution(512, 1024, bias=False)
    self.head = nn.ModuleList(
      [_build_linear(2048, 512, bias=False), _build_linear(512, 256)]
    )
    self.out = nn.Sequential(nn.Linear(256, CLASS_COUNT))

  def forward(self, x: Float[Tensor, "b 3 n"]) -> Float[Tensor, "b 40"]:
    scales = []
    for edge in self.edges:
      x = functional.leaky_relu(edge(_compute_edge_features(x)), 0.2).max(3).values
      scales.append(x)
    x = functional.leaky_relu(self.embed(torch.cat(scales, 1)), 0.2)
    x = torch.cat([x.max(2).values, x.mean(2)], 1)
    for layer in self.head:
      x = functional.leaky_relu(layer(x), 0.2)
    return self.out(x)


_PCJAX_KEYS = {
  "0.weight": "kernel",
  "0.bias": "bias",
  "1.weight": "norm.scale",
  "1.bias": "norm.bias",
  "1.running_mean": "norm.mean",
  "1.running_var": "norm.var",
}


def build_equivalent(architecture: str, weights: Mapping[str, np.ndarray]) -> nn.Module:
  """The network with the weights of a pcjax checkpoint, in evaluation mode."""
  network = PointNet() if architecture == "pointnet" else DGCNN()
  for key, tensor in network.state_dict().items():
    if not key.endswith("num_batches_tracked"):
      layer, *part = key.rsplit(".", 2)
      array = weights[f"{layer}.{_PCJAX_KEYS['.'.join(part)]}"]
      tensor.copy_(torch.tensor(array.T).reshape(tensor.shape))
  return network.eval()


def compute_margin(
  logits: Float[Tensor, "b c"], is_label: Bool[Tensor, "b c"]
) -> Float[Tensor, " b"]:
  """The label's logit minus the largest other logit."""
  return (logits * is_label).sum(1) - logits.masked_fill(is_label, -1e4).max(1).values


def prepare_steps(
  network: nn.Module,
  clouds: Float[Tensor, "b n 3"],
  labels: Int[Tensor, " b"],
  compiled: bool,
) -> Callable[[int], None]:
  """Returns a function that takes a number of 3D-Adv steps, and waits for them.

  `compiled` applies `torch.compile`, bfloat16 autocasting and fused Adam.
  """
  clean = clouds.transpose(1, 2).contiguous()
  is_label = functional.one_hot(labels, CLASS_COUNT).bool()
  adversarial = (clean + 1e-7 * torch.randn_like(clean)).requires_grad_()
  optimizer = torch.optim.Adam([adversarial], lr=0.01, fused=compiled or None)

  def compute_loss(points: Float[Tensor, "b 3 n"]) -> Float[Tensor, ""]:
    with torch.autocast(clean.device.type, torch.bfloat16, enabled=compiled):
      logits = network(points).float()
    hinge = compute_margin(logits, is_label).clamp(min=0)
    return (hinge + 10 * (points - clean).flatten(1).norm(dim=1)).mean()

  loss = torch.compile(compute_loss, dynamic=False, disable=not compiled)

  def run_steps(count: int) -> None:
    for _ in range(count):
      optimizer.zero_grad()
      loss(adversarial).backward()
      optimizer.step()
    adversarial[0, 0, 0].item()  # Waits for an accelerator.

  return run_steps
