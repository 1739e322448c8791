"""The rows and columns that SCP's tables share."""

from collections.abc import Sequence

from experiments.common.runs import Run, get_title
from experiments.common.scales import Scale
from experiments.common.tables import Column, Row, create_rate_column

MODELS = ("pointnet", "dgcnn", "point_transformer", "mamba3d")

SUCCESS = create_rate_column("Success", "success")
POINTS = Column("Points", "fooled/points_changed", decimals=1)
CD = Column("CD (1e-4)", "fooled/chamfer", 1e-4)
HD = Column("HD (1e-2)", "fooled/hausdorff", 1e-2)
ONE_WAY_HD = Column("One-sided HD (1e-2)", "fooled/one_way_hausdorff", 1e-2)
L2 = Column("Frobenius norm", "fooled/l2_frobenius")
GR = Column("GR", "fooled/regularity", decimals=3)
CURVATURE = Column("Curv (1e-2)", "fooled/curvature", 1e-2)
EMD = Column("EMD (1e-2)", "fooled/emd", 1e-2)
SECONDS = Column("Seconds per cloud", "seconds")
ALL_COLUMNS = SUCCESS, CD, HD, ONE_WAY_HD, L2, GR, CURVATURE, EMD, POINTS

SCP = Run("scp")
PRIMARY_SCP = Run("scp", is_primary=True)


def build_runs(scale: Scale, baselines: Sequence[str], model: str) -> dict[str, Run]:
  """Returns the baselines, SCP and `sparse`, and on PointNet also SCP's primary run."""
  runs = {name: Run(name, model) for name in (*scale.select_values(baselines), "scp")}
  runs[get_title("sparse")] = Run("sparse", model)
  return runs | ({"scp, in full": PRIMARY_SCP} if model == PRIMARY_SCP.model else {})


def build_rows(scale: Scale, baselines: Sequence[str]) -> list[Row]:
  """Returns a row for each model and each of `build_runs`."""
  return [
    Row((model, name), run)
    for model in scale.select_values(MODELS)
    for name, run in build_runs(scale, baselines, model).items()
  ]
