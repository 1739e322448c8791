"""Survey workloads: each subject as a function, through `run` and as a command."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import jax
import numpy as np

import pcjax
from experiments.common import assets, harness
from pcjax.options import get_option_parameters
from pcjax.training import presets
from pcjax.types import HostClouds

_METRICS = ("chamfer", "hausdorff", "regularity", "curvature", "emd")
_SHORT_ATTACK_OPTIONS = {"steps": 10, "rounds": 1, "max_queries": 140}
_MIN_TRAINING_CLOUDS = 64

SUBJECTS = (
  *(f"network/{name}" for name in assets.list_bundled_architectures()),
  *(f"attack/{name}" for name in pcjax.attacks.ATTACKS),
  *(f"defense/{name}" for name in pcjax.defenses.DEFENSES),
  *(f"metric/{name}" for name in _METRICS),
  *("job/score", "job/train", "job/load"),
)


class Workload(NamedTuple):
  """One subject at one size. An interface that it lacks is None.

  Attributes:
    function: Calls the library, once per cloud if the function takes a single cloud.
    run: Calls `pcjax.run`.
    command: The arguments of the `pcjax` command.
  """

  function: Callable[[], Any]
  run: Callable[[], Any] | None = None
  command: list[str] | None = None


def load_sized_model() -> pcjax.Classifier:
  """A factory for --model: the bundled model and point count in `SURVEY_MODEL`."""
  name, point_count = os.environ["SURVEY_MODEL"].split("/")
  return pcjax.as_classifier(pcjax.load_model(name), num_points=int(point_count))


def prepare_workload(
  subject: str, point_count: int, cloud_count: int, directory: Path
) -> Workload:
  """Returns the workload of `subject`, and writes its input files to `directory`."""
  kind, name = subject.split("/")
  if name == "train":
    cloud_count = max(cloud_count, _MIN_TRAINING_CLOUDS)
  shapes = pcjax.sample_shapes(num_points=point_count)
  data = shapes.take(np.arange(cloud_count) % len(shapes))
  noise = np.random.default_rng(0).normal(0, 0.02, data.clouds.shape)
  noisy = data.clouds + noise.astype(np.float32)
  if kind == "metric":
    metric = jax.jit(getattr(pcjax.metrics, name))
    arguments = (noisy,) if name == "regularity" else (data.clouds, noisy)
    return Workload(lambda: list(map(metric, *arguments)))
  os.environ["SURVEY_MODEL"] = (
    f"{name if kind == 'network' else 'pointnet'}/{point_count}"
  )
  with h5py.File(directory / "clean.h5", "w") as file:
    file["data"] = data.clouds
    if name == "train":
      file["label"] = data.labels
  flags = [f"--model={__name__}:load_sized_model", f"--data={directory / 'clean.h5'}"]
  if kind == "job":
    return _prepare_job(name, data, noisy, directory, flags)
  return _prepare_attack(
    kind, name, data, [*flags, f"--out={directory / 'out'}", "--overwrite"]
  )


def _prepare_attack(
  kind: str, name: str, data: pcjax.Dataset, flags: list[str]
) -> Workload:
  """The attack `name` on PointNet, or 3D-Adv on a network or through a defense."""
  model, attack_name = load_sized_model(), name if kind == "attack" else "adv3d"
  if kind == "defense":
    defense_options = {"drop": model.num_points // 2} if name == "srs" else {}
    model = pcjax.defenses.DEFENSES[name](model, **defense_options)
    flags += [f"--defense_options={n}={v}" for n, v in defense_options.items()]
    flags += [f"--defense={name}", "--through_defense"]
  attack, key = pcjax.attacks.ATTACKS[attack_name], harness.create_key()
  parameters = get_option_parameters(attack)
  limits = {n: v for n, v in _SHORT_ATTACK_OPTIONS.items() if n in parameters}
  flags += [
    f"--attack={attack_name}",
    *(f"--options={n}={v}" for n, v in limits.items()),
  ]
  options: dict[str, Any] = limits | assets.load_required_options(attack)
  labels = data.with_classes(model.class_names).require_labels()
  attack_cloud = functools.partial(attack, model, key=key, **options)
  return Workload(
    lambda: list(map(attack_cloud, data.clouds, labels)),
    lambda: pcjax.run(
      attack, model, data.clouds, labels, key, progress=False, **options
    ),
    ["attack", *flags],
  )


def _prepare_job(
  name: str, data: pcjax.Dataset, noisy: HostClouds, directory: Path, flags: list[str]
) -> Workload:
  (model_flag, data_flag), point_count = flags, data.clouds.shape[1]
  if name == "train":
    recipe, out = (
      presets.find_preset("pointnet", None)[1].recipe.with_epochs(1),
      directory / "out",
    )
    flags = [data_flag, f"--num_points={point_count}", "--epochs=1", f"--out={out}"]
    return Workload(
      lambda: pcjax.train(
        "pointnet", data, out, recipe=recipe, overwrite=True, progress=False
      ),
      command=["train", *flags, "--overwrite"],
    )
  if name == "score":
    model, key = load_sized_model(), harness.create_key()
    labels = data.with_classes(model.class_names).require_labels()
    # Distortion is measured only for the clouds that fool the model.
    result = pcjax.run(
      pcjax.attacks.pgd, model, data.clouds[:6], labels[:6], key, progress=False
    )
    adversarial = np.resize(result.points, data.clouds.shape)
    np.save(directory / "adversarial.npy", adversarial)
    return Workload(
      lambda: pcjax.score(model, data.clouds, adversarial, labels),
      command=["score", *flags, f"--adversarial={directory / 'adversarial.npy'}"],
    )
  (scans_directory := directory / "scans").mkdir()
  for index, cloud in enumerate(noisy):
    np.savetxt(scans_directory / f"{index}.xyz", cloud, "%.5f")
  return Workload(
    lambda: pcjax.load_clouds(scans_directory, num_points=point_count).clouds,
    command=["predict", model_flag, f"--data={scans_directory}"],
  )
