"""Toy inputs and independent reference computations for the tests of attack methods."""

import numpy as np
import optax

from tests.support import toys

CLOUD = toys.make_clouds(1)[0]
NORMALS = CLOUD / np.linalg.norm(CLOUD, axis=-1, keepdims=True)
LOW_MARGIN_MODEL = toys.make_low_margin_model(CLOUD)
HIGH_MARGIN_MODEL = toys.make_low_margin_model(CLOUD, (500.0, 0.5, 0, -9))


def compute_perturbation(attack, model=HIGH_MARGIN_MODEL, cloud=CLOUD, **options):
  """Runs `attack`, by default on a model against which no short run succeeds."""
  return np.asarray(attack(model, cloud, 0, toys.KEY, **options).points) - cloud


def compute_margin(points, model=HIGH_MARGIN_MODEL):
  logits = model.exact(points, None)
  # Without optimizations, the compiled gradient of `max` can be NaN on these logits.
  return logits[0] - logits[1 + logits[1:].argmax()]


def clip_displacements(perturbation, epsilon):
  norms = np.linalg.norm(perturbation, axis=-1, keepdims=True)
  return perturbation * np.minimum(1, epsilon / (norms + 1e-9))


def run_projected_adam(compute_gradient, steps, epsilon=0.03, learning_rate=0.01):
  adam, perturbation = optax.adam(learning_rate), np.zeros_like(CLOUD)
  state = adam.init(perturbation)
  for _ in range(steps):
    update, state = adam.update(compute_gradient(CLOUD + perturbation), state)
    perturbation = clip_displacements(perturbation + update, epsilon)
  return perturbation
