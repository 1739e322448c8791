"""The perturbation of one cloud, as plots, reports and PLY files display it."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy.spatial import KDTree

from pcjax.evaluation.results import Results
from pcjax.metrics import MOVED_THRESHOLD
from pcjax.types import HostCloud

UNMOVED_COLOR = (143, 168, 196)
COLOR_STOPS = ((255, 184, 77), (232, 64, 28), (107, 0, 24))  # By ascending norm.
MAX_LINE_COUNT = 128  # Up to this many displacements are drawn as lines.


class PerturbationView(NamedTuple):
  """A clean cloud and its adversarial version.

  Attributes:
    clean: The clean cloud.
    adversarial: The adversarial cloud.
    mask: Its remaining points.
    origins: The clean point of the same index or, if the sizes differ, the nearest.
    norms: The distances from `origins`; 0 for a removed or non-finite point.
  """

  clean: HostCloud
  adversarial: Float[np.ndarray, "m 3"]
  mask: Bool[np.ndarray, " m"]
  origins: Float[np.ndarray, "m 3"]
  norms: Float[np.ndarray, " m"]

  @classmethod
  def from_clouds(
    cls, clean: HostCloud, adversarial: HostCloud, mask: Bool[np.ndarray, " m"]
  ) -> Self:
    origins = clean
    if clean.shape != adversarial.shape:
      origins = clean[KDTree(clean).query(np.nan_to_num(adversarial))[1]]
    norms = np.linalg.norm(adversarial.astype(float) - origins, axis=-1)
    return cls(clean, adversarial, mask, origins, np.nan_to_num(norms, posinf=0) * mask)

  @property
  def moved(self) -> Bool[np.ndarray, " m"]:
    return self.norms > MOVED_THRESHOLD

  @property
  def caption(self) -> str:
    moved, removed = self.moved.sum(), np.sum(~self.mask)
    if (added := len(self.adversarial) - len(self.clean)) > 0 and not removed:
      return f"{added:,} points added"
    if not removed:
      return f"{moved:,} points moved"
    return f"{removed:,} points removed" + (f", {moved:,} moved" if moved else "")

  def compute_colors(self, max_norm: float | None = None) -> UInt8[np.ndarray, "m 3"]:
    """Returns RGB colors; those of moved points are darkest at `max_norm`."""
    fractions = self.norms / max(max_norm or self.norms.max(), MOVED_THRESHOLD)
    stops = np.linspace(0, 1, len(COLOR_STOPS))
    channels = [np.interp(fractions, stops, c) for c in np.transpose(COLOR_STOPS)]
    colors = np.where(self.moved[:, None], np.stack(channels, 1), UNMOVED_COLOR)
    return colors.astype(np.uint8)


class LabeledView(NamedTuple):
  """A perturbation, scaled to the unit ball except for `norms`, with class names."""

  name: str
  perturbation: PerturbationView
  clean_prediction: str
  prediction: str
  label: str


def build_view(run: Results, index: int) -> PerturbationView:
  """Returns the perturbation of one cloud of `run`."""
  arrays = run.clean, run.adversarial, run.mask
  return PerturbationView.from_clouds(*(array[index] for array in arrays))


def fit_to_unit_ball(view: PerturbationView, mirror: bool = False) -> PerturbationView:
  """Translates and scales `view` so that its clean cloud fills the unit ball."""
  center = (view.clean.min(0) + view.clean.max(0)) / 2
  radius = np.linalg.norm(view.clean - center, axis=1).max() or 1
  scale = np.array([-1 if mirror else 1, 1, 1]) / radius
  fields = ("clean", "adversarial", "origins")
  return view._replace(**{f: (getattr(view, f) - center) * scale for f in fields})


def select_views(run: Results, max_count: int) -> dict[int, LabeledView]:
  """Returns up to `max_count` views by index, those correct when clean first."""
  indices = np.argsort(run.clean_prediction != run.label, kind="stable")[:max_count]
  class_arrays = run.clean_prediction, run.prediction, run.label
  # The conversion to y-up swaps two axes, which would display a mirror image.
  mirror = np.zeros(len(run), bool) if run.up is None else run.up != "y"
  return {
    index: LabeledView(
      run.name[index],
      fit_to_unit_ball(build_view(run, index), mirror[index]),
      *(run.class_name(classes[index]) for classes in class_arrays),
    )
    for index in indices.tolist()
  }
