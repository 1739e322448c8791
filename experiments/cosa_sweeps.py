"""CoSA's Figs. 4 to 6: the three loss weights, the number of prototypes and the rank.

  python -m experiments.cosa_sweeps --scale=cpu --data=PATH --out=DIR

The paper gives no numbers for its curves, so only its default setting is listed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from experiments.common import cosa_tables, plots, table_runner
from experiments.common.cosa_tables import BUDGETS
from experiments.common.runs import RunCache
from experiments.common.scales import Scale
from experiments.common.tables import Row, Section, Table


class _Sweep(NamedTuple):
  """The `values` of one hyperparameter. The first is its default."""

  figure_number: int
  parameter: str
  values: Sequence[float]
  epsilon: float = BUDGETS[0]

  def create_row(self, scale: Scale, value: float) -> Row:
    run = cosa_tables.create_run("cosa", self.epsilon)
    if self.parameter == "prototypes":
      run = run._replace(prototype_count=int(value))
    else:
      run = run.with_options(**{self.parameter: value})
    return cosa_tables.create_row(
      scale, run, self.parameter, self.epsilon, f"{value:g}"
    )


_SWEEPS = (
  _Sweep(4, "perceptual_weight", cosa_tables.PERCEPTUAL_WEIGHTS),
  _Sweep(4, "rank_weight", (1e-4, 1e-6, 1e-2, 1.0)),
  _Sweep(4, "orthogonality_weight", (1e-3, 1e-5, 1e-1, 10.0)),
  *(_Sweep(5, "prototypes", (5, 3, 7, 9), budget) for budget in BUDGETS),
  *(_Sweep(6, "rank", (3, 1, 2, 5), budget) for budget in BUDGETS),
)


def build_tables(scale: Scale) -> list[Table]:
  rows, comparisons = [], []
  for sweep in _SWEEPS:
    # Two values for the prototypes, so that a smoke test also builds a prior.
    values = scale.select_values(sweep.values, 1 + (sweep.parameter == "prototypes"))
    rows += [sweep.create_row(scale, value) for value in sorted(values)]
    comparisons += cosa_tables.compare_with_first(
      [sweep.create_row(scale, value) for value in values]
    )
  controls = cosa_tables.build_cosa_controls(cosa_tables.create_run("cosa"))
  rows += [
    cosa_tables.create_row(scale, run, name, BUDGETS[0], "")
    for name, run in controls.items()
  ]
  headings, columns = ("Hyperparameter", "ε", "Value"), cosa_tables.COLUMNS
  return [Table("cosa_sweeps", "Figs. 4 to 6", headings, rows, columns, comparisons)]


def draw_plots(cache: RunCache, section: Section) -> table_runner.Plots:
  figures, scale = {}, cache.scale
  for number in dict.fromkeys(sweep.figure_number for sweep in _SWEEPS):
    sweeps = [sweep for sweep in _SWEEPS if sweep.figure_number == number]
    figures[f"figure_{number}"], [grid] = plots.create_grid(1, len(sweeps), 4.2, 3.6)
    for axes, sweep in zip(grid, sweeps, strict=True):
      values = sorted(scale.select_values(sweep.values))
      names = (sweep.create_row(scale, value).name for value in values)
      rows = [section["cosa_sweeps"][name]["figures"] for name in names]
      positions = range(
        len(values)
      )  # Evenly spaced, so that tick labels never overlap.
      for model in filter(cache.assets.has_weights, cosa_tables.select_models(scale)):
        plots.plot_rates(axes, positions, [row[model] for row in rows], label=model)
      axes.set(
        xlabel=f"{sweep.parameter} and CD (1e-3)",
        ylabel="Success (%)",
        title=f"ε = {sweep.epsilon}",
      )
      tick_labels = [
        f"{value:g}\nCD {1e3 * row['all/chamfer']['value']:.1f}"
        for value, row in zip(values, rows, strict=True)
      ]
      axes.set_xticks(positions, tick_labels, size=8)
    grid[0].legend(fontsize=8, loc="lower left")
  return figures


EXPERIMENT = table_runner.Experiment(
  "cosa_sweeps", "CoSA: hyperparameters", build_tables, draw_plots
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
