"""pcjax's own `transfer` attack: its rates, its controls and an ablation.

  python -m experiments.own_transfer --scale=cpu --data=PATH --out=DIR

Its defaults were chosen on validation clouds with DGCNN as the only target, so the
mean over the held-out targets is reported separately.
"""

from typing import Any

from experiments.common import cosa_tables, table_runner
from experiments.common.runs import Run
from experiments.common.scales import Scale
from experiments.common.tables import Column, Table, create_rate_column

_TRANSFER = Run("transfer", is_primary=True)
_HELD_OUT_MODELS = ("pct", "pointmamba")
_SURROGATE_ENSEMBLE = "pointnet,pointnet_at,pointnet2"
_NO_TRANSFORMS: dict[str, Any] = {"shift": 0, "stretch": 0, "rotation": 0, "warp": 0}
_ABLATIONS: dict[str, dict[str, Any]] = {
  "no views": _NO_TRANSFORMS,
  "views that only shift": _NO_TRANSFORMS | {"shift": 0.1},
  "views that do not shift": {"shift": 0},
  "a margin loss": {"loss": "margin"},
  "50 steps": {"steps": 50},
}
_COLUMNS = (
  *cosa_tables.COLUMNS,
  create_rate_column("Mean without DGCNN", "unseen"),
  Column("Max CD (1e-3)", "worst/chamfer", 1e-3, 3),
  Column("Max HD (1e-2)", "worst/hausdorff", 1e-2, 3),
)


def _build_table(scale: Scale, name: str, title: str, runs: dict[str, Run]) -> Table:
  mean_rates = {
    "transfer": cosa_tables.select_models(scale, "pointnet"),
    "unseen": _HELD_OUT_MODELS,
  }
  rows = [
    cosa_tables.create_row(scale, run, label)._replace(mean_rates=mean_rates)
    for label, run in runs.items()
  ]
  return Table(
    name, title, ("Attack",), rows, _COLUMNS, cosa_tables.compare_with_first(rows)
  )


def build_tables(scale: Scale) -> list[Table]:
  runs = {"transfer": _TRANSFER} | cosa_tables.build_matched_controls(
    _TRANSFER, steps=400
  )
  runs["transfer, from three surrogates"] = _TRANSFER._replace(
    model=_SURROGATE_ENSEMBLE
  )
  ablations = {"the defaults": _TRANSFER} | {
    name: _TRANSFER.with_options(**options)
    for name, options in scale.select_values(list(_ABLATIONS.items()))
  }
  return [
    _build_table(scale, "own_transfer", "From PointNet", runs),
    _build_table(scale, "own_ablation", "Ablation", ablations),
  ]


EXPERIMENT = table_runner.Experiment(
  "own_transfer", "pcjax's own transfer attack", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
