"""CoSA's Tables I, IV and V and its Fig. 3; and transfer against distortion.

python -m experiments.cosa_transfer --scale=cpu --data=PATH --out=DIR
"""

from matplotlib.figure import Figure

from experiments.common import cosa_tables, plots, table_runner
from experiments.common.cosa_tables import (
  BUDGETS,
  COLUMNS,
  build_cosa_controls,
  compare_with_first,
  create_row,
  create_run,
  mark_primary,
)
from experiments.common.measures import Measurements
from experiments.common.runs import Run, RunCache, get_title
from experiments.common.scales import Scale
from experiments.common.sign_tests import compare_rows
from experiments.common.tables import Column, Row, Section, Table, create_rate_column

_ATTACKS = (
  *("cosa", "cfg", "aof", "adv3d", "knn", "advpc"),
  *("pf_attack", "shape_adv", "mat_adv", "transfer"),
)
_COLORS = [f"C{index}" for index in range(10) if index != 7]  # The controls are gray.
_CURVE_BUDGETS = (0.18, 0.45, 0.09, 0.045)
# `epsilon` is the square root of the paper's HD. The other options were chosen on
# validation clouds, where more steps gained nothing.
_COSA_AT_PAPER_HD = (
  create_run("cosa", 0.103)
  ._replace(is_primary=True)
  .with_options(
    hausdorff_weight=0,
    perceptual_weight=2100,
    learning_rate=0.03,
    steps=400,
    evaluation_interval=1,
  )
)
# Baseline rows of the curves, each with the CoSA row of the nearest lower CD. The
# tests per budget include such a pair for AOF.
_CD_MATCHED_ROWS = (
  ("cosa, by its weight / 1000.0", "pf_attack / 0.18"),
  ("cosa, by its weight / 250.0", "cfg / 0.18"),
  ("cosa, by its weight / 1.0", f"{get_title('mat_adv')} / 0.18"),
  ("cosa, by its weight / 1000.0", f"{get_title('mat_adv')} / 0.09"),
  ("cosa / 0.09", f"{get_title('mat_adv')} / 0.045"),
)


def _build_runs(
  scale: Scale, epsilon: float = BUDGETS[0], source: str = "pointnet"
) -> dict[str, Run]:
  """Returns a non-primary run of every attack, by title."""
  names = scale.select_values(_ATTACKS, 3)
  return {get_title(name): create_run(name, epsilon, source) for name in names}


def _build_runs_with_controls(
  scale: Scale, source: str, epsilon: float
) -> dict[str, Run]:
  """Returns every attack from `source` under `epsilon`, and CoSA's controls."""
  runs = _build_runs(scale, epsilon, source)
  without_residual = runs["cosa"].with_options(residual=False)
  runs = {name: mark_primary(run) for name, run in runs.items()}
  return (
    runs | {"cosa, decoded anew": without_residual} | build_cosa_controls(runs["cosa"])
  )


def _build_primary_table(scale: Scale) -> Table:
  """CoSA and its controls on the most clouds, at the defaults and at the paper's HD."""
  settings = {
    "the defaults": mark_primary(create_run("cosa")),
    "the paper's HD": _COSA_AT_PAPER_HD,
  }
  rows, comparisons = [], []
  for setting, cosa in settings.items():
    runs = {"cosa": cosa} | build_cosa_controls(cosa)
    if cosa is _COSA_AT_PAPER_HD:
      runs[get_title("transfer")] = mark_primary(create_run("transfer"))
    group = [create_row(scale, run, setting, name) for name, run in runs.items()]
    rows += group
    comparisons += compare_with_first(group)
  return Table(
    "cosa_aim", "From PointNet", ("Setting", "Attack"), rows, COLUMNS, comparisons
  )


def _build_transfer_table(scale: Scale) -> Table:
  rows, comparisons = [], []
  for epsilon in scale.select_values(BUDGETS):
    for source in scale.select_values(cosa_tables.MODELS):
      runs = _build_runs_with_controls(scale, source, epsilon).items()
      group = [create_row(scale, run, source, epsilon, name) for name, run in runs]
      rows += group
      comparisons += compare_with_first(group)
  return Table(
    "cosa_1", "Table I", ("Source", "ε", "Attack"), rows, COLUMNS, comparisons
  )


def _build_cost_table(scale: Scale) -> Table:
  runs = _build_runs_with_controls(scale, "pointnet", BUDGETS[0])
  rows = [Row((name,), run) for name, run in runs.items() if "control" not in name]
  columns = (
    create_rate_column("Success", "success"),
    Column("Seconds per cloud", "seconds"),
    Column("CD (1e-3)", "fooled/chamfer", 1e-3),
    Column("HD (1e-2)", "fooled/hausdorff", 1e-2),
    Column("Mean displacement (1e-2)", "fooled/l2_mean", 1e-2),
  )
  return Table("cosa_4_5", "Tables IV and V", ("Attack",), rows, columns)


def _build_curve_table(scale: Scale) -> Table:
  """Each attack at several distortions, on the same clouds and with reduced steps."""
  rows, comparisons = [], []
  for epsilon in scale.select_values(_CURVE_BUDGETS, 2):
    runs = _build_runs(scale, epsilon)
    runs |= build_cosa_controls(runs["cosa"])
    group = [create_row(scale, run, name, epsilon) for name, run in runs.items()]
    rows += group
    comparisons += compare_with_first(group)
  for weight in scale.select_values(cosa_tables.PERCEPTUAL_WEIGHTS):
    run = create_run("cosa").with_options(perceptual_weight=weight)
    rows.append(create_row(scale, run, "cosa, by its weight", weight))
  targets = cosa_tables.select_models(scale, "pointnet")
  comparisons += [
    compare_rows(first, second, targets) for first, second in _CD_MATCHED_ROWS
  ]
  title, headings = "Transfer from PointNet by distortion", ("Attack", "ε or weight")
  return Table("curves", title, headings, rows, COLUMNS, comparisons)


def build_tables(scale: Scale) -> list[Table]:
  return [
    _build_primary_table(scale),
    _build_transfer_table(scale),
    _build_cost_table(scale),
    _build_curve_table(scale),
  ]


def _draw_curves(cache: RunCache, section: Section) -> Figure:
  figure, grid = plots.create_grid(2, 1, 10, 5.4)
  curves: dict[str, list[Measurements]] = {}
  for name, record in section["curves"].items():
    if "transfer" in record["figures"]:
      curves.setdefault(name.partition(" / ")[0], []).append(record["figures"])
  baselines = (name for name in curves if not name.startswith(("cosa", "control")))
  colors = dict(zip(baselines, _COLORS, strict=False))
  table = _build_primary_table(cache.scale)
  published = table.get_published_values(cache.assets.dataset_name, table.rows[0])
  for axes, column in zip(grid.flat, cosa_tables.DISTORTION_COLUMNS, strict=True):
    for index, (name, rows) in enumerate(sorted(curves.items())):
      rows = sorted(rows, key=lambda row: row[column.key]["value"])
      plots.plot_rates(
        axes,
        [row[column.key]["value"] / column.unit for row in rows],
        [row["transfer"] for row in rows],
        label=name,
        color=colors.get(name, "gray" if "control" in name else "black"),
        marker="os^vDP*X"[index % 8],
        markersize=7,
        linestyle="--" if "control" in name else "-",
      )
    if column.key in published:
      position = published[column.key] / column.unit, 100 * published["transfer"]
      axes.plot(*position, "*", color="red", markersize=16, label="CoSA in the paper")
    axes.set(xscale="log", xlabel=column.title, ylabel="Mean transfer (%)")
  figure.legend(
    *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4
  )
  return figure


def draw_plots(cache: RunCache, section: Section) -> table_runner.Plots:
  runs = {name: mark_primary(run) for name, run in _build_runs(cache.scale).items()}
  return {
    "curves": _draw_curves(cache, section),
    "figure_3": plots.draw_examples(cache, runs),
  }


EXPERIMENT = table_runner.Experiment(
  "cosa_transfer", "CoSA: transfer", build_tables, draw_plots
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
