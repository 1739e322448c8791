"""Converts the stored results of an attack to a `Dataset`."""

from pcjax.data.coordinate_frame import Frame
from pcjax.data.dataset import Dataset
from pcjax.storage.results_file import Arrays


def load_adversarial_clouds(arrays: Arrays) -> Dataset:
  """Returns the adversarial clouds in `arrays`, with their labels."""
  classes = tuple(arrays["class_names"].tolist()) if "class_names" in arrays else None
  names, normalization = tuple(arrays["name"].tolist()), str(arrays["normalization"])
  frames = (Frame(),) * len(names)
  return Dataset(
    arrays["adversarial"],
    arrays["label"],
    classes,
    names,
    frames,
    normalization,
    normals=arrays.get("adversarial_normals"),
  )
