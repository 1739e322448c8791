"""`import_torch`: loads the weights of a public PyTorch network into a pcjax one."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from pcjax import errors
from pcjax.data.class_names import PUBLIC_CLASS_NAMES
from pcjax.errors import InputError
from pcjax.models import checkpoints, registry, zoo
from pcjax.models.pytorch.checkpoint_reader import collect_tensors, read_checkpoint
from pcjax.models.pytorch.key_maps import FAMILIES
from pcjax.models.pytorch.state_dict import StateDict
from pcjax.storage import layouts
from pcjax.storage.output import Output
from pcjax.terminal import escape_control_characters

_LOGGER = logging.getLogger(__name__)
SETTINGS = {name for family in FAMILIES.values() for name in family.assumed}
_DEFAULT_METADATA = {"num_points": 1024, "up_axis": "y", "normalization": "unit_ball"}


def import_torch(
  source: str | os.PathLike[str] | Mapping[str, Any],
  out: str | os.PathLike[str] | None = None,
  *,
  prefix: str | None = None,
  class_names: Sequence[str] | None = None,
  num_points: int | None = None,
  up_axis: str | None = None,
  normalization: str | None = None,
  notes: Mapping[str, Any] | None = None,
  overwrite: bool = False,
  verbose: bool = True,
  **settings: int,
) -> Any:
  """Imports PyTorch weights as a classifier, without PyTorch or running their code.

  The architecture, its variant and its sizes are inferred, and six input channels are
  taken for positions and normals. The arguments from `class_names` on cannot be
  inferred from weights. For AdvPC's autoencoder or PU-Net, the result is that of
  `load_autoencoder` or `load_upsampler`.

  Args:
    source: A file from `torch.save`, an .npz or a .safetensors; or a state dict.
    out: A checkpoint directory to write, which `load_model` then reads.
    prefix: The prefix of the network's keys, if `source` contains other tensors.
    class_names: The name of each logit. By default ModelNet40's if there are 40, or
      else unknown. An empty list also means unknown.
    num_points: The size of the training clouds; by default 1,024.
    up_axis: The axis that pointed up in them; by default `y`.
    normalization: `unit_ball`, the default, or `none` if they were not normalized.
    notes: Added to the checkpoint's record.
    overwrite: Replace an existing checkpoint in `out`.
    verbose: Log the inferred and assumed settings at level WARNING, which standard
      error shows by default, instead of INFO.
    **settings: `k`, `num_centers`, `num_patches`, `patch_size`, `skip_origin`,
      `num_curves`, `curve_length` or `coordinate_features`, where the network has
      them; by default as published.
  """
  file = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
  state = StateDict(read_checkpoint(file) if file else collect_tensors(source), prefix)
  family = FAMILIES[state.architecture]
  for name in sorted(settings.keys() - family.assumed):
    options = (*family.assumed, *_DEFAULT_METADATA, "class_names", "prefix")
    raise errors.make_unknown_name_error(f"{state.architecture} option", name, options)
  config, key_map = state.infer_config(settings)
  network = nnx.eval_shape(lambda: registry.build_network(state.architecture, config))
  arrays = {
    name: np.ascontiguousarray(array, np.float32)
    for name, array in state.convert_weights(network, key_map).items()
  }

  metadata: dict[str, Any] = {"class_names": class_names, "num_points": num_points}
  metadata |= {"up_axis": up_axis, "normalization": normalization}
  provided = settings | {name: v for name, v in metadata.items() if v is not None}
  defaults: dict[str, Any] = {}
  if network.kind == "classifier":
    names = PUBLIC_CLASS_NAMES["modelnet40"] if config["num_classes"] == 40 else None
    defaults = {"class_names": names, **_DEFAULT_METADATA}
  for name in sorted(provided.keys() - settings.keys() - defaults.keys()):
    raise InputError(f"{name} is for classifiers, not for a {state.architecture}.")
  record = {
    "kind": network.kind,
    "architecture": state.architecture,
    "config": network.config,
    **{name: provided.get(name, value) for name, value in defaults.items()},
    "assumed": [name for name in (*family.assumed, *defaults) if name not in provided],
    "imported_from": file.name if file else "a state dict",
    **(notes or {}),
  }
  model = zoo.restore_for_inference(record, arrays)
  if defaults:
    record |= {"class_names": model.class_names, "num_points": model.num_points}
    model.count_classes(model.num_points)  # Rejects settings that are too large.
  _LOGGER.log(logging.WARNING if verbose else logging.INFO, describe_import(record))
  if out is not None:
    output = Output(Path(out).expanduser(), layouts.CHECKPOINT, overwrite)
    output.save(lambda path: checkpoints.save_checkpoint(path, record, arrays))
  return model


def describe_import(record: checkpoints.Record) -> str:
  """Returns the inferred settings, and the value of each that cannot be inferred."""
  config, names = record["config"], record.get("class_names")
  assumed = FAMILIES[record["architecture"]].assumed
  # Only training uses the float settings.
  inferred = (n for n in config if n not in assumed and isinstance(config[n], int))
  values = {name: config[name] for name in assumed}
  if record["kind"] == "classifier":
    values |= {name: record[name] for name in _DEFAULT_METADATA}
    values["class_names"] = f"{names[0]}, ..., {names[-1]}" if names else "unknown"
  lines = [
    f"  {name} = {escape_control_characters(str(value))} "
    f"({'assumed' if name in record['assumed'] else 'given'})"
    for name, value in values.items()
  ]
  sizes = ", ".join(f"{name}={config[name]}" for name in inferred)
  heading = f"Imported a {record['architecture']} ({sizes})."
  return "\n".join([heading + " Weights cannot reveal:" * bool(lines), *lines])
