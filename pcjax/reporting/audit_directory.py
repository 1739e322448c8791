"""Writes the output directory of an audit."""

from pathlib import Path

from pcjax.data.coordinate_frame import Frame
from pcjax.evaluation.audit import sanity_checks
from pcjax.evaluation.audit import summary as summaries
from pcjax.evaluation.audit.result import Audit
from pcjax.evaluation.results import Results
from pcjax.reporting import html_report, perturbation_view, run_directory
from pcjax.storage import layouts, versioning

_MAX_VIEWER_POINTS = 50_000  # For each curve.


def write_audit(directory: Path, audit: Audit, frames: tuple[Frame, ...]) -> None:
  """Writes both runs, the report and the summary into the empty `directory`."""
  views = []
  for curve in summaries.CURVES:
    run: Results = getattr(audit, curve)
    (directory / curve).mkdir()
    run_directory.write_run(directory / curve, run, frames)
    max_count = max(1, _MAX_VIEWER_POINTS // run.clean.shape[1])
    for view in perturbation_view.select_views(run, max_count).values():
      views.append(view._replace(name=f"{view.name}, {curve.replace('_', ' ')}"))
  context = {"summaries": summaries, "sanity_checks": sanity_checks}
  report_file = directory / layouts.REPORT_FILE
  html_report.write_page(report_file, "audit.html", audit.summary, views, **context)
  versioning.write_json(directory / layouts.AUDIT_FILE, audit.summary)
