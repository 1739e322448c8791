"""Exports a run for other programs: a PLY file per cloud, and a CSV table."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcjax.data.coordinate_frame import Frame
from pcjax.data.formats import ply
from pcjax.data.formats.base import Origin
from pcjax.evaluation.results import Results
from pcjax.reporting import perturbation_view
from pcjax.storage.layouts import build_file_stems

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


def write_clouds(directory: Path, run: Results, frames: Sequence[Frame]) -> None:
  """Writes each adversarial cloud in its file's frame, into the new `directory`."""
  directory.mkdir()
  for row, stem in enumerate(build_file_stems(run.name)):
    view = perturbation_view.build_view(run, row)
    target = _get_class(run, run.target, row)
    origin = Origin(run.name[row], frames[row], run.normalization, view.mask, target)
    file, colors = directory / f"{stem}.ply", view.compute_colors()
    normals = None if run.adversarial_normals is None else run.adversarial_normals[row]
    ply.write_ply(file, view.adversarial, colors, view.moved, origin, normals)


def write_table(file: Path, run: Results) -> None:
  """Writes a CSV row per cloud, with its predictions and distortion."""
  class_columns = ("label", "target", "clean_prediction", "prediction")
  columns: dict[str, Any] = {
    "name": run.name,
    **{
      name: [_get_class(run, indices, row) for row in range(len(run))]
      for name in class_columns
      if (indices := getattr(run, name)) is not None
    },
    "success": run.success.astype(int),
    **({} if run.query_count is None else {"query_count": run.query_count}),
    **run.distortion,
    "file": [f"{stem}.ply" for stem in build_file_stems(run.name)],
  }
  if rescans := run.summary.get("rescans"):
    columns["rescans_fooled"], columns["rescans_correct"] = np.transpose(rescans)
  # Excel decodes UTF-8 only after a byte-order mark.
  with file.open("w", encoding="utf-8-sig", newline="") as stream:
    rows = (map(_format_cell, row) for row in zip(*columns.values(), strict=True))
    csv.writer(stream).writerows([columns, *rows])


def _get_class(run: Results, indices: np.ndarray | None, row: int) -> str | int | None:
  if indices is None:
    return None
  return run.class_names[indices[row]] if run.class_names else int(indices[row])


def _format_cell(value: Any) -> str:
  if not isinstance(value, str):
    return f"{value:.7g}" if np.isfinite(value) else ""
  # Spreadsheets evaluate formulas, also after a delimiter other than the comma.
  escaped = re.sub(rf"([;\t\r\n]\"?)(?={_FORMULA.pattern})", r"\1'", value)
  return f"'{escaped}" if _FORMULA.match(value) else escaped
