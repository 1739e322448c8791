"""A toy model and attack for the command line, which compile in under a second."""

import numpy as np

import pcjax
from tests.support import toys

MODULE = """
import jax, numpy as np, pcjax
weights = np.load("weights.npy")
def build_model():
  return pcjax.as_classifier(lambda points: points.max(0) @ weights, num_points=64)
def jitter(model, points, label, key, *, size=0.3, steps=1):
  def add_noise(step, points):
    return points + size * jax.random.normal(jax.random.fold_in(key, step), (64, 3))
  return jax.lax.fori_loop(0, steps, add_noise, points)
"""
ATTACK = "attack --model=toy:build_model --attack=toy:jitter --data=clouds.npy"
SLOW_OPTIONS = "--options=steps=20000,size=0.002"  # Long enough to be interrupted.


def write_attack_inputs(directory):
  """Writes the files that `ATTACK` reads from the working directory."""
  (directory / "toy.py").write_text(MODULE)
  np.save(directory / "weights.npy", toys.make_clouds(1)[0, :4].T)
  np.save(directory / "clouds.npy", toys.make_clouds(12))


def assert_same_runs(*directories):
  first, second = map(pcjax.load_results, directories)
  np.testing.assert_equal(*(vars(run) | {"summary": None} for run in (first, second)))
  assert first.summary["distortion"] == second.summary["distortion"]
  first_paths, second_paths = (
    sorted(path.relative_to(directory) for path in directory.rglob("*"))
    for directory in directories
  )
  assert first_paths == second_paths
