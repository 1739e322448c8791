"""Each architecture's sizes and recipes: the bundled ones, and the published."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pcjax import errors
from pcjax.models import registry
from pcjax.training.objectives import (
  AdversarialClassification,
  Classification,
  Likelihood,
  Reconstruction,
  Upsampling,
)
from pcjax.training.recipes import Recipe, Stage


class Preset(NamedTuple):
  """A recipe, and the settings in which its network differs from the published one."""

  recipe: Recipe
  config: Mapping[str, Any] = {}


def _build_progressive_recipe(
  quarter_epochs: int, half_epochs: int, full_epochs: int, half_rate: float = 1.2e-3
) -> Recipe:
  stages = (
    Stage(1 / 4, quarter_epochs, 4e-3),
    Stage(1 / 2, half_epochs, half_rate),
    Stage(1, full_epochs, 5e-4),
  )
  return Recipe(Classification(label_smoothing=0.2), stages, narrowest_muon_kernel=24)


def _build_step_decay_recipe(batch_size: int, interval: int, factor: float) -> Recipe:
  return Recipe(
    Classification(augmentations=("point_dropout", "isotropic")),
    tuple(Stage(1, interval, 1e-3 * factor**n) for n in range(200 // interval)),
    batch_size,
    optimizer="adam",
    weight_decay=1e-4,
    decay="constant",
    warmup=0,
  )


def _build_cosine_recipe(
  objective: Classification, epochs: int, rate: float, **fields: Any
) -> Recipe:
  return Recipe(objective, (Stage(1, epochs, rate),), 32, decay="cosine", **fields)


def _build_sgd_recipe(
  rate: float,
  final_rate: float,
  weight_decay: float,
  *augmentations: str,
  epochs: int = 250,
) -> Recipe:
  objective = Classification(0.2, (*augmentations, "scale_and_shift"), others_only=True)
  return _build_cosine_recipe(
    objective,
    epochs,
    rate,
    optimizer="sgd",
    weight_decay=weight_decay,
    final_rate=final_rate,
    warmup=0,
  )


def _build_mamba_recipe(rate: float, augmentation: str) -> Recipe:
  return _build_cosine_recipe(
    Classification(augmentations=(augmentation,)),
    300,
    rate,
    optimizer="adamw",
    weight_decay=0.05,
    final_rate=1e-6,
    warmup=10 / 300,
    clip_norm=10,
  )


_POINTNET = Recipe(
  Classification(), (Stage(1 / 4, 24, 3e-3), Stage(1 / 2, 6, 9e-4), Stage(1, 3, 3e-4))
)
_ADVERSARIAL = Recipe(
  AdversarialClassification(),
  (Stage(1 / 4, 12, 1.5e-3), Stage(1 / 2, 3, 5e-4), Stage(1, 2, 2e-4)),
)
_IF_DEFENSE = _build_cosine_recipe(
  Classification(augmentations=("resample", "rotation", "jitter")),
  201,
  1e-3,
  optimizer="adam",
  weight_decay=1e-4,
  final_rate=1e-5,
  warmup=0,
)
_DGCNN = Recipe(
  Classification(label_smoothing=0.2),
  (
    Stage(1 / 8, 34, 4e-3),
    Stage(1 / 4, 20, 2e-3),
    Stage(1 / 2, 5, 7e-4),
    Stage(1, 3, 3e-4),
  ),
  largest_muon_kernel=512 * 1024,
)
_POINT_MAE = Recipe(
  Reconstruction(), (Stage(0.4, 26, 3e-3), Stage(1, 4, 5e-4)), weight_decay=0.01
)
_LATENT_3D = Recipe(
  Reconstruction(coverage_weight=1.5),
  (Stage(1 / 4, 40, 3e-3), Stage(1, 3, 3e-4)),
  weight_decay=0.01,
)
_POINT_FLOW = Recipe(
  Likelihood(points=48),
  (Stage(1 / 4, 11, 6e-3), Stage(1, 1, 4e-4)),
  32,
  weight_decay=0.01,
  clip_norm=1,
)
_PUBLISHED_POINT_FLOW = Recipe(
  Likelihood(blur=0),
  (Stage(1, 2000, 2e-3), Stage(1, 2000, 2e-3)),
  16,
  optimizer="adam",
  weight_decay=0,
  warmup=0,
)
_PU_NET = Recipe(
  Upsampling(), (Stage(1, 10, 3e-3),), 32, weight_decay=0.01, narrowest_muon_kernel=16
)
_SMALL_MAMBA = {
  "num_patches": 32,
  "patch_width": 24,
  "width": 96,
  "depth": 3,
  "state_size": 4,
  "drop_path": 0.0,
}
_CLASSIFIER = _build_progressive_recipe(24, 14, 8)
_POINTMLP = _build_sgd_recipe(0.1, 5e-3, 2e-4, epochs=300)
_POINTMLP_ELITE = {
  "width": 32,
  "max_width": 256,
  "bottleneck_ratio": 4,
  "stage1_depth": 1,
  "stage2_depth": 1,
  "stage4_depth": 1,
}
_SMALL_POINTMLP = _POINTMLP_ELITE | {
  "stage3_depth": 1,
  "num_centers": 128,
  "k": 16,
  "skip_origin": 0,
  "dropout": 0.3,
}
_SMALL_CURVENET = {
  "width": 64,
  "max_width": 256,
  "embedding_width": 512,
  "depth": 1,
  "num_centers": 256,
  "k": 15,
  "curve_stages": 1,
  "num_curves": 32,
  "curve_length": 4,
  "dropout": 0.3,
}
_SMALL_POINTCONV = {
  "width": 32,
  "embedding_width": 256,
  "basis_size": 6,
  "num_centers": 128,
  "coordinate_features": 1,
  "dropout": 0.3,
}
_POINTCONV = Recipe(
  Classification(augmentations=("wide_isotropic", "point_dropout")),
  tuple(Stage(1, min(30, 400 - 30 * n), 0.01 * 0.7**n) for n in range(14)),
  32,
  optimizer="sgd",
  weight_decay=0,
  decay="constant",
  warmup=0,
)

# An entry is optional. Its first preset is the default, and that of bundled weights.
PRESETS: dict[str, dict[str, Preset]] = {
  "pointnet": {
    "quick": Preset(_POINTNET),
    "adversarial": Preset(_ADVERSARIAL),
    "published": Preset(_IF_DEFENSE),
    "both_transforms": Preset(
      _build_step_decay_recipe(24, 20, 0.7), {"transforms": 2, "dropout": 0.4}
    ),
  },
  "pointnet2": {
    "small": Preset(
      _build_progressive_recipe(12, 9, 7), {"width": 40, "num_centers": 128}
    ),
    "published": Preset(_build_step_decay_recipe(24, 20, 0.7)),
  },
  "pointnet2_msg": {
    "small": Preset(
      _build_progressive_recipe(14, 2, 2, 1e-3),
      {"width": 32, "num_centers": 128, "k": 16, "dropout": 0.3},
    ),
    "published": Preset(_build_step_decay_recipe(24, 20, 0.7)),
  },
  "dgcnn": {
    "quick": Preset(_DGCNN),
    "published": Preset(_build_sgd_recipe(0.1, 1e-3, 1e-4)),
  },
  "pct": {
    "small": Preset(
      _CLASSIFIER, {"width": 32, "num_centers": 128, "k": 16, "dropout": 0.3}
    ),
    "published": Preset(_build_sgd_recipe(0.01, 1e-4, 5e-4, "point_dropout")),
  },
  "point_transformer": {
    "small": Preset(
      _build_progressive_recipe(22, 5, 3),
      {"inner_width": 32, "depth": 3, "num_centers": 128},
    ),
    "published": Preset(_build_step_decay_recipe(16, 50, 0.3)),
  },
  "pointmlp": {
    "small": Preset(_build_progressive_recipe(20, 3, 2, 1e-3), _SMALL_POINTMLP),
    "published": Preset(_POINTMLP),
    "elite": Preset(_POINTMLP, _POINTMLP_ELITE),
  },
  "pointmamba": {
    "small": Preset(_build_progressive_recipe(24, 9, 5), _SMALL_MAMBA),
    "published": Preset(_build_mamba_recipe(3e-4, "scale_and_shift")),
    "scanobjectnn": Preset(
      _build_mamba_recipe(5e-4, "rotation"), {"num_patches": 128, "drop_path": 0.5}
    ),
  },
  "mamba3d": {
    "small": Preset(_build_progressive_recipe(20, 9, 5), _SMALL_MAMBA),
    "published": Preset(_build_mamba_recipe(5e-4, "scale_and_shift")),
    "scanobjectnn": Preset(_build_mamba_recipe(5e-4, "rotation"), {"drop_path": 0.1}),
  },
  "curvenet": {
    "small": Preset(_build_progressive_recipe(14, 2, 2, 1e-3), _SMALL_CURVENET),
    "published": Preset(_build_sgd_recipe(0.1, 1e-3, 1e-4, epochs=200)),
  },
  "pointconv": {
    "small": Preset(_build_progressive_recipe(14, 3, 3), _SMALL_POINTCONV),
    "published": Preset(_POINTCONV),
  },
  "point_mae": {"quick": Preset(_POINT_MAE)},
  "point_flow": {
    "small": Preset(_POINT_FLOW, {"encoder_width": 64, "width": 96, "tolerance": 0.0}),
    "published": Preset(_PUBLISHED_POINT_FLOW),
  },
  "latent_3d": {"quick": Preset(_LATENT_3D)},
  "pu_net": {"small": Preset(_PU_NET, {"width": 16, "k": 16, "residual": 1})},
}
# By `Network.kind`, for an architecture without presets.
_DEFAULT_RECIPES = {
  "classifier": _CLASSIFIER,
  "autoencoder": _LATENT_3D,
  "upsampler": _PU_NET,
}


def find_preset(architecture: str, name: str | None = None) -> tuple[str, Preset]:
  """Returns the name and the preset; by default, the architecture's first."""
  kind = registry.find_network_type(architecture).kind
  presets = PRESETS.get(architecture, {"default": Preset(_DEFAULT_RECIPES[kind])})
  name = next(iter(presets)) if name is None else name
  if name not in presets:
    raise errors.make_unknown_name_error(f"preset of {architecture}", name, presets)
  return name, presets[name]
