"""Displays clouds in a notebook."""

import dataclasses
import html
import io
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from pcjax import validation
from pcjax.attacks.result import AttackResult
from pcjax.evaluation import prediction, ragged_batches
from pcjax.models import adapters, classifier, normal_inputs
from pcjax.reporting import html_report, perturbation_view, plots
from pcjax.reporting.perturbation_view import LabeledView, PerturbationView
from pcjax.terminal import escape_control_characters

_MAX_CLOUDS = 32


@dataclasses.dataclass(frozen=True, repr=False)
class Drawing:
  """An interactive viewer, with a PNG for front ends that run no scripts."""

  views: list[LabeledView]

  def __repr__(self) -> str:
    lines = (
      f"{v.name}: {v.clean_prediction} -> {v.prediction}, {v.perturbation.caption}"
      for v in self.views
    )
    return "\n".join(map(escape_control_characters, lines))

  def _repr_html_(self) -> str:
    page = html.escape(html_report.render_viewer(self.views))
    return (
      f'<iframe sandbox="allow-scripts" srcdoc="{page}" title="Clouds"'
      ' style="width: 100%; height: 480px; border: 0"></iframe>'
    )

  def _repr_png_(self) -> bytes:
    plots.draw_views(self.views[: plots.MAX_CLOUDS], "", buffer := io.BytesIO())
    return buffer.getvalue()


def show(
  model: classifier.Model,
  clean: Float[ArrayLike, "*b n 3"],
  result: AttackResult | Float[ArrayLike, "*b m 3"],
  names: Sequence[str] | None = None,
) -> Drawing:
  """Returns clean clouds beside adversarial ones, for a notebook to display.

  Args:
    model: Predicts the classes of both. It need not be the attacked model.
    clean: A cloud, or a batch of which the first 32 are shown.
    result: The result of an attack, `run` or `load_results`, or only the points.
    names: A name for each cloud.
  """
  arrays = clean, getattr(result, "points", result), getattr(result, "mask", None)
  clean, points, mask = map(validation.convert_tensors, arrays)
  if np.ndim(clean) == 2:
    clean, points = np.asarray(clean)[None], [points]
    mask = None if mask is None else [mask]
  clouds = validation.validate_clouds(clean, batched=True, name="clean")
  [(_, points, mask, _)] = ragged_batches.group_by_size(clouds, points, mask)
  model, key = adapters.coerce_model(model, clouds.shape[1]), jax.random.key(0)
  model = normal_inputs.bind_clean_clouds(model, clouds)
  predictions = [
    prediction.predict_logits(model, batch[:_MAX_CLOUDS], key).argmax(-1)
    for batch in (clouds, points)
  ]
  views = []
  for index, (before, after) in enumerate(zip(*predictions, strict=True)):
    name = f"cloud {index}" if names is None else names[index]
    view = PerturbationView.from_clouds(clouds[index], points[index], mask[index])
    class_names = map(model.class_name, (before, after, before))
    views.append(
      LabeledView(name, perturbation_view.fit_to_unit_ball(view), *class_names)
    )
  return Drawing(views)
