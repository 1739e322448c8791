"""SCP's Table 2: against attacks that move every point.

python -m experiments.scp_dense --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import scp_tables, table_runner
from experiments.common.scales import Scale
from experiments.common.tables import Table

_BASELINES = ("aof", "pgd", "ifgm", "geoa3", "si_adv")


def build_tables(scale: Scale) -> list[Table]:
  rows = scp_tables.build_rows(scale, _BASELINES)
  return [Table("scp_2", "Table 2", ("Model", "Attack"), rows, scp_tables.ALL_COLUMNS)]


EXPERIMENT = table_runner.Experiment(
  "scp_dense", "SCP: against dense attacks", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
