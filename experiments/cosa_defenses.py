"""CoSA's Table II: non-adaptive attacks from PointNet on defended target models.

python -m experiments.cosa_defenses --scale=cpu --data=PATH --out=DIR
"""

from experiments.common import cosa_tables, table_runner
from experiments.common.runs import get_title
from experiments.common.scales import Scale
from experiments.common.sign_tests import Comparison
from experiments.common.tables import Row, Table, create_rate_column, format_row_name

_ATTACKS = ("cosa", "cfg", "aof", "adv3d", "knn", "advpc", "pf_attack", "transfer")
_DEFENSES = {"srs": "SRS", "sor": "SOR", "dup_net": "DUP-Net"}
# The target models and defenses that each sign test sums over. The last group was
# chosen after the table was measured.
_TEST_GROUPS = {
  "PointNet, three defenses": (cosa_tables.MODELS[:1], tuple(_DEFENSES)),
  "other networks, three defenses": (cosa_tables.MODELS[1:], tuple(_DEFENSES)),
  "all networks, SOR and DUP-Net": (cosa_tables.MODELS, ("sor", "dup_net")),
}


def _build_comparisons(epsilon: float, attack: str) -> list[Comparison]:
  return [
    Comparison(
      f"{group}, ε = {epsilon}: cosa vs. {attack}",
      [
        (format_row_name(m, epsilon, "cosa"), format_row_name(m, epsilon, attack))
        for m in models
      ],
      defenses,
    )
    for group, (models, defenses) in _TEST_GROUPS.items()
  ]


def build_tables(scale: Scale) -> list[Table]:
  rows, comparisons = [], []
  for epsilon in scale.select_values(cosa_tables.BUDGETS):
    runs = {
      get_title(name): cosa_tables.mark_primary(cosa_tables.create_run(name, epsilon))
      for name in scale.select_values(_ATTACKS, 3)
    }
    runs |= cosa_tables.build_cosa_controls(runs["cosa"])
    for model in scale.select_values(cosa_tables.MODELS):
      targets = {defense: f"{model}+{defense}" for defense in _DEFENSES}
      targets |= {"none": model, "at": f"{model}_at"}
      rows += [
        Row((model, str(epsilon), name), run, targets) for name, run in runs.items()
      ]
    for name in list(runs)[1:]:
      comparisons += _build_comparisons(epsilon, name)
  titles = {"none": "No defense", **_DEFENSES, "at": "Adversarial training"}
  columns = [create_rate_column(title, key) for key, title in titles.items()]
  columns += cosa_tables.DISTORTION_COLUMNS
  headings = "Target", "ε", "Attack"
  return [Table("cosa_2", "Table II", headings, rows, columns, comparisons)]


EXPERIMENT = table_runner.Experiment("cosa_defenses", "CoSA: defenses", build_tables)

if __name__ == "__main__":
  table_runner.run_as_program(EXPERIMENT)
