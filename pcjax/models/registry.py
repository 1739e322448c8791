"""The architectures, by name."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from pcjax import errors
from pcjax.models.network import Network

# One line per network: its module in `architectures`, and its class.
_CLASS_PATHS = (
  "pointnet:PointNet",
  "pointnet2:PointNet2",
  "pointnet2_msg:PointNet2MSG",
  "dgcnn:DGCNN",
  "pct:PCT",
  "point_transformer:PointTransformer",
  "pointmlp:PointMLP",
  "pointmamba:PointMamba",
  "mamba3d:Mamba3D",
  "curvenet:CurveNet",
  "pointconv:PointConv",
  "point_mae:PointMAE",
  "point_flow:PointFlow",
  "latent_3d:Latent3D",
  "pu_net:PUNet",
)
_CLASSES = [
  pkgutil.resolve_name(f"pcjax.models.architectures.{p}") for p in _CLASS_PATHS
]
ARCHITECTURES: dict[str, type[Network]] = {cls.architecture: cls for cls in _CLASSES}
CLASSIFIERS = {
  name: cls for name, cls in ARCHITECTURES.items() if cls.kind == "classifier"
}


def find_network_type(architecture: str) -> type[Network]:
  """Returns the class that is registered as `architecture`."""
  if architecture not in ARCHITECTURES:
    raise errors.make_unknown_name_error("architecture", architecture, ARCHITECTURES)
  return ARCHITECTURES[architecture]


def build_network(
  architecture: str, config: Mapping[str, Any], seed: int = 0
) -> Network:
  """Returns a network with random weights."""
  network_type = find_network_type(architecture)
  names = {field.name for field in dataclasses.fields(network_type.get_settings_type())}
  for name in config.keys() - names:
    raise errors.make_unknown_name_error(f"setting of {architecture}", name, names)
  with jax.enable_x64(False):  # Weights are float32 under any JAX setting.
    return network_type(**config, rngs=nnx.Rngs(seed))
