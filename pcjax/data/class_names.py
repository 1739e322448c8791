"""Class names in label order: those of the public data sets, and those in a file."""

import unicodedata
from pathlib import Path

from pcjax import errors
from pcjax.data.formats import text_io
from pcjax.errors import InputError

Names = tuple[str, ...]

_NAMES_BY_DATASET = {
  "modelnet40": (
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk "
    "door dresser flower_pot glass_box guitar keyboard lamp laptop mantel monitor "
    "night_stand person piano plant radio range_hood sink sofa stairs stool table tent "
    "toilet tv_stand vase wardrobe xbox"
  ),
  "modelnet10": "bathtub bed chair desk dresser monitor night_stand sofa table toilet",
  "scanobjectnn": (
    "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa "
    "toilet"
  ),
}
PUBLIC_CLASS_NAMES: dict[str, Names] = {
  name: tuple(text.split()) for name, text in _NAMES_BY_DATASET.items()
}


def read_lines(file: Path) -> Names:
  """Returns the non-empty lines of `file`, stripped."""
  with errors.wrap_read_errors(file), text_io.open_text(file, "strict") as stream:
    lines = unicodedata.normalize("NFC", stream.read()).splitlines()
  return tuple(line.strip() for line in lines if line.strip())


def require_distinct(names: Names) -> Names:
  """Returns `names`, or raises on a duplicate, since classes are matched by name."""
  for index, name in enumerate(names):
    if name in names[:index]:
      raise InputError(f"Two classes are named {name!r}.")
  return names


def read_class_names(directory: Path) -> Names | None:
  """Returns the names in `directory`'s `shape_names.txt`, if that exists."""
  file = directory / "shape_names.txt"
  return require_distinct(read_lines(file)) if file.exists() else None
