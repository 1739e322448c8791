"""Tiny networks, and the outputs of the public PyTorch networks for seeded weights.

Each file in `stored/networks` holds a procedural cloud (`points`), its float64 `logits`
in evaluation mode, the gradient of logit 0 minus logit 1 (`input_grad`), and a JSON
`manifest` that maps each PyTorch key to the arguments of `draw_tensor`.
Farthest-point sampling started at index 0. The `_normals` files have no gradient.
"""

import functools
import json
import zlib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from pcjax.models import registry, zoo
from pcjax.models.pytorch import checkpoint_reader
from pcjax.models.pytorch.state_dict import StateDict

_TINY_MAMBA = {"num_patches": 8, "patch_width": 8, "width": 16, "depth": 1}
# For clouds of 64 points. Every classifier needs an entry.
TINY_CONFIGS = {
  "pointnet": {},
  "pointnet2": {"width": 8, "num_centers": 32, "k": 4},
  "pointnet2_msg": {"width": 8, "num_centers": 32, "k": 16},
  "dgcnn": {"k": 4},
  "pct": {"width": 8, "num_centers": 16, "k": 4},
  "point_transformer": {"width": 8, "inner_width": 8, "depth": 1, "num_centers": 16},
  "pointmlp": {
    "width": 8,
    "max_width": 16,
    "head_width": 32,
    "num_centers": 32,
    "k": 4,
    **{f"stage{number}_depth": 1 for number in range(1, 5)},
  },
  "pointmamba": _TINY_MAMBA,
  "mamba3d": _TINY_MAMBA,
  "curvenet": {
    "width": 8,
    "max_width": 16,
    "embedding_width": 32,
    "depth": 1,
    "num_centers": 32,
    "k": 4,
    "curve_stages": 1,
    "num_curves": 6,
    "curve_length": 2,
  },
  "pointconv": {
    "width": 8,
    "embedding_width": 16,
    "basis_size": 4,
    "num_centers": 32,
    "k": 4,
  },
}


def build_abstract_network(architecture, config):
  return nnx.eval_shape(lambda: registry.build_network(architecture, config))


def count_parameters(network):
  return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))


@functools.cache
def build_tiny_network(architecture):
  """Returns a network in evaluation mode. Positive shifts keep its ReLUs active."""
  rng = np.random.default_rng(0)

  def draw_array(path, leaf):
    if leaf.ndim == 2:
      array = rng.normal(0, (2 / len(leaf)) ** 0.5, leaf.shape)
    else:
      name = jax.tree_util.keystr(path)
      center = 0 if "mean" in name else 0.3 if "bias" in name else 1
      array = center + rng.uniform(-0.2, 0.2, leaf.shape)
    return jax.device_put(np.float32(array))

  abstract = build_abstract_network(architecture, TINY_CONFIGS[architecture])
  network = jax.tree.map_with_path(draw_array, abstract)
  network.eval()
  return network


def randomize_norm(layer):
  """Returns `layer` with a random batch norm, which has negative scales too."""
  rng = np.random.default_rng(0)
  for variable in (layer.norm.scale, layer.norm.bias, layer.norm.mean):
    variable[...] = jnp.float32(rng.normal(size=variable.shape))
  return layer


def assert_same_function(actual_fn, expected_fn, x, tolerance):
  """Compares the outputs at `x`, and the gradients of a nonlinear loss."""

  def evaluate_function(function, x):
    return function(x), jax.grad(lambda x: jnp.sin(function(x)).sum())(x)

  actual = jax.jit(functools.partial(evaluate_function, actual_fn))(x)
  # Eager: compiled without LLVM's optimizations, a plain maximum's gradient can be NaN.
  expected = evaluate_function(expected_fn, x)
  chex.assert_trees_all_close(actual, expected, rtol=0, atol=tolerance)


def draw_tensor(key, shape, center, radius):
  # Unlike `Generator`, `RandomState` keeps its streams across NumPy versions.
  rng = np.random.RandomState(zlib.crc32(key.encode()))
  return np.float32(center + radius * rng.uniform(-1, 1, shape))


def load_reference(name):
  """Returns the state dict, and the outputs with a batch axis, as `golden` does."""
  with np.load(Path(__file__).parents[1] / f"stored/networks/{name}.npz") as stored:
    manifest = json.loads(stored["manifest"].item())
    outputs = {key: stored[key][None] for key in stored if key != "manifest"}
  return {key: draw_tensor(key, *entry) for key, entry in manifest.items()}, outputs


def import_in_float64(tensors, **settings):
  """Returns the exact form, with unfolded norms. It needs `jax.enable_x64`."""
  state = StateDict(checkpoint_reader.collect_tensors(tensors), None)
  config, layout = state.infer_config(settings)
  abstract = build_abstract_network(state.architecture, config)
  record = {"architecture": state.architecture, "config": config}
  network = zoo.restore_network(record, state.convert_weights(abstract, layout))
  network = jax.tree.map(lambda leaf: leaf.astype(jnp.float64), network)
  return jax.tree_util.Partial(lambda network, points, key: network(points), network)


@jax.jit
def compute_logits_and_gradient(apply_fn, points):
  logits, pull_back = jax.vjp(lambda points: apply_fn(points, None), points)
  return logits, pull_back(jnp.zeros_like(logits).at[:2].set([1, -1]))[0]


def assert_matches_reference(
  apply_fn, outputs, logits_tolerance, gradient_tolerance, dtype=np.float32
):
  for index, points in enumerate(outputs["points"]):
    logits, gradient = compute_logits_and_gradient(apply_fn, points.astype(dtype))
    expected, expected_gradient = outputs["logits"][index], outputs["input_grad"][index]
    assert np.abs(logits - expected).max() < logits_tolerance * np.abs(expected).max()
    error = np.linalg.norm(gradient - expected_gradient)
    assert error < gradient_tolerance * np.linalg.norm(expected_gradient)
