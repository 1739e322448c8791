"""`save_results`: scores an attack's result, and writes a run's directory."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int, PRNGKeyArray

from pcjax import patches, validation
from pcjax.attacks.criteria import Goal
from pcjax.attacks.result import AttackResult, QueryResult
from pcjax.data.coordinate_frame import Frame
from pcjax.data.dataset import Dataset
from pcjax.evaluation import prediction, ragged_batches, results, scoring, statistics
from pcjax.evaluation.results import Results
from pcjax.geometry import scan_simulation
from pcjax.models import adapters, classifier, normal_inputs
from pcjax.reporting.run_directory import write_run
from pcjax.runtime import distributed
from pcjax.storage import layouts, redaction, results_file
from pcjax.storage.output import Output
from pcjax.types import HostLabels
from pcjax.workflows import inputs


def save_results(
  out: str | os.PathLike[str],
  model: classifier.Model,
  data: Dataset,
  found: AttackResult | QueryResult,
  *,
  attack: str = "An attack",
  target: Int[ArrayLike, "*b"] | None = None,
  key: PRNGKeyArray | None = None,
  overwrite: bool = False,
  physical: bool = False,
  check_pairs: bool = True,
) -> Results:
  """Scores the result of `run`, and writes the directory that `pcjax attack` would.

  Args:
    out: The output directory.
    model: The model to score on, which need not be the one that was attacked.
    data: The clean clouds. Without labels, the model's predictions are used.
    found: Their adversarial versions.
    attack: The attack's name in the report.
    target: The target class of each cloud, if any.
    key: For a random model.
    overwrite: Replace a previous run in `out`, unless `data` was loaded from it.
    physical: Also write each cloud's patch, and measure its success on new scans.
    check_pairs: Reject `found` if its clouds are not those of `data`, in that order.
  """
  validation.require_eager()
  out, key = Path(out).expanduser(), jax.random.key(0) if key is None else key
  layout = layouts.build_run_layout(data.names, has_patches=physical)
  output = Output(out, layout, overwrite, inputs.find_source_runs(data.clouds, out))
  distributed.run_on_primary(output.validate)
  model = adapters.coerce_model(model, data.clouds.shape[1])
  model = normal_inputs.bind_clean_clouds(model, data.clouds)
  data = data.with_classes(model.class_names)
  noise = scan_simulation.NOISE if physical else None
  clouds = found.points, found.mask
  if check_pairs:
    ragged_batches.require_paired(
      data.clouds, ragged_batches.group_by_size(data.clouds, *clouds)
    )
  run = build_results(
    model,
    data,
    *clouds,
    clean_predictions=prediction.predict_logits(model, data.clouds, key).argmax(-1),
    target=target,
    key=key,
    metadata={"attack": attack},
    query_counts=getattr(found, "query_count", None),
    scanner_noise=noise,
  )
  distributed.run_on_primary(
    lambda: output.save(lambda directory: write_run(directory, run, data.frames))
  )
  return run


def build_results(
  model: classifier.Classifier,
  data: Dataset,
  points: Float[ArrayLike, "b m 3"],
  mask: Bool[ArrayLike, "b m"],
  *,
  clean_predictions: HostLabels,
  key: PRNGKeyArray,
  metadata: Mapping[str, Any],
  target: Int[ArrayLike, "*b"] | None = None,
  query_counts: Int[ArrayLike, " b"] | None = None,
  scanner_noise: float | None = None,
) -> Results:
  """Returns the outcomes that `score` would compute, whatever the attack reported.

  `clean_predictions` must be from `predict_logits`, with the same `model` and `key`.
  With a `scanner_noise` the attack is a physical one, and its patches are rescanned.
  """
  labels = clean_predictions if data.labels is None else data.labels
  labels, targets = prediction.validate_goals(model, data.clouds, labels, target)
  [batch] = ragged_batches.group_by_size(data.clouds, points, mask)
  clean_normals, normals = (
    prediction.compute_normals(model, clouds) for clouds in (data.clouds, batch.points)
  )
  # The stored points and normals alone must determine the prediction.
  pinned_model = normal_inputs.pin_normals(model, batch.points, normals)
  predictions, success = prediction.evaluate_success(
    pinned_model, [batch], Goal(labels, targets), key
  )
  outcomes = scoring.Outcomes.from_predictions(
    labels, clean_predictions, success, targets
  )
  distortion = scoring.measure_distortion(
    data.clouds, [batch], np.ones(len(data), bool)
  )
  summary = {
    "format_version": results_file.FORMAT_VERSION,
    **scoring.summarize_outcomes(outcomes, distortion),
    **get_provenance(model, data),
    **metadata,
  }
  counts = None if query_counts is None else np.asarray(query_counts)
  if counts is not None:
    summary["queries"] = scoring.summarize_queries(outcomes, counts)
  if scanner_noise is not None:
    labelled_data = dataclasses.replace(data, labels=labels)
    scans = patches.rescan(
      model, labelled_data, batch.points, key, target=targets, noise=scanner_noise
    )
    summary |= scans.summarize_rates() | {"rescans": scans.count_outcomes().tolist()}
  return Results(
    clean=data.clouds,
    adversarial=batch.points,
    adversarial_in_input_frame=np.stack(
      [*map(Frame.to_file, data.frames, batch.points)]
    ),
    mask=batch.mask,
    label=labels,
    clean_prediction=clean_predictions.astype(np.int32),
    prediction=predictions,
    success=success,
    name=data.names,
    normalization=data.normalization,
    target=targets,
    class_names=model.class_names or data.class_names,
    up=np.array([frame.up for frame in data.frames]),
    distortion=distortion,
    summary=summary,
    clean_normals=data.normals if clean_normals is None else clean_normals,
    adversarial_normals=normals,
    query_count=counts,
  )


def get_provenance(model: classifier.Classifier, data: Dataset) -> statistics.Summary:
  """Returns the entries of a summary that describe the model, data and machine."""
  return {
    "data": data.source or None,
    "labels": inputs.get_label_source(data),
    "skipped_files": {
      name: redaction.redact_text(cause) for name, cause in data.skipped.items()
    },
    "preparation": inputs.summarize_preparations(data),
    "model": model.name,
    **({"normals": mode} if (mode := normal_inputs.get_mode(model)) else {}),
    "defense": model.defense and redaction.redact_text(model.defense),
    **results.get_environment(),
  }
