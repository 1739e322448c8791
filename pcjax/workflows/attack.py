"""`run_attack`: a resumable attack, from names and files to a run's directory."""

import dataclasses
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pcjax import attacks
from pcjax.attacks.base import require_access
from pcjax.attacks.options import Surrogate
from pcjax.attacks.projected_descent import Loss
from pcjax.attacks.result import AttackResult, QueryResult
from pcjax.data.dataset import Dataset
from pcjax.data.formats.columns import ColumnsSpec
from pcjax.errors import InputError
from pcjax.evaluation import prediction, results, runner, statistics
from pcjax.geometry.scan_simulation import NOISE
from pcjax.models import normal_inputs, zoo
from pcjax.models.classifier import Classifier, Model
from pcjax.models.normal_inputs import NormalMode
from pcjax.models.prior import load_prior
from pcjax.options import get_option_parameters, resolve_options
from pcjax.reporting import run_directory
from pcjax.runtime import distributed, hardware
from pcjax.storage import layouts, manifest, redaction, resumable_job
from pcjax.storage.fingerprint import compute_digest
from pcjax.storage.journal import Journal
from pcjax.storage.object_graph import format_value, hash_object_graph
from pcjax.storage.output import Output
from pcjax.workflows import fingerprints, inputs, log, save_results, specs

DEFAULT_ASSETS = {"prior": "modelnet40", "autoencoder": "advpc", "surrogate": "dgcnn"}
_ASSET_LOADERS: dict[str, Callable[[Any], Any]] = {
  "prior": load_prior,
  "autoencoder": zoo.load_autoencoder,
  "surrogate": specs.resolve_model,
}


def run_attack(
  attack: specs.FunctionSpec,
  model: specs.PathLike | Model,
  data: Dataset | specs.PathLike | None,
  out: specs.PathLike,
  *,
  options: specs.OptionsSpec = "",
  prior: specs.PathLike | None = None,
  autoencoder: specs.PathLike | None = None,
  surrogate: specs.PathLike | Model | None = None,
  defense: specs.FunctionSpec | None = None,
  defense_options: specs.OptionsSpec = "",
  upsampler: specs.PathLike | None = None,
  through_defense: bool = False,
  normals: NormalMode | None = None,
  variant: str | None = None,
  split: str = "test",
  limit: int | None = None,
  up: str | None = None,
  columns: ColumnsSpec | None = None,
  prepare: bool = True,
  remove_ground: bool = False,
  seed: int = 0,
  batch_size: int | None = None,
  overwrite: bool = False,
  progress: bool = True,
) -> statistics.Summary:
  """Attacks clouds and writes a run, as `pcjax attack` does.

  The same call resumes an interrupted run, and reuses a finished one.

  Args:
    attack: An attack, its name, or `package.module:name`.
    model: A model, or any value of `--model`, such as `dgcnn` or `pointnet,pct+sor`.
    data: A `Dataset`, a path for `load_clouds`, or None for the sample shapes.
    out: The output directory, which `load_results` reads.
    options: The attack's options, as a mapping or as `name=value,name=value`. `target`
      may be a class name, and PGD's `loss` may be `package.module:name`.
    prior: A prior's directory, for an attack that needs one. By default bundled.
    autoencoder: Likewise an autoencoder's directory.
    surrogate: For a query attack that needs one, a model in any form of `model`. By
      default the bundled `dgcnn`.
    defense: A defense, its name, or `package.module:name`. Success is measured with it.
    defense_options: The defense's options, in either form of `options`.
    upsampler: The directory of DUP-Net's upsampler. By default bundled.
    through_defense: Attack the defended model instead of the undefended one.
    normals: As for `as_classifier`. The normals of `data` are used, if it has any.
    variant: As for `load_clouds`.
    split: As for `load_clouds`.
    limit: As for `load_clouds`.
    up: As for `load_clouds`.
    columns: As for `load_clouds`.
    prepare: As for `load_clouds`.
    remove_ground: As for `load_clouds`.
    seed: Seeds the sampling of points, the attack and a random model.
    batch_size: As for `run`.
    overwrite: Replace a previous output in `out`.
    progress: Show a progress bar.

  Returns:
    The contents of the run's `summary.json`.
  """
  directory = inputs.expand_path(out, "out")
  source = inputs.DataSource(
    data, variant, split, limit, up, seed, columns, prepare, remove_ground
  )
  input_files = source.list_input_files(directory)
  output = Output(directory, layouts.build_run_layout(), overwrite, input_files)
  resumable_job.validate_before_loading(output)

  function, key = specs.resolve_attack(attack), jax.random.key(seed)
  plain_model = specs.resolve_model(model, normals=normals)
  target_model = specs.apply_defense(plain_model, defense, defense_options, upsampler)
  if through_defense and target_model is plain_model:
    raise InputError("--through_defense needs a --defense.")
  require_access(function, target_model if through_defense else plain_model)
  assets = {"prior": prior, "autoencoder": autoencoder, "surrogate": surrogate}
  options, asset_names = _load_options(function, options, target_model, assets)
  all_options, target = resolve_options(function, options), options.get("target")
  has_defense = target_model is not plain_model
  # A model that includes its own defense is attacked as it is.
  setting = "blind" if has_defense and not through_defense else "through"
  identifiers: dict[str, Any] = {
    "attack": attack if specs.is_import_path(attack) else attacks.title(function),
    "defense_setting": target_model.defense and setting,
  }
  settings = {
    "attack": attack if isinstance(attack, str) else identifiers["attack"],
    "model": _get_model_setting(model, plain_model),
    **source.get_settings(),
    "options": {
      name: redaction.redact_option(_to_json_value(value))
      for name, value in (all_options | asset_names).items()
    },
  }

  dataset = source.load_for_model(target_model)
  plain_model, target_model = normal_inputs.bind_reference(
    (plain_model, target_model), dataset.clouds, dataset.normals
  )
  target_model = target_model if has_defense else plain_model
  source_model = target_model if through_defense else plain_model
  log.log_model(target_model, identifiers["defense_setting"])
  clean = inputs.classify_clean_clouds(plain_model, target_model, dataset, key)
  prediction.validate_goals(target_model, dataset.clouds, clean.labels, target)
  dataset = dataclasses.replace(dataset, labels=clean.labels)
  is_built_in = function in attacks.ATTACKS.values()
  fingerprint = {
    **fingerprints.build_job_fingerprint(target_model, dataset, clean.logits),
    **{f"option {name}": _hash_option(value) for name, value in all_options.items()},
    "attack": identifiers["attack"],
    "attack's source code": None if is_built_in else hash_object_graph(function),
    "defense's setting": identifiers["defense_setting"],
    "seed": compute_digest(key),
  }

  family = attacks.get_spec(function).family
  is_physical = family == "physical"
  layout = layouts.build_run_layout(dataset.names, has_patches=is_physical)
  output = dataclasses.replace(output, layout=layout)
  with resumable_job.ResumableJob(output, fingerprint) as job:
    if not job.is_complete:
      journal = Journal(job.state, QueryResult if family == "query" else AttackResult)
      if start_index := journal.get_start_index():
        log.log_line(f"Resuming after {start_index:,} of {len(dataset):,} clouds.")
      start_time = time.perf_counter()
      batches = runner.stream_results(
        function,
        source_model,
        dataset.clouds,
        dataset.labels,
        key,
        options,
        batch_size=batch_size,
        progress=progress,
        start=start_index,
      )
      journal.extend(batches, start_time)
      result: AttackResult | QueryResult = journal.concatenate()
      metadata = {
        **identifiers,
        "settings": settings,
        **clean.summary,
        resumable_job.FINGERPRINT_KEY: fingerprint,
        "device": hardware.describe_hardware(),
        "seconds": journal.seconds,
      }
      run = save_results.build_results(
        target_model,
        dataset,
        result.points,
        result.mask,
        clean_predictions=clean.defended_predictions,
        target=target,
        key=key,
        metadata=metadata,
        query_counts=getattr(result, "query_count", None),
        scanner_noise=all_options.get("noise", NOISE) if is_physical else None,
      )
      job.commit(lambda path: run_directory.write_run(path, run, dataset.frames))
    summary = distributed.run_on_primary(lambda: results.load_summary(directory))

  log.log_line(f"Attack: {summary['attack']}")
  log.log_success(summary)
  if job.is_complete:
    log.log_line(f"Reused the stored results: {directory} holds this run already.")
  else:
    seconds = summary["seconds"] / len(dataset)
    log.log_line(f"Wrote {directory} ({seconds:.1f} s per cloud, with compilation).")
  if is_physical:
    patches_directory = directory / layouts.PATCHES_DIRECTORY
    log.log_line(f"The patches are in {patches_directory}, as STL files.")
  return summary


def _load_options(
  attack: attacks.Attack,
  spec: specs.OptionsSpec,
  model: Classifier,
  asset_sources: dict[str, Any],
) -> tuple[dict[str, Any], dict[str, str]]:
  """Returns the options with `target` and assets resolved, and the assets' names."""
  options, asset_names = specs.parse_options(spec, attack), dict[str, str]()
  if "target" in options:
    options["target"] = specs.resolve_class(model, options["target"])
  annotations = {n: p.annotation for n, p in get_option_parameters(attack).items()}
  if annotations.get("loss") == Loss and specs.is_import_path(options.get("loss")):
    options["loss"] = specs.resolve_function("loss", options["loss"], {})
  assets: set[str] = {*attacks.get_spec(attack).assets}
  assets |= {"surrogate"} if annotations.get("surrogate") == Surrogate else set()
  for name, source in asset_sources.items():
    if name in options and name in assets:
      if source or isinstance(spec, str):
        raise InputError(f"The {name} is given by --{name}, not in --options.")
    elif name in assets:
      source = source or DEFAULT_ASSETS[name]
      options[name] = _ASSET_LOADERS[name](source)
      asset_names[name] = _get_model_setting(source, options[name])
    elif source:
      raise InputError(f"{attacks.title(attack)} takes no --{name}.")
  return options, asset_names


def _get_model_setting(spec: Any, model: Classifier) -> str:
  if isinstance(spec, str | os.PathLike):
    return redaction.redact_path(spec)
  return model.name or "unnamed"


def _hash_option(value: Any) -> Any:
  """Returns a number as it is, and a hash of a file's contents or any other value."""
  if value is None or isinstance(value, int | float):
    return _to_json_value(value)
  if isinstance(value, str | os.PathLike) and os.path.isfile(value):
    return manifest.hash_file(Path(value))
  return hash_object_graph(value).values


def _to_json_value(value: Any) -> Any:
  if value is None or (isinstance(value, int | float) and math.isfinite(value)):
    return value
  if any(np.ndim(leaf) for leaf in jax.tree.leaves(value)):
    return type(value).__name__
  return format_value(value) if callable(value) else str(value)
