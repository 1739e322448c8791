"""pcjax's own `sparse` against SCP, on the same clouds and with all their steps.

python -m experiments.own_sparse --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import table_runner
from experiments.common.runs import Run
from experiments.common.scales import Scale
from experiments.common.scp_tables import CD, HD, MODELS, POINTS, SECONDS, SUCCESS
from experiments.common.tables import Row, Table

_RUNS = (
  ("sparse", Run("sparse")),
  ("scp", Run("scp")),
  ("sparse, 8 points", Run("sparse", options={"max_points": 8})),
)


def build_tables(scale: Scale) -> list[Table]:
  rows = [
    Row((model, name), run._replace(model=model, is_primary=True))
    for model in scale.select_values(MODELS)
    for name, run in scale.select_values(_RUNS, 2)
  ]
  minimal_run = Run("sparse", options={"fewest": True})
  rows.append(Row(("pointnet", "sparse, the fewest points"), minimal_run))
  columns = SUCCESS, POINTS, CD, HD, SECONDS
  return [Table("own_sparse", "Against SCP", ("Model", "Attack"), rows, columns)]


EXPERIMENT = table_runner.Experiment(
  "own_sparse", "pcjax's own sparse attack", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
