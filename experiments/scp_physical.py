"""SCP's Fig. 4, simulated: a local patch, and its success rate on new scans.

  python -m experiments.scp_physical --scale=cpu --data=PATH --out=DIR

The paper prints and scans a few objects, and gives no rate.
"""

import numpy as np

import pcjax
from experiments.common import measures, plots, scp_tables, table_runner
from experiments.common.runs import Run, RunCache, RunOutput
from experiments.common.scales import Scale
from experiments.common.tables import Column, Row, Section, Table, create_rate_column
from pcjax.reporting.perturbation_view import PerturbationView
from pcjax.reporting.plots import (
  VIEW_MATRIX,
  annotate_axes,
  draw_perturbation,
  scatter_points,
)

_PATCH_RUN = Run("scp_physical")


def _simulate_scans(cache: RunCache, output: RunOutput) -> pcjax.patches.Rescans:
  run, data, result, _ = output
  model = cache.assets.load_model(run.model)
  return pcjax.patches.rescan(
    model, data, result.points, cache.key, scans=cache.scale.scan_count
  )


def measure_scans(cache: RunCache, output: RunOutput) -> measures.Measurements:
  """Measures rates on new scans. Intervals are over objects, whose scans correlate."""
  fooled_counts, correct_counts = _simulate_scans(cache, output).count_outcomes().T
  is_recognized = correct_counts > cache.scale.scan_count / 2
  success_rates = fooled_counts[is_recognized] / correct_counts[is_recognized]
  meshes = list(
    map(pcjax.patches.solid, output.data.clouds, np.asarray(output.result.points))
  )
  return {
    "bare": measures.measure_mean(correct_counts / cache.scale.scan_count),
    "rescans": measures.measure_mean(success_rates),
    "reliable": measures.measure_rate(success_rates >= 0.9),
    "watertight": measures.measure_rate(np.array([mesh.is_volume for mesh in meshes])),
    "area": measures.measure_mean(np.array([mesh.area for mesh in meshes])),
  }


def build_tables(scale: Scale) -> list[Table]:
  runs = {
    "optimised over new scans": _PATCH_RUN,
    "the same, ε = 0.25": _PATCH_RUN.with_options(epsilon=0.25),
    "control: optimised on the one cloud": _PATCH_RUN.with_options(rescan_weight=0.0),
    "control: the same moves elsewhere": Run("patch_elsewhere", reference=_PATCH_RUN),
  }
  rows = [Row((name,), run, measure_extra=measure_scans) for name, run in runs.items()]
  columns = (
    scp_tables.SUCCESS,
    create_rate_column("Accuracy on unpatched scans", "bare"),
    create_rate_column("Success on patched scans", "rescans"),
    create_rate_column("Objects fooled in 90% of scans", "reliable"),
    create_rate_column("Watertight", "watertight"),
    Column("Max displacement", "all/longest_move"),
    Column("Patch area", "area"),
  )
  return [Table("patches", "Patches against PointNet", ("Patch",), rows, columns)]


def draw_plots(cache: RunCache, section: Section) -> table_runner.Plots:
  output = cache.compute_output(_PATCH_RUN._replace(uses_samples=True))
  model, scans = (
    cache.assets.load_model(_PATCH_RUN.model),
    _simulate_scans(cache, output),
  )
  figure, grid = plots.create_grid(len(output.data), 4, 2.4, 2.6)
  for index, row in enumerate(grid):
    clean, adversarial = (
      output.data.clouds[index],
      np.asarray(output.result.points[index]),
    )
    clouds = clean, adversarial, clean, scans.example[index]
    view = PerturbationView.from_clouds(clean, adversarial, np.ones(len(clean), bool))
    draw_perturbation(row[1], view, np.linalg.norm(adversarial - clean, axis=-1).max())
    for column in (0, 2, 3):
      scatter_points(row[column], clouds[column])
    for triangle in pcjax.patches.solid(clean, adversarial).triangles @ VIEW_MATRIX:
      row[2].fill(*triangle.T[:2], color="orangered", alpha=0.3, linewidth=0.2)
    label = model.class_name(output.data.require_labels()[index])
    predictions = [model.class_name(int(model(cloud).argmax())) for cloud in clouds]
    predictions[2] = ""
    fooled_count, correct_count = scans.count_outcomes()[index]
    scan_caption = f"a new scan; {fooled_count}/{correct_count} fooled"
    captions = "clean", "moved points", "patch", scan_caption
    for axes, prediction, caption in zip(row, predictions, captions, strict=True):
      annotate_axes(axes, prediction, label, caption)
  return {"figure_4": figure}


EXPERIMENT = table_runner.Experiment(
  "scp_physical", "SCP: a physical patch", build_tables, draw_plots
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
