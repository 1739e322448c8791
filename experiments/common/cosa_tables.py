"""The rows, columns and sign tests that CoSA's tables share."""

from collections.abc import Sequence

from experiments.common.runs import Run
from experiments.common.scales import Scale
from experiments.common.sign_tests import Comparison, compare_rows
from experiments.common.tables import Column, Row, create_rate_column

MODELS = ("pointnet", "dgcnn", "pct", "pointmamba")
BUDGETS = (0.18, 0.45)
AUTOENCODERS = ("point_mae", "point_flow")
PERCEPTUAL_WEIGHTS = (2500.0, 1.0, 250.0, 1000.0, 10000.0)
POINT_WISE_CONTROL = "control: point_wise"
DISTORTION_COLUMNS = (
  Column("CD (1e-3)", "all/chamfer", 1e-3),
  Column("HD (1e-2)", "all/hausdorff", 1e-2),
)
COLUMNS = (
  *(create_rate_column(name, name) for name in MODELS),
  create_rate_column("Mean transfer", "transfer"),
  *DISTORTION_COLUMNS,
)
_PRIMARY_ATTACKS = ("aof", "cfg", "cosa", "transfer")


def create_run(
  attack: str, epsilon: float = BUDGETS[0], model: str = "pointnet"
) -> Run:
  """Returns a non-primary run under the budget `epsilon`."""
  return Run(attack, model, {"epsilon": epsilon})


def mark_primary(run: Run) -> Run:
  """Returns `run`, as a primary run if its attack, model and budget qualify."""
  is_default = run.model == "pointnet" and run.options == {"epsilon": BUDGETS[0]}
  return run._replace(is_primary=is_default and run.attack in _PRIMARY_ATTACKS)


def build_matched_controls(reference: Run, steps: int | None = None) -> dict[str, Run]:
  """Returns the controls with the distortion of `reference`, by label."""
  controls = {
    f"control: {name}": Run(
      name, reference.model, is_primary=reference.is_primary, reference=reference
    )
    for name in ("point_wise", "gaussian_noise", "snapped")
  }
  if steps is not None:
    controls[POINT_WISE_CONTROL] = controls[POINT_WISE_CONTROL].with_options(
      steps=steps
    )
  return controls


def build_cosa_controls(cosa: Run) -> dict[str, Run]:
  """Returns the matched controls and the decoder's output for `cosa`, by label."""
  decoded = create_decoding_run(cosa).with_options(epsilon=cosa.options["epsilon"])
  return build_matched_controls(cosa, cosa.options.get("steps")) | {
    "control: decoded": decoded
  }


def create_decoding_run(cosa: Run, base_subspace: bool = True) -> Run:
  """Returns the run that outputs the decoded cloud, without any step or clipping."""
  return cosa.with_options(
    steps=0, residual=False, epsilon=None, base_subspace=base_subspace
  )


def select_models(scale: Scale, excluded: str | None = None) -> list[str]:
  """Returns the target models at `scale`, except `excluded`."""
  return [
    name for name in scale.select_values(MODELS, smoke_count=2) if name != excluded
  ]


def create_row(scale: Scale, run: Run, *labels: object) -> Row:
  """Returns a row in which every model classifies the clouds of `run`."""
  return Row(
    tuple(map(str, labels)),
    run,
    target_models={name: name for name in select_models(scale)},
    mean_rates={"transfer": select_models(scale, run.model)},
  )


def compare_with_first(rows: Sequence[Row]) -> list[Comparison]:
  """Returns the sign tests on transfer of the first row against each other row."""
  first, *others = rows
  return [
    compare_rows(first.name, row.name, first.mean_rates["transfer"]) for row in others
  ]
