"""CoSA's Table III: the attack with and without each of its two subspaces.

python -m experiments.cosa_ablation --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import cosa_tables, table_runner
from experiments.common.scales import Scale
from experiments.common.tables import Table

_SUBSPACES = {
  "both": (True, True),
  "neither": (False, False),
  "base only": (True, False),
  "perturbation only": (False, True),
}


def build_tables(scale: Scale) -> list[Table]:
  rows, comparisons = [], []
  for epsilon in scale.select_values(cosa_tables.BUDGETS):
    cosa = cosa_tables.create_run("cosa", epsilon)
    runs = {
      name: cosa.with_options(base_subspace=base, perturbation_subspace=perturbation)
      for name, (base, perturbation) in scale.select_values(list(_SUBSPACES.items()), 2)
    }
    runs |= cosa_tables.build_cosa_controls(cosa)
    group = [
      cosa_tables.create_row(scale, run, epsilon, name) for name, run in runs.items()
    ]
    rows += group
    comparisons += cosa_tables.compare_with_first(group)
  headings = "ε", "Subspaces"
  return [
    Table("cosa_3", "Table III", headings, rows, cosa_tables.COLUMNS, comparisons)
  ]


EXPERIMENT = table_runner.Experiment(
  "cosa_ablation", "CoSA: subspace ablation", build_tables
)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
