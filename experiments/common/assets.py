"""An experiment's dataset, and the networks and priors for its classes."""

import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

import pcjax
from experiments.common.scales import SMOKE_LIMITS, Scale
from pcjax.data import class_names, subsets
from pcjax.errors import InputError
from pcjax.models import checkpoints, registry, zoo
from pcjax.options import get_option_parameters
from pcjax.storage import filesystem
from pcjax.storage.fingerprint import compute_digest
from pcjax.training.prototypes import compute_class_prototypes, encode_clouds
from pcjax.workflows import specs

MODELNET40 = "ModelNet40"
DATASETS = (MODELNET40, "ScanObjectNN")

_BUNDLED_PRIOR, _BUNDLED_PROTOTYPE_COUNT = "modelnet40", 5


class Assets:
  """Loads each network, prior and split once.

  Args:
    data_path: The dataset directory.
    weights_directory: Checkpoints, each named as the bundled one that it replaces.
    latents_directory: Where the encoded training clouds are cached.
    scale: The experiment's scale.

  Attributes:
    dataset_name: One of `DATASETS`.
    test: The test clouds. Each run attacks a prefix.
    samples: A few clouds for plots. ModelNet40's license excludes its own clouds.
  """

  def __init__(
    self,
    data_path: Path,
    weights_directory: Path | None,
    latents_directory: Path,
    scale: Scale,
  ) -> None:
    self._data_path, self._weights_directory = data_path, weights_directory
    self._latents_directory, self._scale = latents_directory, scale
    self._load_checkpoint = functools.cache(self._read_checkpoint)
    self._load_classifier = functools.cache(self._restore_classifier)
    self.load_model = functools.cache(
      lambda spec: specs.resolve_model(spec, self._load_classifier)
    )
    self.load_prior = functools.cache(self._build_prior)
    self.load_training_split = functools.cache(self._read_training_split)
    self.hash_weights = functools.cache(self._compute_weights_hash)

    test = pcjax.load_dataset(data_path)
    datasets = {class_names.PUBLIC_CLASS_NAMES[name.lower()]: name for name in DATASETS}
    if test.class_names not in datasets:
      raise InputError(
        f"{data_path} has the classes of neither {' nor '.join(DATASETS)}."
      )
    self.dataset_name = datasets[test.class_names]
    if weights_directory and not weights_directory.is_dir():
      raise InputError(f"--weights must be a directory, not {weights_directory}.")
    is_modelnet = self.dataset_name == MODELNET40
    self._bundled_names = checkpoints.list_bundled("classifier") if is_modelnet else ()
    if not self.has_weights("pointnet"):
      raise InputError(
        f"No bundled classifier is trained on {self.dataset_name}. Run `pcjax train "
        "--model=pointnet --out=DIR/pointnet`, likewise for the other models, and "
        "pass --weights=DIR."
      )
    if subsets.is_ordered_by_class(test.require_labels()):
      test = test.take(np.random.default_rng(0).permutation(len(test)))
    self.test = test
    samples = (
      pcjax.sample_shapes().with_classes(test.class_names) if is_modelnet else test
    )
    self.samples = samples.take(slice(2 if scale.is_smoke else 3))

  def has_weights(self, spec: str) -> bool:
    """Whether every network in the model `spec` has a checkpoint."""
    return all(
      name in self._bundled_names or isinstance(self._find_source(name), Path)
      for name in _list_networks(spec)
    )

  def load_autoencoder(self, name: str) -> Any:
    """Returns an autoencoder. It is independent of the dataset's classes."""
    return zoo.restore_for_inference(*self._load_checkpoint(name))

  def _compute_weights_hash(self, spec: str) -> str:
    """Returns a machine-independent hash of the stored weights of `spec`."""
    return compute_digest(
      [self._load_checkpoint(name)[1] for name in _list_networks(spec)]
    )

  def _find_source(self, name: str) -> str | Path:
    if self._weights_directory and (self._weights_directory / name).is_dir():
      return self._weights_directory / name
    return _BUNDLED_PRIOR if name == "point_mae" else name

  def _read_checkpoint(
    self, name: str
  ) -> tuple[checkpoints.Record, checkpoints.Arrays]:
    return checkpoints.load_checkpoint(
      self._find_source(name), "classifier", "autoencoder", "prior"
    )

  def _read_training_split(self) -> pcjax.Dataset:
    data = pcjax.load_dataset(self._data_path, "train")
    _, first_indices = np.unique(data.require_labels(), return_index=True)
    return data.take(first_indices) if self._scale.is_smoke else data

  def _restore_classifier(self, name: str) -> pcjax.Classifier:
    model = zoo.restore_for_inference(*self._load_checkpoint(name))
    if getattr(model, "class_names", None) != self.test.class_names:
      raise InputError(
        f"{self._find_source(name)} does not have {self.dataset_name}'s classes."
      )
    return model

  def _build_prior(self, autoencoder: str, prototype_count: int) -> pcjax.Prior:
    settings = self.dataset_name, self._find_source(autoencoder), prototype_count
    if settings == (MODELNET40, _BUNDLED_PRIOR, _BUNDLED_PROTOTYPE_COUNT):
      return pcjax.load_prior()
    train, latents = self.load_training_split(), self._load_latents(autoencoder)
    prototypes = jnp.asarray(
      compute_class_prototypes(latents, train, prototype_count, seed=0)
    )
    return pcjax.Prior(
      self.load_autoencoder(autoencoder), prototypes, train.class_names
    )

  def _load_latents(self, autoencoder: str) -> Float[np.ndarray, "b d"]:
    """Returns the training clouds' latents, which all prototype counts share."""
    train = self.load_training_split()
    digest = compute_digest([np.array(self.hash_weights(autoencoder)), train.clouds])
    file = self._latents_directory / f"{autoencoder}_{digest}.npy"
    if not file.exists():
      latents = encode_clouds(self.load_autoencoder(autoencoder), train, progress=True)
      file.parent.mkdir(parents=True, exist_ok=True)
      with filesystem.atomic_write(file) as path, path.open("wb") as stream:
        np.save(stream, latents)
    return np.load(file)


def list_bundled_architectures() -> list[str]:
  """Returns the classifier architectures that have bundled weights."""
  bundled_names = checkpoints.list_bundled("classifier")
  return [name for name in registry.CLASSIFIERS if name in bundled_names]


def load_correct_clouds(
  model: pcjax.Classifier, path: Path, split: str, limit: int | None = None
) -> pcjax.Dataset:
  """Returns the clouds that `model` classifies correctly; attacks skip the others."""
  data = pcjax.load_dataset(path, split, limit=limit)
  return select_correct_clouds(model, data.with_classes(model.class_names))


def select_correct_clouds(
  model: pcjax.Classifier, data: pcjax.Dataset
) -> pcjax.Dataset:
  """Returns the rows of `data` whose label is `model`'s prediction."""
  return data.take(np.asarray(model(data.clouds).argmax(-1)) == data.labels)


def load_required_options(attack: pcjax.attacks.Attack) -> dict[str, Any]:
  """Returns the bundled values of the options that have no default."""
  names = pcjax.attacks.get_spec(attack).assets
  if "surrogate" in names:
    return {"surrogate": pcjax.load_model("dgcnn")}
  return {"prior": pcjax.load_prior()} if "prior" in names else {}


def get_smoke_options(attack: pcjax.attacks.Attack, smoke: bool) -> dict[str, Any]:
  """Returns the options that shorten `attack` if `smoke` is set."""
  parameters = get_option_parameters(attack) if smoke else {}
  return {name: limit for name, limit in SMOKE_LIMITS.items() if name in parameters}


def _list_networks(spec: str) -> list[str]:
  members = spec.split(specs.ENSEMBLE_SEPARATOR)
  return [member.partition(specs.DEFENSE_SEPARATOR)[0] for member in members]
