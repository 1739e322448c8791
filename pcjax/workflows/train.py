"""`train`: a resumable training job, from a data set to a checkpoint directory."""

import dataclasses
import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.models import checkpoints, registry, zoo
from pcjax.models.network import Network
from pcjax.runtime import hardware
from pcjax.storage import layouts, resume_state
from pcjax.storage.object_graph import hash_object_graph
from pcjax.storage.output import Output
from pcjax.storage.resumable_job import ResumableJob
from pcjax.training import presets, trainer
from pcjax.training.recipes import Recipe

_MIN_CLOUDS = 4


@jax.enable_x64(False)  # Networks and their random draws are float32.
def train(
  architecture: str,
  data: Dataset,
  out: str | os.PathLike[str],
  *,
  test_data: Dataset | None = None,
  other_samplings: Sequence[Dataset] = (),
  preset: str | None = None,
  config: Mapping[str, Any] | None = None,
  recipe: Recipe | None = None,
  start: str | os.PathLike[str] | None = None,
  seed: int = 0,
  notes: Mapping[str, Any] | None = None,
  overwrite: bool = False,
  progress: bool = True,
) -> checkpoints.Record:
  """Trains a network. The same call resumes an interrupted run.

  Args:
    architecture: A classifier's name, such as `pct`; `point_mae`, `point_flow` or
      `latent_3d`, which are autoencoders; or `pu_net`.
    data: Labelled clouds, of which `Dataset.split_holdout` reserves a validation split.
    out: The checkpoint directory.
    test_data: Clouds on which the final weights are evaluated, once.
    other_samplings: Other points of the same shapes as `data`, row for row. Each epoch
      draws each shape from one sampling at random; the same rows are held out of all.
    preset: A size and a recipe, such as `published`; by default the bundled weights'.
    config: Arguments of the network's constructor, which override the preset's.
    recipe: Replaces the preset's.
    start: A bundled name or a checkpoint directory, whose weights are trained further.
    seed: Seeds the initial weights, the order of the clouds and their augmentation.
    notes: Added to the record, such as the command and the name of the data.
    overwrite: Replace a previous output in `out`, once the new one is complete.
    progress: Show a bar for each epoch.

  Returns:
    The checkpoint's record.
  """
  out = Path(out).expanduser()
  if len(data) < _MIN_CLOUDS:
    raise InputError(f"Training needs at least {_MIN_CLOUDS} clouds, not {len(data)}.")
  for other in other_samplings:
    _validate_sampling(other, data)
  preset, preset_definition = presets.find_preset(architecture, preset)
  kind, num_points = registry.ARCHITECTURES[architecture].kind, data.clouds.shape[1]
  data_config = {
    "classifier": {"num_classes": data.num_classes},
    "autoencoder": {"num_points": num_points},
  }.get(kind, {})
  for name in data_config.keys() & (config or {}).keys():
    raise InputError(f"{name} is determined by the data, and cannot be set.")
  network = registry.build_network(
    architecture, {**data_config, **preset_definition.config, **(config or {})}, seed
  )
  start_record = (
    {} if start is None else {"start": _load_start_weights(start, network, data)}
  )
  # Settings that do not suit the clouds must fail now, not in the last stage.
  nnx.eval_shape(
    lambda network, clouds: network(clouds), nnx.clone(network), data.clouds[:2]
  )
  recipe = recipe or preset_definition.recipe
  training, validation = data.split_holdout()
  record = {
    "kind": kind,
    "architecture": architecture,
    "preset": preset,
    "config": network.config,
    "class_names": data.class_names,
    "num_points": num_points,
    "up_axis": "y",
    "normalization": data.normalization,
    "data": data.source,
    "recipe": dataclasses.asdict(recipe),
    "seed": seed,
    "training_clouds": len(training),
    "data_sha256": _hash_data(data, *other_samplings),
    **start_record,
  }
  graph = hash_object_graph(recipe)  # The record omits the code of a custom objective.
  fingerprint = record | ({"recipe's code": graph} if graph.source_files else {})
  start_files = []
  if start is not None:
    start_files = [checkpoints.find_directory(start, kind) / layouts.RECORD_FILE]
  output = Output(out, layouts.CHECKPOINT, overwrite, start_files)

  with ResumableJob(output, fingerprint) as job:
    if job.state and job.state.is_initialized and progress:
      print("Resuming the unfinished run from its stored epochs.", file=sys.stderr)
    job.initialize_state()
    trainer.fit_network(
      network,
      recipe,
      training,
      validation,
      seed=seed,
      state_directory=out / resume_state.DIRECTORY,
      other_samplings=[other.split_holdout()[0] for other in other_samplings],
      progress=progress,
    )
    weights = checkpoints.get_weights(network)
    checkpoints.set_weights(network, weights)  # Evaluate the rounded, stored weights.
    for name, split in (("validation", validation), ("test", test_data)):
      if split is not None:
        value = trainer.evaluate_objective(network, recipe, split)
        record[name] = {recipe.objective.metric: value, "clouds": len(split)}
    record |= {"device": hardware.describe_hardware(), **(notes or {})}
    job.commit(
      lambda directory: checkpoints.save_checkpoint(directory, record, weights)
    )
  return record


def _validate_sampling(other: Dataset, data: Dataset) -> None:
  """Raises `InputError` if `other` cannot be a sampling of the shapes of `data`."""
  if other.clouds.shape != data.clouds.shape:
    raise InputError(
      f"other_samplings has clouds of shape {other.clouds.shape}, but data has "
      f"{data.clouds.shape}."
    )
  if not np.array_equal(other.require_labels(), data.require_labels()):
    raise InputError("other_samplings must have the labels of data, row for row.")


def _hash_data(*samplings: Dataset) -> str:
  digest = hashlib.sha256()
  for data in samplings:
    digest.update(data.clouds.tobytes() + data.require_labels().tobytes())
  return digest.hexdigest()


def _load_start_weights(
  source: str | os.PathLike[str], network: Network, data: Dataset
) -> dict[str, str]:
  """Loads a checkpoint's weights into `network`. Returns their name and hash."""
  record, arrays = checkpoints.load_checkpoint(source, network.kind)
  stored = zoo.restore_network(record, arrays)
  if stored.architecture != network.architecture:
    raise InputError(
      f"{source} is a {stored.architecture}, not a {network.architecture}."
    )
  for name, value in network.config.items():
    if isinstance(value, int) and stored.config[name] != value:
      raise InputError(f"{source} has {name}={stored.config[name]}, not {value}.")
  names = tuple(record.get("class_names") or ()), tuple(data.class_names or ())
  if network.kind == "classifier" and all(names) and names[0] != names[1]:
    raise InputError(f"{source} has other classes than the data, or another order.")
  checkpoints.set_weights(network, arrays)
  digest = hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
  return {"name": Path(source).name, "sha256": digest.hexdigest()}
