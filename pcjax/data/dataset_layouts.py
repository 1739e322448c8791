"""Detects the directory layout of a data set, and lists the files of each split."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pcjax import errors
from pcjax.data import class_names, discovery
from pcjax.data.formats import hdf5, npy
from pcjax.errors import InputError
from pcjax.storage import results_file

LAYOUT_HELP = (
  "A data set is a directory with ply_data_train*.h5, ply_data_test*.h5 and "
  "shape_names.txt (ModelNet40), or modelnet40_{train,test,shape_names}.txt and "
  "CLASS/*.txt (resampled), or main_split/{training,test}_objectdataset*.h5 "
  "(ScanObjectNN), or CLASS/{train,test}/FILES, {train,test}/CLASS/FILES or "
  "CLASS/FILES; or one .h5 or .npz file with `data` and `label`."
)

_STORED_SPLITS = ("train", "test")
_SPLIT_DIRECTORY_NAMES = {"train", "test", "val", "validation"}
# In order of preference: PB_T50_RS is the standard benchmark, and CoSA's.
_SCANOBJECTNN_SUFFIXES = {
  "PB_T50_RS": "_augmentedrot_scale75",
  "OBJ_BG": "",
  "PB_T25": "_augmented25_norot",
  "PB_T25_R": "_augmented25rot",
  "PB_T50_R": "_augmentedrot",
}

# Each file with its class index, which is None if the file stores its own labels.
LabelledFiles = list[tuple[Path, int | None]]


class Layout(NamedTuple):
  """The files of one data set.

  Attributes:
    name: A description of the layout, which results store.
    parts: The files of `train` and `test`, or of `all` if there are no splits.
    class_names: The names of the files' class indices.
    is_resampled: Whether a cloud is its file's first rows, not a random subset.
  """

  name: str
  parts: Mapping[str, LabelledFiles]
  class_names: tuple[str, ...] | None = None
  is_resampled: bool = False


def find_layout(path: Path, variant: str | None = None) -> Layout | None:
  """Returns the data set at `path`, if any. A directory may have several variants."""
  variants = _find_variants(path)
  if variant is None:
    return next(iter(variants.values()), None)
  if not any(variants):
    raise InputError(f"{path} has no variants, so {variant!r} cannot be chosen.")
  for name, layout in variants.items():
    if name.lower() == variant.lower():
      return layout
  raise errors.make_unknown_name_error(f"variant of {path}", variant, variants)


def _find_variants(path: Path) -> dict[str, Layout]:
  """Returns layouts by variant name, which is empty if there is only one variant."""
  if not path.is_dir():
    return _detect_single_file(path) if path.exists() else {}
  for detect in (
    _detect_hdf5_shards,
    _detect_scanobjectnn,
    _detect_resampled_modelnet,
    _detect_nested_dataset,
    _detect_class_directories,
  ):
    if variants := {k: v for k, v in detect(path).items() if any(v.parts.values())}:
      return variants
  return {}


def _detect_single_file(path: Path) -> dict[str, Layout]:
  if hdf5.is_hdf5(path):
    return {"": Layout("HDF5", {"all": [(path, None)]})}
  # Loading an unreadable file reports it.
  with contextlib.suppress(InputError), errors.wrap_read_errors(path):
    if path.suffix.lower() in npy.FORMAT.suffixes and npy.is_labelled_batch(path):
      return {"": Layout("NumPy", {"all": [(path, None)]})}
  return {}


def _detect_hdf5_shards(root: Path) -> dict[str, Layout]:
  files = list(filter(hdf5.is_hdf5, discovery.list_shape_files(root)))
  files.sort(key=lambda file: len(file.stem))  # Into numeric order.
  parts: dict[str, LabelledFiles] = {
    s: [(f, None) for f in files if re.fullmatch(rf"(ply_data_)?{s}_?\d*", f.stem)]
    for s in _STORED_SPLITS
  }
  return {"": Layout("HDF5", parts)}


def _detect_scanobjectnn(root: Path) -> dict[str, Layout]:
  base = root / "h5_files" if (root / "h5_files").is_dir() else root
  variants: dict[str, Layout] = {}
  for directory in (base, base / "main_split", base / "main_split_nobg"):
    # Only the directory's name shows whether the backgrounds were removed.
    is_nobg = directory.absolute().name.endswith("_nobg")
    suffixes = sorted(_SCANOBJECTNN_SUFFIXES.items(), key=lambda v: is_nobg and v[1])
    for name, suffix in suffixes:
      name = (f"{name}_nobg" if suffix else "OBJ_ONLY") if is_nobg else name
      parts: dict[str, LabelledFiles] = {
        split: [(file, None)]
        for split, prefix in (("train", "training"), ("test", "test"))
        if (file := directory / f"{prefix}_objectdataset{suffix}.h5").exists()
      }
      if parts:
        variants.setdefault(name, Layout(f"ScanObjectNN {name}", parts))
  return variants


def _detect_resampled_modelnet(root: Path) -> dict[str, Layout]:
  variants = {}
  for name in ("modelnet40", "modelnet10"):
    lists = {s: f for s in _STORED_SPLITS if (f := root / f"{name}_{s}.txt").exists()}
    names_file = root / f"{name}_shape_names.txt"
    classes = class_names.PUBLIC_CLASS_NAMES[name]
    if names_file.exists():
      if not lists:
        raise InputError(f"{root} needs {name}_train.txt or {name}_test.txt too.")
      classes = class_names.require_distinct(class_names.read_lines(names_file))
    parts = {split: _read_split_list(file, classes) for split, file in lists.items()}
    variants[name] = Layout(f"resampled {name}", parts, classes, is_resampled=True)
  return variants


def _read_split_list(list_file: Path, classes: class_names.Names) -> LabelledFiles:
  files: LabelledFiles = []
  for stem in class_names.read_lines(list_file):
    name = stem.rpartition("_")[0]
    if name not in classes:
      raise InputError(f"{list_file} lists {stem!r}, whose class is unknown.")
    files.append((list_file.parent / name / f"{stem}.txt", classes.index(name)))
  return files


def _detect_nested_dataset(root: Path) -> dict[str, Layout]:
  """Extracting an archive often puts the data set in a single subdirectory."""
  directories = _list_subdirectories(root)
  if len(directories) != 1 or directories[0].name.lower() in _SPLIT_DIRECTORY_NAMES:
    return {}
  return {} if _has_clouds(root) else _find_variants(directories[0])


def _detect_class_directories(root: Path) -> dict[str, Layout]:
  groups = _group_by_split_and_class(root)
  split_groups = {key: files for key, files in groups.items() if key[0] != "all"}
  if not groups or (not split_groups and _has_clouds(root)):
    return {}
  for _, name in sorted(groups.keys() - split_groups.keys()) if split_groups else ():
    if _has_clouds(root / name):
      raise InputError(f"{root / name} has clouds that are in neither split.")
  groups = split_groups or groups
  directory_names = tuple(sorted({name for _, name in groups}))
  classes = class_names.read_class_names(root) or directory_names
  for name in sorted(set(directory_names) - set(classes)):
    raise InputError(f"{root / 'shape_names.txt'} lacks the class {name!r}.")
  parts: dict[str, LabelledFiles] = {}
  for (split, name), files in groups.items():
    parts.setdefault(split, []).extend((file, classes.index(name)) for file in files)
  return {"": Layout("a folder per class", parts, classes)}


def _group_by_split_and_class(root: Path) -> dict[tuple[str, str], list[Path]]:
  directories = {}
  for outer in _list_subdirectories(root):
    is_split = outer.name.lower() in _SPLIT_DIRECTORY_NAMES
    if not is_split:
      directories["all", discovery.get_display_name(outer)] = outer
    for inner in _list_subdirectories(outer):
      split_directory, class_directory = (outer, inner) if is_split else (inner, outer)
      if (split := split_directory.name.lower()) in _STORED_SPLITS:
        directories[split, discovery.get_display_name(class_directory)] = inner
  groups = {key: discovery.list_shape_files(path) for key, path in directories.items()}
  return {key: files for key, files in groups.items() if files}


def _list_subdirectories(directory: Path) -> list[Path]:
  """Omits the output directories of runs, which users put beside their data."""
  entries = discovery.list_entries(directory)
  return [path for path in entries if path.is_dir() and not results_file.is_run(path)]


def _has_clouds(directory: Path) -> bool:
  """Parses the files whose suffix notes, lists and other data have too."""
  for file in discovery.list_shape_files(directory):
    is_generic = file.suffix.lower() in (".txt", ".csv", ".tsv", ".bin")
    with contextlib.suppress(InputError):
      if not is_generic or discovery.read_shapes(file):
        return True
  return False
