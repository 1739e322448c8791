"""The run cache: each attack is computed once, and shared among the experiments."""

import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import pcjax
from experiments.common import harness
from experiments.common.assets import Assets
from experiments.common.scales import Scale
from pcjax.attacks import AttackResult, get_spec
from pcjax.attacks.controls import CONTROLS
from pcjax.evaluation import runner
from pcjax.options import get_option_parameters
from pcjax.storage import filesystem
from pcjax.storage.fingerprint import compute_digest
from pcjax.storage.journal import Journal
from pcjax.storage.resume_state import ResumeState

ATTACKS: dict[str, pcjax.attacks.Attack] = pcjax.attacks.ATTACKS | CONTROLS
# With fewer steps its gates stay open, and it would move ten times as many points.
_FULL_STEP_ATTACKS = ("mini_pert",)


class Run(NamedTuple):
  """An attack on the first test clouds.

  Attributes:
    attack: The name of an attack or a control.
    model: The name of the source model.
    options: The options that differ from the defaults.
    is_primary: Whether it takes all its steps and the most clouds, at every scale.
    autoencoder: The prior's autoencoder, if the attack takes a prior.
    prototype_count: The prior's number of prototypes per class.
    reference: For a control, the run whose distortion it matches per cloud.
    uses_samples: Whether it attacks the sample clouds for plots instead.
  """

  attack: str
  model: str = "pointnet"
  options: Mapping[str, Any] = {}
  is_primary: bool = False
  autoencoder: str = "point_mae"
  prototype_count: int = 5
  reference: "Run | None" = None
  uses_samples: bool = False

  def with_options(self, **options: Any) -> "Run":
    return self._replace(options={**self.options, **options})


class RunOutput(NamedTuple):
  """A run's clean clouds and results. `seconds_per_cloud` excludes compilation."""

  run: Run
  data: pcjax.Dataset
  result: AttackResult
  seconds_per_cloud: float


class RunCache:
  """Journals of runs, by fingerprint. A run on more clouds extends a shorter one."""

  def __init__(self, directory: Path, assets: Assets, scale: Scale) -> None:
    self.assets, self.scale, self.directory = assets, scale, directory
    self.key = harness.create_key()
    datasets = assets.test, assets.samples
    self._digests = [compute_digest([data.clouds, data.labels]) for data in datasets]

  def get_data(self, run: Run) -> pcjax.Dataset:
    """Returns the clouds that `run` attacks."""
    if run.uses_samples:
      return self.assets.samples
    count = self.scale.get_cloud_count(run.model, run.is_primary)
    return self.assets.test.take(slice(count))

  def get_scalar_options(self, run: Run) -> dict[str, Any]:
    """Returns every option that is a JSON value, under the limits of the scale."""
    full_steps = run.is_primary or run.attack in _FULL_STEP_ATTACKS
    return self.scale.limit_options(_get_full_options(run), full_steps)

  def load_array_options(self, run: Run) -> dict[str, Any]:
    """Returns the options that are networks or clouds."""
    asset_names, options = get_spec(ATTACKS[run.attack]).assets, dict[str, Any]()
    if "prior" in asset_names:
      options["prior"] = self.assets.load_prior(run.autoencoder, run.prototype_count)
    if "autoencoder" in asset_names:
      options["autoencoder"] = self.assets.load_autoencoder("advpc")
    if run.reference:
      options["like"] = self.compute_output(run.reference).result.points[:, None]
    return options

  def format_steps(self, run: Run) -> str:
    """Returns the step count, followed by the full count if the scale reduces it."""
    actual, full = (
      " x ".join(str(options[name]) for name in ("rounds", "steps") if name in options)
      for options in (self.get_scalar_options(run), _get_full_options(run))
    )
    return actual if actual == full else f"{actual} of {full}"

  def build_fingerprint(self, run: Run) -> dict[str, Any]:
    """Returns every input that determines a cloud's result, except pcjax's code."""
    asset_names = get_spec(ATTACKS[run.attack]).assets
    hash_weights = self.assets.hash_weights
    fingerprint: dict[str, Any] = {
      "attack": run.attack,
      "options": self.get_scalar_options(run),
      "model": hash_weights(run.model),
      "data": self._digests[run.uses_samples],
      "like": run.reference and self.build_fingerprint(run.reference),
    }
    if "prior" in asset_names:
      fingerprint["prior"] = [hash_weights(run.autoencoder), run.prototype_count]
    if "autoencoder" in asset_names:
      fingerprint["autoencoder"] = [hash_weights("advpc")]
    return fingerprint

  def compute_output(self, run: Run) -> RunOutput:
    """Returns the output of `run`. Only the clouds that are not stored are attacked."""
    fingerprint, data = self.build_fingerprint(run), self.get_data(run)
    fingerprint["version"] = importlib.metadata.version("pcjax")
    directory = self.directory / f"{run.attack}_{run.model}_{hash_json(fingerprint)}"
    with filesystem.lock_directory(directory):
      journal = Journal(
        ResumeState(directory, fingerprint, overwrite=False), AttackResult
      )
      if len(journal) < len(data):
        batches = runner.stream_results(
          ATTACKS[run.attack],
          self.assets.load_model(run.model),
          data.clouds,
          data.labels,
          self.key,
          self.get_scalar_options(run) | self.load_array_options(run),
          start=len(journal),
        )
        journal.extend(batches)
    result = jax.tree.map(lambda array: array[: len(data)], journal.concatenate())
    return RunOutput(run, data, result, journal.seconds / len(journal))


def get_title(attack: str) -> str:
  """Returns the label of `attack` in a table."""
  return pcjax.attacks.title(ATTACKS[attack])


def hash_json(value: Any) -> str:
  """Returns a short hash of a JSON value, in which 1 and 1.0 are equal."""
  normalized = json.loads(json.dumps(value), parse_int=float)
  return compute_digest(np.array(json.dumps(normalized, sort_keys=True)))[:16]


def _get_full_options(run: Run) -> dict[str, Any]:
  parameters = get_option_parameters(ATTACKS[run.attack]).items()
  defaults = {name: p.default for name, p in parameters if p.default is not p.empty}
  return {**defaults, **run.options}
