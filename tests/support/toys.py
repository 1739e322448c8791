"""Small clouds, models and data sets that compile and run quickly."""

import functools

import h5py
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from scipy import special

import pcjax
from pcjax.models import numerics
from pcjax.models.architectures.point_mae import PointMAE
from pcjax.models.network import freeze_for_inference

POINTS, CLASSES = 64, 4
KEY = jax.random.key(0)
# For costly tests. The omitted attacks run the loop of `guided_query` or of `apgd`.
DISTINCT_ATTACKS = [
  name
  for name, attack in pcjax.attacks.ATTACKS.items()
  if name == "guided_query"
  or (attack.spec.family != "query" and attack.spec.threat_model != "add")
]
PLAIN = "--options=transforms=0"  # The PointNet that is quickest to train.
SCAN_FILES = {
  "OBJ_BG": "main_split/{}_objectdataset.h5",
  "OBJ_ONLY": "main_split_nobg/{}_objectdataset.h5",
  "PB_T25": "main_split/{}_objectdataset_augmented25_norot.h5",
  "PB_T25_R": "main_split/{}_objectdataset_augmented25rot.h5",
  "PB_T50_R": "main_split/{}_objectdataset_augmentedrot.h5",
  "PB_T50_RS": "main_split/{}_objectdataset_augmentedrot_scale75.h5",
  "PB_T50_RS_nobg": "main_split_nobg/{}_objectdataset_augmentedrot_scale75.h5",
}


def make_clouds(count, seed=0, points=POINTS):
  samples = np.random.default_rng(seed).normal(size=(count, points, 3))
  radii = np.linalg.norm(samples, axis=-1).max(-1)[:, None, None]
  return (samples / radii).astype(np.float32)


def compute_smooth_logits(weights, points):
  first, second = weights
  return 2 * jax.nn.logsumexp(4 * jnp.tanh(points @ first), axis=0) @ second


def compute_reference_logits(weights, points):
  """`compute_smooth_logits` in NumPy, for constants that are defined at collection."""
  first, second = weights
  return 2 * special.logsumexp(4 * np.tanh(np.asarray(points) @ first), axis=0) @ second


def make_smooth_weights(seed=0):
  rng = np.random.default_rng(seed)
  first, second = rng.normal(size=(3, 16)), rng.normal(size=(16, CLASSES))
  second -= second.mean(0)
  return np.float32(first), np.float32(second / 4)


def make_smooth_model(seed=0):
  return Partial(compute_smooth_logits, make_smooth_weights(seed))


def compute_smooth_features(weights, points, offset):
  early = jnp.tanh(points @ weights[0]) + offset
  embedding = jax.nn.logsumexp(4 * early, axis=0)
  return {"early": early, "embedding": embedding, "pointwise": early}


def _compute_shifted_logits(weights, shift, points):
  return 20 * compute_smooth_logits(weights, points) + shift


def make_low_margin_model(cloud, logits=(1.0, 0.5, 0, -9)):
  """Returns a model that exposes features, and has these `logits` for `cloud`."""
  weights = make_smooth_weights()
  shift = np.float32(logits) - 20 * compute_reference_logits(weights, cloud)
  return pcjax.as_classifier(
    Partial(_compute_shifted_logits, weights, shift),
    features=Partial(compute_smooth_features, weights),
  )


def predict_labels(model, batch):
  return np.asarray(jax.vmap(model)(batch).argmax(-1))


@functools.cache
def make_prior():
  autoencoder = PointMAE(
    num_points=POINTS,
    num_patches=4,
    num_centers=16,
    latent_size=16,
    width=48,
    depth=1,
    decoder_width=32,
    rngs=nnx.Rngs(0),
  )
  prototypes = jax.random.normal(KEY, (CLASSES, 3, 16))
  return pcjax.Prior(freeze_for_inference(autoencoder, numerics.Numerics()), prototypes)


@jax.tree_util.register_static
class IdentityAutoencoder:
  """An autoencoder whose latent is the cloud."""

  def encode(self, points):
    return points, None

  def decode(self, latent, context):
    return latent

  def __eq__(self, other):
    return isinstance(other, IdentityAutoencoder)

  def __hash__(self):
    return 0


def get_quick_options(name):
  """Returns options with which an attack is fast and succeeds on a toy model."""
  search_options = {"rounds": 3, "steps": 60}
  query_options = {"max_queries": 600}
  surrogate_options = {"surrogate": make_smooth_model(), "queries_per_step": 2}
  return {
    **dict.fromkeys(("nes", "square", "boundary"), query_options),
    **dict.fromkeys(("guided_query", "si_adv_query", "simba_pp"), surrogate_options),
    "spsa": {"max_queries": 2000, "queries_per_step": 9},
    "add_points": {"max_points": 8},
    "scp": {"rounds": 4, "steps": 60, "candidates": 24, "start_points": 8},
    "cosa": {
      "prior": make_prior(),
      "steps": 120,
      "perceptual_weight": 1.0,
      "learning_rate": 0.05,
    },
    "scp_physical": {
      "rounds": 3,
      "steps": 40,
      "candidates": 12,
      "max_points": 6,
      "rescan_weight": 0.01,
      "size_weight": 0.1,
    },
    "sparse": {"steps": 60},
    "transfer": {"steps": 60, "max_chamfer": 0.1, "max_hausdorff": 0.3, "shift": 0.0},
    "adv3d": search_options,
    "geoa3": search_options,
    "knn": {"steps": 200},
    "advpc": {"autoencoder": make_prior().autoencoder, "steps": 60},
    "shape_adv": {"autoencoder": IdentityAutoencoder(), **search_options},
    "aof": {"modes": 12, "steps": 60},
    "mat_adv": {"spheres": 8, "steps": 60},
    "ops": {"noises": 2, "operators": 2},
    "adv_stick": {"max_points": 30, "steps": 30},
    "high_sal": {"max_points": 12},
    "low_sal": {"max_points": 12},
    "mini_pert": {"steps": 150, "hausdorff_weight": 1.0},
  }.get(name, {})


def write_dataset(directory, train=48, test=8):
  """Writes clouds that are elongated along x, y or z, in ModelNet40's layout."""
  directory.mkdir(parents=True, exist_ok=True)
  (directory / "shape_names.txt").write_text("wide\ntall\ndeep\n")
  for seed, (split, count) in enumerate((("train", train), ("test", test))):
    labels = np.arange(count) % 3
    clouds = make_clouds(count, seed) * (0.15 + np.eye(3)[labels])[:, None]
    clouds -= clouds.mean(1, keepdims=True)
    clouds /= np.linalg.norm(clouds, axis=-1).max(-1)[:, None, None]
    with h5py.File(directory / f"ply_data_{split}0.h5", "w") as file:
      file["data"], file["label"] = np.float32(clouds), np.uint8(labels[:, None])
  return directory


def write_scans(root):
  """Returns the test clouds of each variant, which nearly fill the unit ball."""
  test_clouds = {}
  for seed, (variant, pattern) in enumerate(SCAN_FILES.items()):
    for split, count in (("training", 60), ("test", 15)):
      file = root / "h5_files" / pattern.format(split)
      file.parent.mkdir(parents=True, exist_ok=True)
      test_clouds[variant] = 0.9 * make_clouds(count, seed + count, points=128) + 0.05
      with h5py.File(file, "w") as h5:
        h5["data"], h5["label"] = test_clouds[variant], np.int32(np.arange(count) % 15)
  return test_clouds
