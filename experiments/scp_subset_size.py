"""SCP's Table 3: the attack on PointNet by the maximum number of moved points.

python -m experiments.scp_subset_size --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import table_runner
from experiments.common.scales import Scale
from experiments.common.scp_tables import ALL_COLUMNS, PRIMARY_SCP, SCP
from experiments.common.tables import Row, Table

_SUBSET_SIZES = (2, 5, 10, 20)


def build_tables(scale: Scale) -> list[Table]:
  runs = {
    str(size): SCP.with_options(max_points=size)
    for size in scale.select_values(_SUBSET_SIZES)
  }
  runs |= {"default": SCP, "default, in full": PRIMARY_SCP}
  rows = [Row((name,), run) for name, run in runs.items()]
  return [Table("scp_3", "Table 3", ("Max points",), rows, ALL_COLUMNS)]


EXPERIMENT = table_runner.Experiment(
  "scp_subset_size", "SCP: subset size", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
