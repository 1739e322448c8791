"""`build_prior`: computes CoSA's class prototypes, and writes them as a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.models import checkpoints, zoo
from pcjax.models.prior import PROTOTYPES_KEY
from pcjax.storage import layouts
from pcjax.storage.output import Output
from pcjax.training.prototypes import compute_class_prototypes, encode_clouds


@jax.enable_x64(False)  # Networks are float32.
def build_prior(
  data: Dataset,
  out: str | os.PathLike[str],
  *,
  autoencoder: str | os.PathLike[str] = "modelnet40",
  prototypes: int = 5,
  seed: int = 0,
  notes: Mapping[str, Any] | None = None,
  overwrite: bool = False,
  progress: bool = True,
) -> checkpoints.Record:
  """Writes a self-contained prior, which `pcjax.load_prior` reads.

  Args:
    data: Labelled training clouds, at least one of each class.
    out: The prior's directory.
    autoencoder: A trained autoencoder's directory, or a prior that contains one.
    prototypes: The maximum number of prototypes per class.
    seed: Seeds k-means.
    notes: Added to the record, such as the command and the name of the data.
    overwrite: Replace a previous output in `out`.
    progress: Show a progress bar.

  Returns:
    The prior's record.
  """
  out, labels = Path(out).expanduser(), data.require_labels()
  if prototypes < 1:
    raise InputError(f"prototypes must be at least 1, not {prototypes}.")
  for label in np.setdiff1d(np.arange(data.num_classes), labels):
    name = data.class_names[label] if data.class_names else int(label)
    raise InputError(
      f"The data has no cloud of class {name!r} to make prototypes from."
    )
  source, arrays = checkpoints.load_checkpoint(autoencoder, "autoencoder", "prior")
  network = zoo.restore_for_inference(source, arrays)
  record = {
    "kind": "prior",
    "architecture": source["architecture"],
    "config": source["config"],
    "class_names": data.class_names,
    "prototypes": prototypes,
    "seed": seed,
    "training_clouds": len(data),
    **(notes or {}),
    "autoencoder": source.get("autoencoder", source),
  }
  source_directory = checkpoints.find_directory(autoencoder, "autoencoder", "prior")
  input_files = [source_directory / layouts.RECORD_FILE]
  output = Output(out, layouts.CHECKPOINT, overwrite, input_files)
  with output.lock():
    output.validate()
    class_prototypes = compute_class_prototypes(
      encode_clouds(network, data, progress), data, prototypes, seed
    )
    arrays = {**arrays, PROTOTYPES_KEY: class_prototypes}
    output.commit(
      lambda directory: checkpoints.save_checkpoint(directory, record, arrays)
    )
  return record
