"""SCP's Table 1 and Fig. 3: against the other sparse attacks.

python -m experiments.scp_sparse --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import plots, scp_tables, table_runner
from experiments.common.runs import RunCache
from experiments.common.scales import Scale
from experiments.common.scp_tables import CD, HD, ONE_WAY_HD, POINTS, SUCCESS
from experiments.common.tables import Section, Table

_BASELINES = ("high_sal", "low_sal", "adv_stick", "rand_occ", "crit_occ", "mini_pert")


def build_tables(scale: Scale) -> list[Table]:
  rows, columns = (
    scp_tables.build_rows(scale, _BASELINES),
    (SUCCESS, CD, HD, ONE_WAY_HD, POINTS),
  )
  return [Table("scp_1", "Table 1", ("Model", "Attack"), rows, columns)]


def draw_plots(cache: RunCache, section: Section) -> table_runner.Plots:
  runs = scp_tables.build_runs(cache.scale, _BASELINES, "pointnet")
  del runs["scp"]  # Its primary run is drawn instead.
  return {"figure_3": plots.draw_examples(cache, runs)}


EXPERIMENT = table_runner.Experiment(
  "scp_sparse", "SCP: against sparse attacks", build_tables, draw_plots
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
