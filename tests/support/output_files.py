"""Toy outputs, given as mappings from relative path to text."""

from pcjax.storage import layouts
from pcjax.storage.output import Output

OLD_FILES = {"summary.json": "old", "adversarial/0.ply": "old", "patches/0.stl": "old"}
NEW_FILES = {"summary.json": "new", "adversarial/0.ply": "new", "report.html": "new"}
USER_FILES = {"notes.txt": "user", "adversarial/user.ply": "user"}


def write_files(directory, files):
  for path, text in files.items():
    (directory / path).parent.mkdir(parents=True, exist_ok=True)
    (directory / path).write_text(text)


def read_files(directory):
  paths = (file.relative_to(directory) for file in directory.rglob("*"))
  return {
    path.as_posix(): (directory / path).read_text(encoding="latin-1")
    for path in paths
    if (directory / path).is_file() and not path.parts[0].startswith(".")
  }


def save_files(directory, files):
  layout = layouts.Layout(layouts.RESULTS_GROUP, layouts.SUMMARY_FILE, tuple(files))
  Output(directory, layout, True).save(lambda staging: write_files(staging, files))
