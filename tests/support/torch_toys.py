"""PyTorch modules as users write them."""

import torch
from torch import nn

import pcjax


class SmallNet(nn.Module):
  def __init__(self, channels_first=True, postprocess=lambda logits, features: logits):
    super().__init__()
    torch.manual_seed(0)
    self.channels_first, self.postprocess = channels_first, postprocess
    self.shared = nn.Sequential(nn.Conv1d(3, 16, 1), nn.BatchNorm1d(16), nn.Tanh())
    self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 4))

  def forward(self, x):
    self.features = self.shared(x if self.channels_first else x.mT).amax(2)
    return self.postprocess(10 * self.head(self.features), self.features)


class StochasticNet(SmallNet):
  """Uses random numbers, mutates its input, and has a data-dependent shape."""

  def forward(self, x):
    x -= x[:, :, torch.randint(x.shape[2], (1,))].clone()
    return super().forward(x[:, :, x[0, 1] > x[0, 1].median()])


class PlainPointNet(nn.Module):
  """The network of learning3d's checkpoint, with the outputs of yanx27's."""

  def __init__(self):
    super().__init__()
    self.feature_model = nn.Module()
    widths = (3, 64, 64, 64, 128, 1024)
    for i in range(1, 6):
      self.feature_model.add_module(f"conv{i}", nn.Conv1d(widths[i - 1], widths[i], 1))
      self.feature_model.add_module(f"bn{i}", nn.BatchNorm1d(widths[i]))
    self.linear1, self.bn1 = nn.Linear(1024, 512), nn.BatchNorm1d(512)
    self.linear2, self.bn2 = nn.Linear(512, 256), nn.BatchNorm1d(256)
    self.linear3, self.dropout = nn.Linear(256, 40), nn.Dropout(0.7)

  def forward(self, x):
    for layer in self.feature_model.children():
      x = layer(x).relu() if isinstance(layer, nn.BatchNorm1d) else layer(x)
    features = x.max(2).values
    x = self.dropout(self.bn1(self.linear1(features)).relu())
    x = self.dropout(self.bn2(self.linear2(x)).relu())
    return self.linear3(x).log_softmax(1), features


def make_low_margin_module(clouds):
  """Returns a module with logits near zero on `clouds`, so attacks are short."""
  mean_logits = SmallNet().eval()(torch.tensor(clouds).mT).detach().mean(0)
  return SmallNet(postprocess=lambda logits, _: logits - mean_logits)


def build_module(count=2):
  return make_low_margin_module(pcjax.sample_shapes().clouds[:count])


class FunctionModule(nn.Module):
  def __init__(self, function):
    super().__init__()
    self.function = function

  def forward(self, x):
    return self.function(x)


def build_centering_purifier():
  return FunctionModule(lambda x: x - x.mean(1, keepdim=True))
