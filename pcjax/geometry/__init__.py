"""Geometry of single clouds, [N, 3]. Use `jax.vmap` for batches."""

from pcjax.geometry.assignment import match
from pcjax.geometry.distances import chamfer, chamfer_and_hausdorff, hausdorff
from pcjax.geometry.local_surface import normals
from pcjax.geometry.masking import refill
from pcjax.geometry.neighbors import ball, knn, nearest
from pcjax.geometry.sampling import farthest_points

__all__ = [
  "ball",
  "chamfer",
  "chamfer_and_hausdorff",
  "farthest_points",
  "hausdorff",
  "knn",
  "match",
  "nearest",
  "normals",
  "refill",
]
