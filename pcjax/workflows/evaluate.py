"""`evaluate`: a resumable audit of a model with the fixed suite of attacks."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PRNGKeyArray

from pcjax import validation
from pcjax.attacks import base
from pcjax.data.coordinate_frame import Frame, require_normalization
from pcjax.data.dataset import Dataset
from pcjax.errors import InputError
from pcjax.evaluation import prediction, results, up_axis
from pcjax.evaluation.audit import result, sanity_checks, suite, summary
from pcjax.evaluation.audit.result import Audit
from pcjax.evaluation.audit.suite import SuiteResult
from pcjax.models import adapters, ensembles, normal_inputs, zoo
from pcjax.models.classifier import Classifier, Model
from pcjax.reporting import audit_directory
from pcjax.runtime import batching
from pcjax.storage import layouts
from pcjax.storage.fingerprint import compute_digest
from pcjax.storage.journal import Journal
from pcjax.storage.output import Output
from pcjax.storage.resumable_job import FINGERPRINT_KEY, ResumableJob
from pcjax.workflows import fingerprints, inputs, save_results

_DEFAULT_SURROGATE = "pointnet"
_DRAW_COUNT = 4
_SAMPLE_SIZE = 4  # Clouds on which a deterministic model must ignore its key.


def evaluate(
  model: Model,
  clouds: Dataset | Float[ArrayLike, "b n 3"],
  labels: Int[ArrayLike, " b"] | None = None,
  key: PRNGKeyArray | None = None,
  *,
  surrogate: Model | Literal["bundled"] | None = "bundled",
  out: str | os.PathLike[str] | None = None,
  overwrite: bool = False,
  notes: Mapping[str, Any] | None = None,
  progress: bool = True,
) -> Audit:
  """Runs a fixed suite of attacks, and keeps each cloud's worst case at each budget.

  Args:
    model: Any function from points [N, 3] to logits [C], or a `Classifier`. The
      attacks go through its defense, if it has one.
    clouds: A `Dataset`, or clean clouds in the model's frame. A model that takes
      normals receives those of a `Dataset`.
    labels: Their classes. By default the data set's, or else the model's predictions.
    key: A JAX random key.
    surrogate: Another model of the same classes, from which an attack is transferred.
      By default the bundled PointNet, if it has those classes by name.
    out: A directory for the summary, the report and the adversarial clouds. The same
      call resumes an interrupted audit there, or returns a finished one.
    overwrite: Replace a previous output in `out`, unless `clouds` came from it.
    notes: Added to the summary. Its `identity` extends the audit's fingerprint.
    progress: Show a progress bar.
  """
  key, notes = jax.random.key(0) if key is None else key, dict(notes or {})
  input_data = _coerce_dataset(clouds, labels)
  if adapters.is_torch_module(model):  # A copy's fingerprint ignores the training mode.
    model = adapters.as_classifier(model, num_points=input_data.clouds.shape[1])
  model = base.prepare_model(model, input_data.clouds, key)
  require_gradients(model)
  model = _bind_normals(model, input_data)
  if isinstance(clouds, Dataset):
    require_normalization(input_data.normalization, model.normalization, "The data")
  input_data = dataclasses.replace(input_data, normalization=model.normalization)
  input_data = input_data.with_classes(model.class_names)
  logits = prediction.predict_logits(model, input_data.clouds, key)
  if not np.isfinite(logits.max(-1)).all():
    raise InputError("The model's logits are not finite on the clean clouds.")
  labels = logits.argmax(-1) if input_data.labels is None else input_data.labels
  labels = prediction.validate_goals(model, input_data.clouds, labels, None)[0]
  up_axis.require_plausible_axis(model, input_data, logits.argmax(-1), key)
  data = dataclasses.replace(input_data, labels=labels)
  model = _declare_randomness(model, data, key, logits)
  surrogate_model, no_transfer_reason = _resolve_surrogate(surrogate, model, data)
  fingerprint: dict[str, Any] = {
    "suite": suite.VERSION,
    "suite revision": suite.REVISION,
    "seed": compute_digest(key),
  }
  fingerprint |= fingerprints.build_job_fingerprint(model, data, logits)
  if surrogate_model:
    surrogate_model = _bind_normals(surrogate_model, data)
    num_points = data.clouds.shape[1]
    fingerprint |= fingerprints.build_model_fingerprint(
      surrogate_model, num_points, "surrogate"
    )
  fingerprint |= notes.pop(FINGERPRINT_KEY, {})

  with contextlib.ExitStack() as exit_stack:
    job = None
    if out is not None:
      layout = layouts.build_audit_layout(data.names)
      directory = Path(out).expanduser()
      input_files = inputs.find_source_runs(data.clouds, directory)
      output = Output(directory, layout, overwrite, input_files)
      job = exit_stack.enter_context(ResumableJob(output, fingerprint))
      if job.is_complete:
        audit = result.load_audit(out)
        return dataclasses.replace(audit, reused_cloud_count=len(data))
    journal = Journal(job.state if job else None, SuiteResult)
    start_index = journal.get_start_index()
    start_time = time.perf_counter()
    batches = batching.stream_rows(
      _audit_cloud,
      (np.arange(len(data)), data.clouds, labels),
      shared=(model, surrogate_model, key),
      progress="audit" if progress else None,
      start=start_index,
    )
    journal.extend(batches, start_time)
    suite_result: SuiteResult = journal.concatenate()
    audit_summary = {
      "format_version": result.FORMAT_VERSION,
      "suite": suite.VERSION,
      "attack": f"Suite {suite.VERSION}",
      **sanity_checks.run_checks(
        model, data, logits, suite_result, key, no_transfer_reason
      ),
      **summary.summarize_accuracies(model, data, suite_result),
      **save_results.get_provenance(model, input_data),
      "surrogate": surrogate_model and (surrogate_model.name or "a model"),
      "seconds": journal.seconds,
      FINGERPRINT_KEY: fingerprint,
      **notes,
    }
    by_epsilon, by_points = (
      _build_run(model, input_data, logits, suite_result, index, key)
      for index in (0, 1)
    )
    audit = Audit(audit_summary, by_epsilon, by_points, reused_cloud_count=start_index)
    if job:
      job.commit(lambda path: audit_directory.write_audit(path, audit, data.frames))
  return audit


def require_gradients(model: Classifier) -> None:
  """Rejects a model that the suite cannot attack."""
  if model.access != "gradients":
    raise InputError(
      "Use pcjax attack instead of evaluate, which needs gradients: "
      + base.describe_access(model)
    )


def _coerce_dataset(clouds: Any, labels: Any) -> Dataset:
  if isinstance(clouds, Dataset):
    if labels is not None:
      raise InputError("A Dataset has its own labels, so `labels` must be None.")
    validation.validate_clouds(clouds.clouds, batched=True, name="clouds")
    return clouds
  clouds = validation.validate_clouds(clouds, batched=True, name="clouds")
  names = tuple(f"cloud {index}" for index in range(len(clouds)))
  return Dataset(clouds, labels, None, names, (Frame(),) * len(clouds))


def _bind_normals(model: Classifier, data: Dataset) -> Classifier:
  """Returns `model` with the normals of `data`, or if it has none, with its own."""
  source = normal_inputs.find_source(model)
  if source and source.reference and data.normals is None:
    return normal_inputs.bind_clean_clouds(model, data.clouds)
  return model.with_normals(data.clouds, data.normals)


def _declare_randomness(
  model: Classifier, data: Dataset, key: PRNGKeyArray, logits: np.ndarray
) -> Classifier:
  """Returns `model`, with several `draws` if it is random and does not declare it."""
  if model.draws > 1:
    return model
  first_logits, second_logits = (
    prediction.predict_logits(
      model, data.clouds[:_SAMPLE_SIZE], jax.random.fold_in(key, draw)
    )
    for draw in (0, 1)
  )
  tolerance = 1e-5 * np.abs(logits[np.isfinite(logits)]).max()
  is_deterministic = np.allclose(first_logits, second_logits, rtol=0, atol=tolerance)
  return model if is_deterministic else dataclasses.replace(model, draws=_DRAW_COUNT)


def _resolve_surrogate(
  spec: Any, model: Classifier, data: Dataset
) -> tuple[Classifier | None, str | None]:
  """Returns a surrogate with the classes of `model`, or the reason for having none."""
  if spec is None:
    return None, "no surrogate was requested"
  if not (isinstance(spec, str) and spec == "bundled"):
    surrogate = adapters.coerce_model(spec, data.clouds.shape[1])
    if surrogate.access != "gradients":
      raise InputError(
        f"surrogate needs gradients, but offers only {surrogate.access}."
      )
    return ensembles.align_classes(surrogate, model, "surrogate"), None
  bundled, suffix = zoo.load_model(_DEFAULT_SURROGATE), "; provide a surrogate"
  if not model.class_names or set(model.class_names) - set(bundled.class_names or ()):
    return None, "no bundled model has these classes by name" + suffix
  if model.normalization != bundled.normalization:
    return None, "no bundled model takes clouds in their own units" + suffix
  return ensembles.align_classes(bundled, model, "surrogate"), None


def _audit_cloud(row: Any, shared: Any, _: None) -> SuiteResult:
  (index, points, label), (model, surrogate, key) = row, shared
  model, surrogate = normal_inputs.select_cloud((model, surrogate), index)
  return suite.run_suite(
    model, surrogate, points, label, jax.random.fold_in(key, index)
  )


def _build_run(
  model: Classifier,
  data: Dataset,
  clean_logits: Float[np.ndarray, "b classes"],
  suite_result: SuiteResult,
  budget_index: int,
  key: PRNGKeyArray,
) -> results.Results:
  """Returns the results at the minimum ε (index 0) or point count (index 1)."""
  budget_name = ("least ε", "fewest points")[budget_index]
  metadata = {"attack": f"Suite {suite.VERSION}, {budget_name},"}
  metadata |= {"defense_setting": "through"} if model.defense else {}
  clouds = suite_result.points[:, budget_index], suite_result.mask[:, budget_index]
  return save_results.build_results(
    model,
    data,
    *clouds,
    clean_predictions=clean_logits.argmax(-1),
    key=key,
    metadata=metadata,
  )
