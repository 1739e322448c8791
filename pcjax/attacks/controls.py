"""Controls: perturbations with the same distortion as a reference attack's, per cloud.

The transfer rate rises with distortion, so it is only meaningful in comparison with
noise, resampling and a plain attack at the same Chamfer distance (CD).

Each control has the signature of an attack. Its option `like` holds the reference
attack's cloud, with shape [1, N, 3]; `pcjax.run` takes one per cloud, [B, 1, N, 3].
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from pcjax import attacks, geometry
from pcjax.attacks import losses
from pcjax.attacks.options import Clouds, Steps
from pcjax.errors import InputError
from pcjax.geometry.linalg import normalize, safe_norm
from pcjax.kernels.pairwise import compute_squared_distances
from pcjax.models.classifier import Classifier
from pcjax.types import Cloud, Label

_BISECTION_STEPS = 14


def gaussian_noise(
  model: Classifier,
  clean: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  like: Clouds = None,
) -> Cloud:
  """Adds independent noise to every coordinate, up to the CD of `like`."""
  noise = 0.2 * jax.random.normal(key, clean.shape)
  return _match_chamfer(lambda strength: clean + strength * noise, clean, like)


def snapped(
  model: Classifier,
  clean: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  like: Clouds = None,
) -> Cloud:
  """Moves each point to its nearest farthest-point sample, up to the CD of `like`."""
  centers = clean[geometry.farthest_points(clean, len(clean))]
  squared_distances = compute_squared_distances(clean, centers)

  def snap_points(strength: Array) -> Cloud:
    is_kept = jnp.arange(len(clean)) <= (1 - strength) * len(clean)
    return centers[jnp.where(is_kept, squared_distances, jnp.inf).argmin(1)]

  return _match_chamfer(snap_points, clean, like)


def point_wise(
  model: Classifier,
  clean: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  like: Clouds = None,
  steps: Steps = 2000,
) -> attacks.AttackResult:
  """Minimizes CoSA's loss over all coordinates, within the CD and the HD of `like`."""
  goal = attacks.Goal(label)
  max_chamfer, max_hausdorff = geometry.chamfer_and_hausdorff(
    _get_reference(like), clean
  )

  def compute_loss(cloud: Cloud, key: PRNGKeyArray) -> tuple[Array, attacks.Iterate]:
    logits = model.search(cloud, key)
    chamfer, _ = geometry.chamfer_and_hausdorff(cloud, clean, approximate=True)
    budget_fraction = chamfer / max_chamfer
    adversarial_loss = losses.compute_label_logit_loss(logits, goal)
    score = jnp.where(budget_fraction <= 1, adversarial_loss, jnp.inf)
    penalty = 30 * jax.nn.relu(budget_fraction - 0.97)
    return adversarial_loss + penalty, attacks.Iterate(cloud, logits, score)

  best = attacks.shift_points(
    model,
    goal,
    clean,
    key,
    objective=compute_loss,
    optimizer=optax.adam(optax.cosine_decay_schedule(0.02, steps)),
    steps=steps,
    epsilon=jnp.sqrt(max_hausdorff),
  )
  return attacks.conclude(model, goal, best.points, key)


def patch_elsewhere(
  model: Classifier,
  clean: Cloud,
  label: Label,
  key: PRNGKeyArray,
  *,
  like: Clouds = None,
) -> Cloud:
  """Applies the displacements of `like` at a random extreme point, facing outward."""
  displacements = _get_reference(like) - clean
  outward = normalize(jax.random.normal(key, (3,)))
  # A Householder reflection maps the mean displacement's direction to `outward`.
  normal = normalize(normalize(displacements.sum(0)) - outward)
  displacements -= 2 * (displacements @ normal)[:, None] * normal
  distances = safe_norm(clean - clean[(clean @ outward).argmax()], -1)
  largest_first = jnp.argsort(-safe_norm(displacements, -1))
  return clean.at[distances.argsort()].add(displacements[largest_first])


CONTROLS: dict[str, Callable[..., Any]] = {
  control.__name__: control
  for control in (point_wise, gaussian_noise, snapped, patch_elsewhere)
}


def _get_reference(like: Clouds) -> Cloud:
  if like is None:
    raise InputError(
      "A control requires the option 'like', the reference attack's cloud."
    )
  return like[0]


def _match_chamfer(
  distort: Callable[[Array], Cloud], clean: Cloud, like: Clouds
) -> Cloud:
  """Returns `distort(strength)` for the least `strength` <= 1 with the CD of `like`."""
  target_chamfer, _ = geometry.chamfer_and_hausdorff(_get_reference(like), clean)

  def bisect_bounds(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
    low, high = bounds
    middle = (low + high) / 2
    is_reached = geometry.chamfer(distort(middle), clean) >= target_chamfer
    return jnp.where(is_reached, low, middle), jnp.where(is_reached, middle, high)

  initial_bounds = jnp.float32(0), jnp.float32(1)
  return distort(
    jax.lax.fori_loop(0, _BISECTION_STEPS, bisect_bounds, initial_bounds)[1]
  )
