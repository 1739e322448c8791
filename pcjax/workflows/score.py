"""`score_files`: scores a stored run, or any tool's files, on a model."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from pcjax import validation
from pcjax.data import file_loading, stored_results, subsets
from pcjax.data.dataset import Dataset
from pcjax.data.formats.base import Shape
from pcjax.data.formats.columns import ColumnsSpec, parse_selection
from pcjax.errors import InputError
from pcjax.evaluation import (
  external_results,
  formatting,
  frame_alignment,
  pairing,
  prediction,
  scoring,
  statistics,
  up_axis,
)
from pcjax.evaluation.results import load_summary
from pcjax.models import normal_inputs
from pcjax.models.classifier import Classifier, Model
from pcjax.models.normal_inputs import NormalMode
from pcjax.storage import redaction, results_file
from pcjax.types import HostLabels
from pcjax.workflows import inputs, log, specs

_USAGE = "Give --results, or else both --data and --adversarial."

# The keyword arguments of `scoring.score`, and `clean_normals`.
ScoreArguments = dict[str, Any]


def score_files(
  model: specs.PathLike | Model,
  *,
  results: specs.PathLike | None = None,
  adversarial: specs.PathLike | None = None,
  data: Dataset | specs.PathLike | None = None,
  defense: specs.FunctionSpec | None = None,
  defense_options: specs.OptionsSpec = "",
  upsampler: specs.PathLike | None = None,
  normals: NormalMode | None = None,
  variant: str | None = None,
  split: str = "test",
  limit: int | None = None,
  up: str | None = None,
  columns: ColumnsSpec | None = None,
  prepare: bool = True,
  remove_ground: bool = False,
  seed: int = 0,
  check_pairs: bool = True,
  verbose: bool = True,
) -> statistics.Summary:
  """Scores stored adversarial clouds, unmodified, as `pcjax score` does.

  Args:
    model: A model, or any value of `--model`, such as `dgcnn` or `pointnet,pct+sor`.
    results: The directory of a run, which holds both clean and adversarial clouds.
    adversarial: Instead of `results`, any tool's file or directory of files.
    data: The clean clouds of `adversarial`: a `Dataset` or a path for `load_clouds`.
    defense: A defense, its name, or `package.module:name`.
    defense_options: Its options, as a mapping or as `name=value,name=value`.
    upsampler: The directory of DUP-Net's upsampler. By default bundled.
    normals: As for `as_classifier`. Under `follow`, adversarial clouds keep the normals
      that are stored with them. The other modes derive normals as an attack does.
    variant: As for `load_clouds`.
    split: As for `load_clouds`.
    limit: As for `load_clouds`.
    up: As for `load_clouds`.
    columns: As for `load_clouds`.
    prepare: As for `load_clouds`.
    remove_ground: As for `load_clouds`.
    seed: Seeds the sampling of points and a random model.
    check_pairs: Reject `adversarial` clouds that are not in the order of `data`.
    verbose: Log the summary as text.

  Returns:
    The summary of `score`, with `attack`, `attacked_model` and `defense_setting`.
  """
  source = inputs.DataSource(
    data, variant, split, limit, up, seed, columns, prepare, remove_ground
  )
  if results is not None:
    defaults = vars(inputs.DataSource(None, seed=seed))
    for name, value in (vars(source) | {"adversarial": adversarial}).items():
      if value is not None and value != defaults.get(name):
        raise InputError(f"--{name} cannot be combined with --results.")
  elif adversarial is None:
    raise InputError(_USAGE)
  plain_model = specs.resolve_model(model, normals=normals)
  model = specs.apply_defense(plain_model, defense, defense_options, upsampler)
  if results is not None:
    arguments, metadata = _load_run(inputs.expand_path(results, "results"), plain_model)
  else:
    path = inputs.expand_path(adversarial, "adversarial")
    arguments, metadata = _load_files(path, source, plain_model)
  check_pairs = check_pairs and results is None  # A run stores its pairs.
  key = jax.random.key(seed)
  model = model.with_normals(arguments["clean"], arguments.pop("clean_normals"))
  if normal_inputs.get_mode(model) != "follow":
    arguments["adversarial_normals"] = None
  summary = scoring.score(model, **arguments, key=key, check_pairs=check_pairs)
  summary["attack"] = metadata.get("attack")
  summary["attacked_model"] = (
    formatting.get_model_name(metadata) if "settings" in metadata else None
  )
  summary["preparation"] = metadata.get("preparation", {})
  if "skipped_files" in metadata:
    causes = metadata["skipped_files"]
    summary["skipped_files"] = {
      name: redaction.redact_text(cause) for name, cause in causes.items()
    }
  summary["defense_setting"] = _get_defense_setting(model, metadata)
  if verbose:
    for name, title in (("attack", "Attack"), ("attacked_model", "Attacked model")):
      if summary[name]:
        log.log_line(f"{title}: {summary[name]}")
    log.log_model(model, summary["defense_setting"])
    if arguments["adversarial_normals"] is not None:
      log.log_line(
        "Adversarial normals: as stored. Distortion measures positions only."
      )
    log.log_clean_accuracy(summary, model.count_classes(arguments["clean"].shape[1]))
    log.log_success(summary)
  return summary


def _get_defense_setting(model: Classifier, metadata: statistics.Summary) -> str | None:
  """Returns whether the attack saw the defense, which is unknown for other tools."""
  if model.defense is None:
    return None
  if "settings" not in metadata:
    return "unknown"
  is_adaptive = metadata.get("defense_setting") == "through"
  return "through" if is_adaptive and metadata["defense"] == model.defense else "blind"


def _load_run(
  path: Path, model: Classifier
) -> tuple[ScoreArguments, statistics.Summary]:
  arrays = results_file.load_arrays(path)
  data = stored_results.load_adversarial_clouds(arrays)
  labels, targets = inputs.match_classes(data, model).require_labels(), None
  if "target" in arrays:
    target_data = dataclasses.replace(data, labels=arrays["target"])
    targets = inputs.match_classes(target_data, model).labels
  arguments: ScoreArguments = {n: arrays[n] for n in ("clean", "adversarial", "mask")}
  arguments |= {n: arrays.get(n) for n in ("clean_normals", "adversarial_normals")}
  return arguments | {"labels": labels, "target": targets}, load_summary(path)


def _load_files(
  path: Path, source: inputs.DataSource, model: Classifier
) -> tuple[ScoreArguments, statistics.Summary]:
  if results_file.is_run(path):
    raise InputError(f"{path} is a run that pcjax wrote: pass it as --results.")
  shapes_by_file, skipped = external_results.read_external_clouds(
    path, parse_selection(source.columns)
  )
  log.log_skipped_files(skipped)
  shapes = [shape for file_shapes in shapes_by_file.values() for shape in file_shapes]
  is_native = all(shape.origin for shape in shapes)
  if source.data is None and not is_native:
    raise InputError(_USAGE)
  unlimited_source = dataclasses.replace(source, limit=None)
  exceeds_limit = source.limit is not None and len(shapes) > source.limit
  sizes = {len(shape.vertices) for shape in shapes}
  # Clouds of the model's size were made from clean clouds of that size.
  data = (unlimited_source if exceeds_limit else source).load_for_model(
    model, keep_size=sizes != {model.num_points}
  )
  if is_native:
    data, arguments = _pair_native_files(data, shapes, source.limit, model)
  else:
    orders = external_results.list_file_orders(shapes_by_file, len(data))
    if len(orders[0]) != len(data):
      raise InputError(
        f"{path} holds {len(shapes):,} clouds, but the data {len(data):,}. If only "
        "some were attacked, --limit takes the same ones as in `pcjax attack`."
      )
    data, arguments = _pair_external_files(data, orders, source, model, exceeds_limit)
    if file_loading.is_corruption_benchmark(path):
      arguments["pad"] = not all(inputs.accepts_size(model, size) for size in sizes)
    stored_labels = external_results.read_external_labels(path)
    if data.labels is None and stored_labels is not None:
      labels = validation.validate_labels(stored_labels, (len(shapes),), None)
      data = dataclasses.replace(data, labels=labels[: len(data)])
  metadata = {
    "skipped_files": {**data.skipped, **skipped},
    "preparation": inputs.summarize_preparations(data),
  }
  clean, normals = arguments["clean"], arguments["clean_normals"]
  data = dataclasses.replace(data, clouds=clean, normals=normals)
  return arguments | {"labels": _resolve_labels(model, data, source.seed)}, metadata


def _resolve_labels(model: Classifier, data: Dataset, seed: int) -> HostLabels:
  """Returns the labels, which must fit the up axis, or else the predictions."""
  if data.labels is not None and not data.is_up_assumed:
    return data.labels
  model, key = model.with_normals(data.clouds, data.normals), jax.random.key(seed)
  predictions = prediction.predict_logits(model, data.clouds, key).argmax(-1)
  if data.labels is None:
    log.log_missing_labels()
    return predictions
  up_axis.require_plausible_axis(model, data, predictions, key)
  return data.labels


def _pair_native_files(
  data: Dataset, shapes: list[Shape], limit: int | None, model: Classifier
) -> tuple[Dataset, ScoreArguments]:
  """Pairs PLY files that pcjax wrote, each of which names its clean cloud."""
  origins = [shape.origin for shape in shapes if shape.origin]
  data, clouds = frame_alignment.pair_native_files(
    data, [shape.vertices for shape in shapes], origins
  )
  indices = subsets.select_indices(len(data), data.labels, limit)
  data, origins = data.take(indices), [origins[index] for index in indices]
  targets = [origin.target for origin in origins if origin.target is not None]
  if 0 < len(targets) < len(origins):
    raise InputError("Only some of those clouds have a target. Score each run alone.")
  normals = frame_alignment.convert_all_normals(
    [shapes[index] for index in indices], [origin.frame for origin in origins]
  )
  return data, {
    "clean": data.clouds,
    "clean_normals": data.normals,
    "adversarial_normals": normals,
    "adversarial": [clouds[index] for index in indices],
    "mask": [origin.mask for origin in origins],
    "target": [specs.resolve_class(model, target) for target in targets] or None,
  }


def _pair_external_files(
  data: Dataset,
  orders: list[list[Shape | None]],
  source: inputs.DataSource,
  model: Classifier,
  exceeds_limit: bool,
) -> tuple[Dataset, ScoreArguments]:
  """Pairs another tool's clouds, in the one of `orders` that is nearest to `data`."""
  indices = subsets.select_indices(len(data), data.labels, source.limit).tolist()
  orders = [[order[index] for index in indices] for order in orders]
  data, best = _find_nearest_order(data.take(indices), orders, source)
  is_limited = not exceeds_limit and source.limit == len(data)
  if (
    is_limited
    and data.labels is not None
    and not pairing.check_pairs(best.clean, best.adversarial).is_conclusive
  ):
    # Another tool takes the first clouds even of a data set that is ordered by class.
    unlimited_source = dataclasses.replace(source, limit=None)
    prefix = unlimited_source.load_for_model(
      model, is_logged=False, keep_size=data.clouds.shape[1] != model.num_points
    ).take(indices)
    prefix, candidate = _find_nearest_order(prefix, orders, source)
    if candidate.distance < best.distance and prefix.names != data.names:
      log.log_line(
        f"The adversarial clouds match the first {len(indices):,} of the data."
      )
      data, best = prefix, candidate
  frame_alignment.require_small_distance(best.distance)
  return data, {
    "clean": best.clean,
    "clean_normals": best.normals,
    "adversarial": best.adversarial,
    "adversarial_normals": best.adversarial_normals,
  }


def _find_nearest_order(
  data: Dataset, orders: list[list[Shape | None]], source: inputs.DataSource
) -> tuple[Dataset, frame_alignment.AlignedPairs]:
  stored_clouds, clean_path = [], source.path
  if clean_path and not data.source and not results_file.is_run(clean_path):
    columns = parse_selection(source.columns)
    stored_clouds = external_results.read_stored_clean_clouds(clean_path, data, columns)
  best = min(
    (frame_alignment.pair_clouds(data, order, stored_clouds) for order in orders),
    key=lambda candidate: candidate.distance,
  )
  return data.take(best.indices), best
