"""Renders a run or an audit as one self-contained HTML page."""

import base64
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from jaxtyping import Float

from pcjax.data.scan_preparation import Preparation
from pcjax.evaluation import formatting, scoring
from pcjax.evaluation.results import Results
from pcjax.evaluation.statistics import Rate
from pcjax.reporting import perturbation_view
from pcjax.reporting.perturbation_view import LabeledView

_MAX_VIEWER_POINTS = 200_000  # Keeps a page near 5 MB.
_MAX_TABLE_ROWS = 2_500
_STEPS_PER_RADIUS = 2**13  # Quantizes coordinates, so 16 bits cover four radii.
_HISTOGRAM_METRICS = ("points_changed", "chamfer", "hausdorff", "longest_move")
_BIN_COUNT = 16


class _Histogram(NamedTuple):
  title: str
  counts: list[int]
  edges: list[str]


def write_report(file: Path, run: Results) -> None:
  """Writes the report of `run` to `file`."""
  outcomes = scoring.Outcomes.from_predictions(
    run.label, run.clean_prediction, run.success, run.target
  )
  max_view_count = max(1, _MAX_VIEWER_POINTS // run.adversarial.shape[1])
  views = perturbation_view.select_views(run, max_view_count)
  other_indices = [index for index in range(len(run)) if index not in views]
  classes = {
    run.class_name(label): outcomes.select_clouds(run.label == label).summarize_rates()
    for label in np.unique(run.label)
  }
  write_page(
    file,
    "report.html",
    run.summary,
    list(views.values()),
    run=run,
    outcomes=outcomes,
    table_indices=[*views, *other_indices][:_MAX_TABLE_ROWS],
    classes=classes,
    histograms=[
      _build_histogram(name, values)
      for name in _HISTOGRAM_METRICS
      if (
        values := _drop_non_finite(run.distortion[name][outcomes.is_adversarial])
      ).any()
    ],
  )


def write_page(
  file: Path,
  template: str,
  summary: Mapping[str, Any],
  views: Sequence[LabeledView],
  **context: Any,
) -> None:
  """Renders `template` for `summary` into `file`, with `views` in its viewer."""
  page = _load_template(template).render(
    summary=summary,
    title=formatting.format_title(summary),
    views=list(map(_encode_view, views)),
    settings=_format_settings(summary),
    max_table_rows=_MAX_TABLE_ROWS,
    **context,
  )
  file.write_text(page, encoding="utf-8", errors="replace")


def render_viewer(views: Sequence[LabeledView]) -> str:
  """Returns a page with only the interactive viewer."""
  encoded_views = list(map(_encode_view, views))
  return _load_template("viewer.html").render(views=encoded_views, title="Clouds")


@functools.cache
def _load_template(name: str) -> jinja2.Template:
  environment = jinja2.Environment(
    loader=jinja2.PackageLoader("pcjax.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
  )
  environment.filters.update(format_number=_format_number, get_rate=Rate.from_summary)
  return environment.get_template(
    name,
    globals={
      "formatting": formatting,
      "style": perturbation_view,
      "Preparation": Preparation,
    },
  )


def _format_number(value: float | None, spec: str) -> str:
  return "\N{EN DASH}" if value is None or not np.isfinite(value) else f"{value:{spec}}"


def _drop_non_finite(values: Float[np.ndarray, " b"]) -> Float[np.ndarray, " finite"]:
  return values[np.isfinite(values)]


def _build_histogram(name: str, values: Float[np.ndarray, " b"]) -> _Histogram:
  maximum, is_count = float(values.max()), name == "points_changed"
  maximum = _BIN_COUNT * np.ceil(maximum / _BIN_COUNT) if is_count else maximum
  counts, edges = np.histogram(values.astype(float), _BIN_COUNT, (0, maximum))
  labels = [f"{edge:,.0f}" if is_count else f"{edge:.3g}" for edge in edges]
  return _Histogram(formatting.METRIC_FORMATS[name].title, counts.tolist(), labels)


def _encode_view(view: LabeledView) -> dict[str, Any]:
  """Returns the input of `viewer.js`, with points as 16-bit integers in base 64."""
  fields = view._asdict()
  perturbation = fields.pop("perturbation")
  clean, adversarial, mask, origins, norms = perturbation
  is_visible = mask & np.isfinite(adversarial).all(1)
  moved = is_visible & perturbation.moved
  has_lines = moved.sum() <= perturbation_view.MAX_LINE_COUNT
  clouds = {
    "clean": clean,
    "unmoved": adversarial[is_visible & ~moved],
    "moved": adversarial[moved],
    "origins": origins[moved & has_lines],
    "removed": origins[~mask],
  }
  arrays = {
    name: np.clip(np.round(cloud * _STEPS_PER_RADIUS), -32767, 32767).astype("<i2")
    for name, cloud in clouds.items()
  } | {"colors": perturbation.compute_colors()[moved]}
  fields |= {name: base64.b64encode(a.tobytes()).decode() for name, a in arrays.items()}
  fields |= {"caption": perturbation.caption, "max_norm": f"{norms.max():.3g}"}
  return fields | {"steps_per_radius": _STEPS_PER_RADIUS}


def _format_settings(summary: Mapping[str, Any]) -> dict[str, str]:
  """Returns the settings of a run. Reports are shared, so paths become basenames."""
  settings = dict(summary.get("settings", {}))
  settings |= settings.pop("options", {})
  texts = {
    name: formatting.shorten_name(str(value))
    for name, value in settings.items()
    if value is not None
  }
  texts["model"] = formatting.get_model_name(summary)
  if "surrogate" in summary:
    texts["surrogate"] = summary["surrogate"] or "none"
  versions = ", ".join(map(" ".join, summary["versions"].items()))
  return texts | {"device": summary["device"], "versions": versions}
