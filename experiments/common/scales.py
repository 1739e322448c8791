"""Scales: how many clouds and steps of the papers' protocol are run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

SMOKE_LIMITS = {
  "steps": 2,
  "rounds": 1,
  "max_points": 10,
  "candidates": 8,
  "max_queries": 20,
}
_MIN_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Scale:
  """The number of test clouds for each kind of row. None selects all clouds.

  Attributes:
    name: The value of --scale.
    primary_clouds: For primary rows on PointNet. Primary rows take all their steps.
    slow_primary_clouds: For primary rows on the slower networks.
    pointnet_clouds: For the other rows on PointNet.
    other_clouds: For the other rows on the slower networks.
    step_divisor: Divides the steps of non-primary rows, down to 100 per round.
    scan_count: The number of simulated scans of each patched object.
  """

  name: str
  primary_clouds: int | None = None
  slow_primary_clouds: int | None = None
  pointnet_clouds: int | None = None
  other_clouds: int | None = None
  step_divisor: int = 1
  scan_count: int = 100

  @property
  def is_smoke(self) -> bool:
    return self.name == "smoke"

  def select_values[T](self, values: Sequence[T], smoke_count: int = 1) -> Sequence[T]:
    """Returns `values`, or at smoke scale the first `smoke_count`, to compile less."""
    return values[:smoke_count] if self.is_smoke else values

  def get_cloud_count(self, model: str, is_primary: bool) -> int | None:
    """Returns the number of clouds for a row."""
    if model.startswith("pointnet"):
      return self.primary_clouds if is_primary else self.pointnet_clouds
    return self.slow_primary_clouds if is_primary else self.other_clouds

  def limit_options(
    self, options: Mapping[str, Any], full_steps: bool
  ) -> dict[str, Any]:
    """Returns an attack's `options` under the limits of this scale."""
    limits = SMOKE_LIMITS if self.is_smoke else {}
    if "steps" in options and not (full_steps or self.is_smoke):
      limits = {"steps": max(_MIN_STEPS, options["steps"] // self.step_divisor)}
    return {
      name: value if value is None or name not in limits else min(value, limits[name])
      for name, value in options.items()
    }


SCALES = {
  scale.name: scale
  for scale in (
    Scale("smoke", 2, 2, 2, 2, scan_count=2),
    Scale("cpu", 100, 12, 48, 24, step_divisor=5, scan_count=50),
    Scale("paper"),
  )
}
