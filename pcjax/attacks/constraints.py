"""Projections of a perturbation onto a budget."""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from pcjax.geometry.linalg import normalize, safe_norm
from pcjax.types import Cloud

Norm = Literal["l2", "linf"]


def clip_moves(
  moves: Float[Array, "*n d"], epsilon: ScalarLike | None
) -> Float[Array, "*n d"]:
  """Clips the norm of each displacement in `moves` to `epsilon`, unless it is None."""
  if epsilon is None:
    return moves
  norms = safe_norm(moves, axis=-1)[..., None]
  is_clipped = norms > epsilon
  return moves * jnp.where(is_clipped, epsilon / jnp.where(is_clipped, norms, 1), 1)


def project_moves(
  moves: Float[Array, "*n d"], epsilon: ScalarLike, norm: Norm
) -> Float[Array, "*n d"]:
  """Projects each displacement onto the `norm` ball of radius `epsilon`."""
  if norm == "l2":
    return clip_moves(moves, epsilon)
  return jnp.clip(moves, -jnp.asarray(epsilon), epsilon)


def compute_unit_steps(
  gradient: Float[Array, "*n d"], norm: Norm
) -> Float[Array, "*n d"]:
  """Returns each point's direction of steepest ascent, with a length of 1 in `norm`."""
  return normalize(gradient, -1) if norm == "l2" else jnp.sign(gradient)


def clip_norm(moves: Cloud, radius: ScalarLike) -> Cloud:
  """Scales the perturbation `moves` to a Frobenius norm of at most `radius`."""
  return clip_moves(moves.reshape(-1), radius).reshape(moves.shape)


def along(moves: Cloud, normals: Cloud) -> Cloud:
  """Projects each displacement in `moves` onto its unit normal."""
  return (moves * normals).sum(-1, keepdims=True) * normals
