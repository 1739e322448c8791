"""SCP's Table 4: the full Hessian against greedy selection, and two controls.

  python -m experiments.scp_hessian --scale=cpu --data=PATH --out=DIR

`full` applies the Schur test to every point, and `greedy` to the 256 points with the
largest gradients.
"""

from typing import Any

from experiments.common import table_runner
from experiments.common.runs import Run
from experiments.common.scales import Scale
from experiments.common.scp_tables import (
  CD,
  GR,
  HD,
  L2,
  MODELS,
  POINTS,
  SECONDS,
  SUCCESS,
)
from experiments.common.tables import Row, Table

_SELECTIONS: dict[str, dict[str, Any]] = {
  "greedy": {},
  "control: largest gradients": {"selection": "gradient"},
  "control: random": {"selection": "random"},
  "full": {"candidates": 1024},
}


def build_tables(scale: Scale) -> list[Table]:
  rows = [
    Row((model, name), Run("scp", model, options))
    for model in scale.select_values(MODELS)
    for name, options in _SELECTIONS.items()
  ]
  columns = SUCCESS, CD, HD, L2, GR, POINTS, SECONDS
  return [Table("scp_4", "Table 4", ("Model", "Selection"), rows, columns)]


EXPERIMENT = table_runner.Experiment(
  "scp_hessian", "SCP: point selection", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
