"""Static plots of clean clouds above their adversarial versions."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from pcjax.evaluation import formatting
from pcjax.evaluation.results import Results
from pcjax.metrics import MOVED_THRESHOLD
from pcjax.reporting import perturbation_view
from pcjax.reporting.perturbation_view import LabeledView, PerturbationView
from pcjax.types import HostCloud

MAX_CLOUDS = 6
VIEW_MATRIX = Rotation.from_euler("yx", (145, 22), degrees=True).as_matrix().T
_UNMOVED_COLOR = np.divide(perturbation_view.UNMOVED_COLOR, 255)
_CORRECT_COLOR, _WRONG_COLOR = "#1a1a1a", "#b3001b"
_COLORMAP = LinearSegmentedColormap.from_list(
  "displacement", np.divide(perturbation_view.COLOR_STOPS, 255)
)


def write_preview(file: Path, run: Results) -> None:
  """Saves a PNG of a run's first few clouds."""
  views = perturbation_view.select_views(run, MAX_CLOUDS)
  draw_views(list(views.values()), formatting.format_title(run.summary), file)


def draw_views(
  views: Sequence[LabeledView], title: str, file: Path | IO[bytes]
) -> None:
  """Saves a PNG with a column for each view."""
  max_norm = max(view.perturbation.norms.max() for view in views)
  figure = Figure(figsize=(2.3 * len(views) + 1.6, 5.6), layout="constrained")
  figure.suptitle(title, parse_math=False)
  grid = figure.subplots(2, len(views), squeeze=False, gridspec_kw={"hspace": 0.08})
  for view, (top, bottom) in zip(views, grid.T, strict=True):
    scatter_points(top, view.perturbation.clean)
    annotate_axes(top, view.clean_prediction, view.label, view.name[-28:])
    draw_perturbation(bottom, view.perturbation, max_norm)
    annotate_axes(bottom, view.prediction, view.label, view.perturbation.caption)
  grid[0, 0].set_ylabel("clean")
  grid[1, 0].set_ylabel("adversarial")
  if max_norm > MOVED_THRESHOLD:
    colors = ScalarMappable(Normalize(0, max_norm), _COLORMAP)
    figure.colorbar(colors, ax=grid, shrink=0.5, aspect=25, label="displacement")
  with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Glyph")  # The font lacks some writing systems.
    figure.savefig(file, dpi=110, format="png")


def annotate_axes(axes: Axes, prediction: str, label: str, caption: str = "") -> None:
  """Limits `axes` to the unit ball; the title is red unless it equals `label`."""
  color = _CORRECT_COLOR if prediction == label else _WRONG_COLOR
  axes.set_title(prediction[:28], color=color, weight="bold", parse_math=False)
  axes.set_xlabel(caption, size=8, color="dimgray", parse_math=False)
  axes.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect=1, xticks=[], yticks=[])
  axes.set_frame_on(False)


def draw_perturbation(axes: Axes, view: PerturbationView, max_norm: float) -> None:
  """Draws an adversarial cloud, with its moved points darkest at `max_norm`."""
  _, points, mask, origins, _ = view
  moved, has_lines = view.moved, view.moved.sum() <= perturbation_view.MAX_LINE_COUNT
  scatter_points(axes, points[mask & ~moved])
  scatter_points(
    axes, origins[~mask], s=7, color=_WRONG_COLOR, marker="x", linewidths=0.5
  )
  if has_lines:
    paths = np.stack([origins[moved], points[moved]]) @ VIEW_MATRIX
    axes.plot(paths[..., 0], paths[..., 1], color="dimgray", linewidth=0.6, zorder=2)
  colors = view.compute_colors(max_norm)[moved] / 255
  scatter_points(axes, points[moved], s=16 if has_lines else 4, color=colors, zorder=3)


def scatter_points(axes: Axes, points: HostCloud, **style: Any) -> None:
  """Draws points, by default in the style of unmoved ones."""
  x, y, _ = (points @ VIEW_MATRIX).T
  style = {"s": 3, "color": _UNMOVED_COLOR, "linewidths": 0, **style}
  axes.scatter(x, y, **style)
