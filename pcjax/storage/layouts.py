"""The file names of each kind of output."""

import re
from collections.abc import Sequence
from typing import NamedTuple

SUMMARY_FILE = "summary.json"
RESULTS_FILE = "results.npz"
RESULTS_VERSION_KEY = "pcjax_format_version"
REPORT_FILE = "report.html"
PICTURE_FILE = "clouds.png"
TABLE_FILE = "clouds.csv"
CLOUDS_DIRECTORY = "adversarial"
PATCHES_DIRECTORY = "patches"
AUDIT_FILE = "audit.json"
AUDIT_RUN_DIRECTORIES = ("by_epsilon", "by_points")
RECORD_FILE = "record.json"
ARRAYS_DIRECTORY = "arrays"

# A checkpoint and results can share a directory. Runs and audits replace each other.
CHECKPOINT_GROUP, RESULTS_GROUP = GROUPS = ("checkpoint", "results")
# An output is complete if one of these exists: it is removed first and added last.
MARKER_FILES = (SUMMARY_FILE, AUDIT_FILE, RECORD_FILE)

_MAX_STEM_LENGTH = 48  # Characters, so that a name fits in 255 bytes.


class Layout(NamedTuple):
  """The paths that an output will occupy.

  Attributes:
    group: The element of `GROUPS` whose previous output it replaces.
    marker_file: Its element of `MARKER_FILES`.
    other_paths: Its other files and directories, relative to the output directory.
  """

  group: str
  marker_file: str
  other_paths: tuple[str, ...]

  @property
  def paths(self) -> tuple[str, ...]:
    return self.marker_file, *self.other_paths


CHECKPOINT = Layout(CHECKPOINT_GROUP, RECORD_FILE, (ARRAYS_DIRECTORY,))


def build_run_layout(
  cloud_names: Sequence[str] = (), *, has_patches: bool = False
) -> Layout:
  """Returns the layout of an attack's results on the clouds `cloud_names`."""
  stems = build_file_stems(cloud_names)
  paths = [RESULTS_FILE, TABLE_FILE, REPORT_FILE, PICTURE_FILE]
  paths += [f"{CLOUDS_DIRECTORY}/{stem}.ply" for stem in stems]
  paths += [f"{PATCHES_DIRECTORY}/{stem}.stl" for stem in stems if has_patches]
  return Layout(RESULTS_GROUP, SUMMARY_FILE, tuple(paths))


def build_audit_layout(cloud_names: Sequence[str] = ()) -> Layout:
  """Returns the layout of an audit of the clouds `cloud_names`."""
  run_paths = build_run_layout(cloud_names).paths
  paths = (f"{run}/{path}" for run in AUDIT_RUN_DIRECTORIES for path in run_paths)
  return Layout(RESULTS_GROUP, AUDIT_FILE, (REPORT_FILE, *paths))


def build_file_stems(cloud_names: Sequence[str]) -> list[str]:
  """Returns each cloud's file name without a suffix. They sort in input order."""
  digit_count = max(4, len(str(len(cloud_names) - 1)))
  stems = (re.sub(r"\.\w+(?=$|\[)", "", name) for name in cloud_names)
  stems = (re.sub(r"[^\w-]+", "_", stem).strip("_") for stem in stems)
  return [
    f"{index:0{digit_count}}_{stem[-_MAX_STEM_LENGTH:]}"
    for index, stem in enumerate(stems)
  ]
