"""A physical attack's patches: as solids, as STL files, and under new scans."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, PRNGKeyArray

from pcjax import options, validation
from pcjax.attacks.criteria import Goal
from pcjax.attacks.eot import map_over_keys
from pcjax.data import discovery, mesh_sampling
from pcjax.data.coordinate_frame import Frame
from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.evaluation import prediction, statistics
from pcjax.geometry import scan_simulation
from pcjax.metrics import MOVED_THRESHOLD
from pcjax.models import adapters, classifier, normal_inputs
from pcjax.runtime import batching
from pcjax.types import HostCloud, HostClouds

__all__ = ["Rescans", "rescan", "solid"]

_SOLID_NAME = "pcjax_patch"
_SCAN_STREAM = 2**31 - 2  # Disjoint from the keys of the attack's own scans.


class Rescans(NamedTuple):
  """New scans of each object, without and with its patch, sampled in pairs.

  Attributes:
    correct: Whether the scan without the patch is classified correctly.
    success: Whether the scan with the patch meets the goal.
    example: Each patched object's first scan.
  """

  correct: Bool[np.ndarray, "b scans"]
  success: Bool[np.ndarray, "b scans"]
  example: HostClouds

  def count_outcomes(self) -> Int[np.ndarray, "b 2"]:
    """Returns, per object, the successes among the correct scans, and their total."""
    return np.stack([(self.success & self.correct).sum(1), self.correct.sum(1)], 1)

  def summarize_rates(self) -> statistics.Summary:
    """Returns the accuracy without the patch, and the success among correct scans."""
    return {
      **statistics.summarize_rate("rescan_accuracy", self.correct.ravel()),
      **statistics.summarize_rate("rescan_success_rate", self.success[self.correct]),
    }


def solid(clean: HostCloud, adversarial: HostCloud, frame: Frame | None = None) -> Any:
  """Returns the patch as a watertight `trimesh.Trimesh`, empty if no point moved.

  It is the convex hull of the moved points, before and after, slightly dilated.
  With a `frame`, it is in that file's axes and units.
  """
  import trimesh  # Slow to import, and most runs have no patches.

  clean, adversarial = np.array(validation.convert_tensors([clean, adversarial]), float)
  moved = np.linalg.norm(adversarial - clean, axis=-1) > MOVED_THRESHOLD
  if not moved.any():
    return trimesh.Trimesh()
  offsets = scan_simulation.THICKNESS * np.concatenate([np.eye(3), -np.eye(3)])
  endpoints = np.concatenate([clean[moved], adversarial[moved]])
  mesh = trimesh.convex.convex_hull((endpoints[:, None] + offsets).reshape(-1, 3))
  frame = frame or Frame()
  # Any other up axis swaps two axes, which reverses the faces' orientation.
  faces = mesh.faces if frame.up == "y" else mesh.faces[:, ::-1]
  return trimesh.Trimesh(frame.to_file(mesh.vertices), faces, process=False)


def rescan(
  model: classifier.Model,
  data: Dataset,
  adversarial: Float[ArrayLike, "b n 3"],
  key: PRNGKeyArray,
  *,
  target: Int[ArrayLike, "*b"] | None = None,
  scans: int = 100,
  noise: float = scan_simulation.NOISE,
) -> Rescans:
  """Simulates and classifies new scans of each object, with and without its patch.

  Args:
    model: Any function from points [N, 3] to logits [C], or a `Classifier`.
    data: The clean clouds. One that came from a mesh file is scanned on that mesh, and
      any other on triangles between its neighboring points.
    adversarial: Their results under `attacks.scp_physical`.
    key: A JAX random key.
    target: The target class of all clouds or of each, if any.
    scans: The number of scans per object.
    noise: The standard deviation of the scanner's error, in the model's frame.
  """
  adversarial = validation.validate_clouds(
    adversarial, batched=True, name="adversarial"
  )
  validation.require_finite(adversarial, "adversarial")
  if adversarial.shape != data.clouds.shape:
    shapes = list(adversarial.shape), list(data.clouds.shape)
    raise InputError(f"adversarial has shape {shapes[0]}, but the data {shapes[1]}.")
  scans = options.validate_value("scans", scans, options.Count)
  noise = options.validate_value("noise", noise, options.Scalar)
  model = adapters.coerce_model(model, data.clouds.shape[1])
  labels = data.with_classes(model.class_names).labels
  if labels is None:
    labels = prediction.predict_logits(model, data.clouds, key).argmax(-1)
  goals = Goal(*prediction.validate_goals(model, data.clouds, labels, target))
  patches = [
    solid(*pair).triangles for pair in zip(data.clouds, adversarial, strict=True)
  ]
  size = 128 * (1 + max(map(len, patches)) // 128)  # Few sizes, so few compilations.
  padded = [np.pad(p, ((0, size - len(p)), (0, 0), (0, 0))) for p in patches]
  meshes = _sample_meshes(data) if any(data.meshes) else None
  rows = np.arange(len(data)), data.clouds, np.array(padded, np.float32), goals, meshes
  model = normal_inputs.clear_reference(model)  # A new scan has its own normals.
  shared = model, jax.random.fold_in(key, _SCAN_STREAM), noise
  return batching.map_rows(_rescan_object, rows, shared=shared, static=scans)


def write_solids(directory: Path, stems: Sequence[str], solids: Sequence[Any]) -> None:
  """Writes each solid that is not empty."""
  for stem, mesh in zip(stems, solids, strict=False):
    if len(mesh.faces):
      directory.mkdir(exist_ok=True)
      mesh.metadata["name"] = _SOLID_NAME
      # Binary STL is float32, in which a survey's coordinates would merge.
      contents = mesh.export(file_type="stl_ascii")
      (directory / f"{stem}.stl").write_text(contents, encoding="ascii")


def _sample_meshes(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
  """Returns points on each cloud's mesh, and its area, which is 0 without a mesh."""
  samples = np.zeros((len(data), scan_simulation.SAMPLES, 3), np.float32)
  total_areas = np.zeros(len(data), np.float32)
  for index, (file, frame) in enumerate(zip(data.meshes, data.frames, strict=True)):
    if file:
      mesh = discovery.read_shapes(file)[0]
      assert mesh.faces is not None
      areas = mesh_sampling.compute_triangle_areas(mesh.vertices, mesh.faces)
      areas = np.nan_to_num(areas, posinf=0)
      points = mesh_sampling.sample_triangles(
        mesh, areas, scan_simulation.SAMPLES, seed=1
      ).vertices
      samples[index] = frame.to_model(points)
      total_areas[index] = areas.sum() / frame.radius**2
  return samples, total_areas


def _rescan_object(row: Any, shared: Any, scans: int) -> Rescans:
  (index, points, patch, goal, mesh), (model, key, noise) = row, shared
  surface_key, key = jax.random.split(jax.random.fold_in(key, index))
  surface = scan_simulation.Surface.from_cloud(points, surface_key)
  if mesh is not None:
    exact = scan_simulation.Surface.from_samples(*mesh)
    surface = jax.tree.map(lambda a, b: jnp.where(mesh[1] > 0, a, b), exact, surface)
  settings = {"count": len(points), "normalized": model.normalization == "unit_ball"}

  def scan_pair(key: PRNGKeyArray) -> tuple[jax.Array, jax.Array, jax.Array]:
    scan_key, model_key = jax.random.split(key)
    unpatched, patched = (
      scan_simulation.simulate_scan(
        surface, triangles, scan_key, noise=noise, **settings
      )
      for triangles in (jnp.zeros_like(patch[:1]), patch)
    )
    unpatched_logits, patched_logits = (
      model.with_normals(scan).exact(scan, model_key) for scan in (unpatched, patched)
    )
    correct = prediction.is_correct(goal.label, unpatched, unpatched_logits)
    return correct, goal.met(patched, patched_logits), patched

  correct, success, clouds = map_over_keys(scan_pair, key, scans)
  return Rescans(correct, success, clouds[0])
