"""A model's fingerprint changes exactly when its computation does."""

import jax
import numpy as np
import pytest

import pcjax
from pcjax.workflows.fingerprints import build_model_fingerprint

POINTS = np.random.default_rng(0).uniform(-0.5, 0.5, (64, 3)).astype(np.float32)
# Each defines `model`, whose behavior depends on VALUE. None has a source file.
SOURCES = {
  "global": "step = VALUE\ndef model(x): return jnp.round(x * step).max(0)",
  "jit constant": "w = np.full(3, VALUE, 'f')\nmodel = jax.jit(lambda x: x.max(0) * w)",
  "branch": (
    "def model(x):\n"
    "  return jax.lax.cond(x[0, 0] > 9, lambda: VALUE * x[0], lambda: x[1])"
  ),
  "gradient": (
    "@jax.custom_vjp\ndef f(x): return x\n"
    "f.defvjp(lambda x: (x, None), lambda _, g: (VALUE * g,))\n"
    "model = lambda x: f(x).max(0)"
  ),
  "callback": (
    "def helper(x): return np.minimum(x.max(0), VALUE)\n"
    "def model(x): return jax.pure_callback(lambda y: helper(y), x[0], x)"
  ),
  "nnx attribute": (
    "class Net(nnx.Module):\n"
    "  def __init__(self): self.limit = VALUE\n"
    "  def __call__(self, x): return jnp.minimum(x.max(0), self.limit)\n"
    "model = Net()"
  ),
}
TORCH_SOURCE = """
import torch
def clip(x): return x.clamp_max({limit})
class Net(torch.nn.Module):
  def __init__(self):
    super().__init__()
    self.head = torch.nn.Linear(3, 20)
    self.head.bias.data[19] = {bias}
    self.floor = torch.tensor({floor})
  def forward(self, batch):
    self.activation = clip(batch).amax(1).maximum(self.floor)
    return self.head(self.activation)
torch.manual_seed(0)
model = Net()
"""


def build_model(source):
  namespace = {"__name__": "__main__"}
  header = "import jax, jax.numpy as jnp, numpy as np\nfrom flax import nnx\n"
  exec(header + source, namespace)
  return pcjax.as_classifier(namespace["model"], num_points=64)


def build_fingerprint(model):
  return build_model_fingerprint(model, 64, "model")


@pytest.mark.parametrize("name", SOURCES)
def test_fingerprint_follows_the_computation(name):
  first, same, changed = (
    build_fingerprint(build_model(SOURCES[name].replace("VALUE", value)))
    for value in ("8.0", "8.0", "8.001")
  )
  assert first == same != changed


def test_fingerprint_of_a_torch_module_follows_code_and_weights_but_not_use():
  pytest.importorskip("torch")
  model = build_model(TORCH_SOURCE.format(limit=8, bias=0, floor=-8.0))
  expected = build_fingerprint(model)
  jax.grad(lambda points: model(points)[0])(POINTS).block_until_ready()
  assert build_fingerprint(model) == expected
  for change in ({}, {"limit": 9}, {"bias": 1e-6}, {"floor": -9.0}):
    settings = {"limit": 8, "bias": 0, "floor": -8.0} | change
    other = build_model(TORCH_SOURCE.format(**settings))
    assert (build_fingerprint(other) == expected) == (not change)


def test_bundled_model_has_no_user_code_and_a_stable_fingerprint(pointnet):
  expected = build_fingerprint(pointnet)
  assert expected["model's source code"] is None
  assert build_fingerprint(pcjax.load_model("pointnet")) == expected
  defended = [pcjax.defenses.sor(pointnet, alpha=alpha) for alpha in (1.1, 1.2)]
  assert build_fingerprint(defended[0]) != build_fingerprint(defended[1])
