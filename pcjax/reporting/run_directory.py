"""Writes the output directory of a run."""

from pathlib import Path

from pcjax import patches
from pcjax.data.coordinate_frame import Frame
from pcjax.evaluation import results
from pcjax.evaluation.results import Results
from pcjax.reporting import export, html_report, plots
from pcjax.storage import layouts


def write_run(directory: Path, run: Results, frames: tuple[Frame, ...]) -> None:
  """Writes all files of `run` into the empty `directory`."""
  results.write_results(directory, run)
  export.write_clouds(directory / layouts.CLOUDS_DIRECTORY, run, frames)
  objects = zip(run.clean, run.adversarial, frames, strict=True)
  solids = [patches.solid(*args) for args in objects if "rescans" in run.summary]
  stems = layouts.build_file_stems(run.name)
  patches.write_solids(directory / layouts.PATCHES_DIRECTORY, stems, solids)
  export.write_table(directory / layouts.TABLE_FILE, run)
  html_report.write_report(directory / layouts.REPORT_FILE, run)
  plots.write_preview(directory / layouts.PICTURE_FILE, run)
