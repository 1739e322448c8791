"""The plots that several experiments draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.common.measures import Measurement
from experiments.common.runs import Run, RunCache
from pcjax.reporting import plots
from pcjax.reporting.perturbation_view import PerturbationView


def create_grid(
  row_count: int, column_count: int, width: float, height: float
) -> tuple[Figure, Any]:
  """Returns a figure and its 2D array of axes, each `width` by `height` inches."""
  size = width * column_count + 0.3, height * row_count
  figure = Figure(figsize=size, layout="constrained")
  return figure, figure.subplots(row_count, column_count, squeeze=False)


def plot_rates(
  axes: Axes, x: Sequence[float], rates: Sequence[Measurement], **style: Any
) -> None:
  """Plots `rates` as percentages, with their confidence intervals as error bars."""
  values = 100 * np.array([rate["value"] for rate in rates], float)
  bounds = 100 * np.array(
    [rate.get("interval") or (None, None) for rate in rates], float
  )
  [line] = axes.plot(x, values, **{"marker": "o", "markersize": 4, **style})
  axes.vlines(x, *bounds.T, color=line.get_color(), alpha=0.25)
  axes.set_ylim(-2, 102)
  axes.grid(alpha=0.2)


def draw_examples(cache: RunCache, runs: Mapping[str, Run]) -> Figure:
  """Draws each sample cloud, clean and under each run, with the model's predictions."""
  samples = cache.assets.samples
  model = cache.assets.load_model(next(iter(runs.values())).model)
  labels = [model.class_name(label) for label in samples.require_labels()]
  figure, grid = create_grid(len(samples), 1 + len(runs), 1.6, 2.3)
  for axes, cloud, label in zip(grid[:, 0], samples.clouds, labels, strict=True):
    plots.scatter_points(axes, cloud, s=2)
    plots.annotate_axes(
      axes, model.class_name(int(model(cloud).argmax())), label, "clean"
    )
  for column, (title, run) in zip(grid.T[1:], runs.items(), strict=True):
    result = cache.compute_output(run._replace(uses_samples=True)).result
    for index, axes in enumerate(column):
      arrays = samples.clouds[index], result.points[index], result.mask[index]
      plots.draw_perturbation(
        axes, PerturbationView.from_clouds(*map(np.asarray, arrays)), 0.25
      )
      prediction = model.class_name(int(result.prediction[index]))
      plots.annotate_axes(axes, prediction, labels[index], title)
  return figure
