"""For each architecture, the PyTorch keys of its layers: see `_map_ARCHITECTURE_keys`.

A key map takes each pcjax layer to its name in the public PyTorch code. `a+b` is an
affine layer and its batch norm, and `|` separates the names in different repositories.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

KeyMap = dict[str, str]
ConfigAndKeys = tuple[dict[str, Any], KeyMap]


class Shapes(Protocol):
  """The queries that `state_dict.StateDict` answers."""

  def get_size(self, key: str, axis: int = 0) -> int: ...
  def count_blocks(self, prefix_pattern: str) -> int: ...
  def has_prefix(self, prefix: str) -> bool: ...


class Family(NamedTuple):
  """The PyTorch implementations of one architecture.

  Attributes:
    build_key_map: Returns the settings inferred from a state dict, and its key map.
    markers: Keys that identify the architecture; a state dict has at least one.
    assumed: The settings that cannot be inferred from the weights.
    input_keys: If the network may take normals, the names of its first kernel.
  """

  build_key_map: Callable[[Shapes], ConfigAndKeys]
  markers: tuple[str, ...]
  assumed: tuple[str, ...] = ()
  input_keys: tuple[str, ...] = ()


FAMILIES: dict[str, Family] = {}


def _register(*markers: str, **fields: tuple[str, ...]) -> Callable[..., Family]:
  """Adds the decorated `_map_ARCHITECTURE_keys` to `FAMILIES`."""
  return lambda function: FAMILIES.setdefault(
    function.__name__.removeprefix("_map_").removesuffix("_keys"),
    Family(function, markers, **fields),
  )


def _add_prefixes(target: str, source: str, keys: KeyMap) -> KeyMap:
  return {
    target + layer: source + names.replace("+", f"+{source}").replace("|", f"|{source}")
    for layer, names in keys.items()
  }


def _map_layers(
  target: str, affine: str, norm: str, count: int, first: int = 1
) -> KeyMap:
  """Maps consecutive layers. IF-Defense puts each and its norm in `nn.Sequential`."""
  return {
    f"{target}.{i - first}": f"{affine}{i}+{norm}{i}|{affine}{i}.0+{affine}{i}.1"
    for i in range(first, first + count)
  }


def _map_mlp(target: str, source: str, count: int = 2) -> KeyMap:
  return {f"{target}.layers.{i}": f"{source}.{2 * i}" for i in range(count)}


def _map_set_abstraction(target: str, source: str, count: int) -> KeyMap:
  return _map_layers(target, f"{source}.mlp_convs.", f"{source}.mlp_bns.", count, 0)


_GROUPING = ("num_centers", "k")
_FC_HEAD = {"head.first": "fc1+bn1", "head.second": "fc2+bn2", "head.out": "fc3"}
_SEQUENTIAL_HEAD = {"first": "0+1", "second": "4+5", "out": "8"}
_POINTNET_ENCODER = _map_layers("shared", "conv", "bn", 2)
_POINTNET_ENCODER["pooled"] = "conv3+bn3|conv3.0+conv3.1"
_TRANSFORM_NET = _POINTNET_ENCODER | {
  "head.0": "fc1+bn4|fc1.0+fc1.1",
  "head.1": "fc2+bn5|fc2.0+fc2.1",
  "out": "fc3",
}


@_register(
  "feat.stn.fc3.weight",
  "feat.stn.fc3.bias",
  "feature_model.conv5.weight",
  input_keys=("feat.conv1.weight", "feat.conv1.0.weight"),
)
def _map_pointnet_keys(state: Shapes) -> ConfigAndKeys:
  if state.has_prefix("feature_model."):
    keys = _map_layers("body.shared", "feature_model.conv", "feature_model.bn", 4)
    keys |= _map_layers("body.head", "linear", "bn", 2)
    keys |= {"body.pooled": "feature_model.conv5+feature_model.bn5"}
    config = {"num_classes": state.get_size("linear3.weight"), "transforms": 0}
    return config, keys | {"body.out": "linear3"}
  keys = _add_prefixes("transform.", "feat.stn.", _TRANSFORM_NET)
  keys |= _add_prefixes("feature_transform.", "feat.fstn.", _TRANSFORM_NET)
  keys |= _add_prefixes("body.", "feat.", _POINTNET_ENCODER)
  keys |= _map_layers("body.head", "fc", "bn", 2)
  transforms = 1 + state.has_prefix("feat.fstn.")
  config = {"num_classes": state.get_size("fc3.weight"), "transforms": transforms}
  return config, keys | {"body.out": "fc3"}


_POINTNET2_GLOBAL_LAYERS = _map_set_abstraction("shared", "sa3", 2) | _FC_HEAD
_POINTNET2_GLOBAL_LAYERS["pooled"] = "sa3.mlp_convs.2+sa3.mlp_bns.2"


@_register(
  "sa1.mlp_convs.0.weight",
  "sa2.mlp_convs.2.weight",
  assumed=_GROUPING,
  input_keys=("sa1.mlp_convs.0.weight",),
)
def _map_pointnet2_keys(state: Shapes) -> ConfigAndKeys:
  keys = _map_set_abstraction("fine.layers", "sa1", 3)
  keys |= _map_set_abstraction("coarse.layers", "sa2", 3) | _POINTNET2_GLOBAL_LAYERS
  width = state.get_size("sa1.mlp_convs.0.weight")
  return {"num_classes": state.get_size("fc3.weight"), "width": width}, keys


@_register(
  "sa1.conv_blocks.0.0.weight",
  "sa2.conv_blocks.2.2.weight",
  assumed=_GROUPING,
  input_keys=("sa1.conv_blocks.0.0.weight",),
)
def _map_pointnet2_msg_keys(state: Shapes) -> ConfigAndKeys:
  keys = dict(_POINTNET2_GLOBAL_LAYERS)
  for level, prefix in (("fine", "sa1"), ("coarse", "sa2")):
    for scale in range(3):
      affine, norm = f"{prefix}.conv_blocks.{scale}.", f"{prefix}.bn_blocks.{scale}."
      keys |= _map_layers(f"{level}.{scale}.layers", affine, norm, 3, first=0)
  width = state.get_size("sa1.conv_blocks.1.0.weight")
  return {"num_classes": state.get_size("fc3.weight"), "width": width}, keys


@_register(
  "local_grouper_list.0.affine_alpha",
  "pre_blocks_list.0.transfer.net.0.weight",
  assumed=("num_centers", "k", "skip_origin"),
)
def _map_pointmlp_keys(state: Shapes) -> ConfigAndKeys:
  hidden_width = state.get_size("pre_blocks_list.0.operation.0.net1.0.weight")
  first_width = state.get_size("pre_blocks_list.0.transfer.net.0.weight")
  config = {
    "num_classes": state.get_size("classifier.8.weight"),
    "width": state.get_size("embedding.net.0.weight"),
    "max_width": state.get_size("classifier.0.weight", 1),
    "bottleneck_ratio": max(1, first_width // max(1, hidden_width)),
    "head_width": state.get_size("classifier.0.weight"),
  }
  block = {"first": "net1.0+net1.1", "second": "net2.0+net2.1"}
  keys = {"embed": "embedding.net.0+embedding.net.1"}
  keys |= _add_prefixes("head.", "classifier.", _SEQUENTIAL_HEAD)
  for i in range(4):
    pre, post = f"pre_blocks_list.{i}.", f"pos_blocks_list.{i}."
    depth = max(1, state.count_blocks(pre + "operation.{}."))
    config[f"stage{i + 1}_depth"] = depth
    keys |= {
      f"stages.{i}.affine_scale": f"local_grouper_list.{i}.affine_alpha",
      f"stages.{i}.affine_bias": f"local_grouper_list.{i}.affine_beta",
      f"stages.{i}.transfer": f"{pre}transfer.net.0+{pre}transfer.net.1",
    }
    for j in range(depth):
      for name, prefix in (("pre_blocks", pre), ("post_blocks", post)):
        target, source = f"stages.{i}.{name}.{j}.", f"{prefix}operation.{j}."
        keys |= _add_prefixes(target, source, block)
  return config, keys


@_register("conv4.0.weight", "conv5.0.weight", assumed=("k",))
def _map_dgcnn_keys(state: Shapes) -> ConfigAndKeys:
  format_conv = "conv{0}.0+bn{0}|conv{0}.0+conv{0}.1".format
  keys = {f"edges.{i}": format_conv(i + 1) for i in range(4)} | {
    "embed": format_conv(5),
    "head.0": "linear1+bn6|linear1.0+linear1.1",
    "head.1": "linear2+bn7|linear2.0+linear2.1",
    "out": "linear3",
  }
  return {"num_classes": state.get_size("linear3.weight")}, keys


@_register("pt_last.sa1.q_conv.weight", "pt_last.sa1.v_conv.weight", assumed=_GROUPING)
def _map_pct_keys(state: Shapes) -> ConfigAndKeys:
  keys = {
    "fuse": "conv_fuse.0+conv_fuse.1",
    "head.first": "linear1+bn6",
    "head.second": "linear2+bn7",
    "head.out": "linear3",
  }
  for target, source in (
    ("lift", ""),
    ("fine.layers", "gather_local_0."),
    ("coarse.layers", "gather_local_1."),
    ("embed", "pt_last."),
  ):
    keys |= _map_layers(target, f"{source}conv", f"{source}bn", 2)
  attention = {
    "query": "q_conv|k_conv",
    "value": "v_conv",
    "offset": "trans_conv+after_norm",
  }
  for i in range(4):
    keys |= _add_prefixes(f"attention.{i}.", f"pt_last.sa{i + 1}.", attention)
  width = state.get_size("conv1.weight")
  return {"num_classes": state.get_size("linear3.weight"), "width": width}, keys


@_register(
  "backbone.transformer1.w_qs.weight",
  "backbone.transformer1.w_vs.weight",
  assumed=_GROUPING,
  input_keys=("backbone.fc1.0.weight",),
)
def _map_point_transformer_keys(state: Shapes) -> ConfigAndKeys:
  depth = state.count_blocks("backbone.transformers.{}.")
  block = {"up": "fc1", "query": "w_qs", "key": "w_ks", "value": "w_vs", "down": "fc2"}
  block |= _map_mlp("position", "fc_delta") | _map_mlp("weigh", "fc_gamma")
  keys = _map_mlp("lift", "backbone.fc1") | _map_mlp("head", "fc2", 3)
  keys |= _add_prefixes("blocks.0.", "backbone.transformer1.", block)
  for i in range(depth):
    keys |= _add_prefixes(f"blocks.{i + 1}.", f"backbone.transformers.{i}.", block)
    pool = f"backbone.transition_downs.{i}.sa"
    keys |= _map_set_abstraction(f"pools.{i}.layers", pool, 2)
  return {
    "num_classes": state.get_size("fc2.4.weight"),
    "width": state.get_size("backbone.fc1.0.weight"),
    "inner_width": state.get_size("backbone.transformer1.fc1.weight"),
    "depth": depth,
  }, keys


def _map_scan(suffix: str) -> KeyMap:
  return {
    "taps": f"conv1d{suffix}.weight",
    "taps_bias": f"conv1d{suffix}.bias",
    "select": f"x_proj{suffix}",
    "step": f"dt_proj{suffix}",
    "log_rates": f"A{suffix}_log",
    "skip": f"D{suffix}",
  }


def _map_mamba_layers(state: Shapes, blocks: str, block: KeyMap) -> ConfigAndKeys:
  """Maps the layers common to both Mamba networks, and `block` under `blocks`."""
  encoder = {
    "lift": "first_conv.0+first_conv.1",
    "local": "first_conv.3",
    "mix": "second_conv.0+second_conv.1",
    "token": "second_conv.3",
  }
  keys = _add_prefixes("tokenizer.encoder.", "encoder.", encoder)
  keys |= _map_mlp("tokenizer.position", "pos_embed")
  keys |= _add_prefixes("head.", "cls_head_finetune.", _SEQUENTIAL_HEAD)
  block = block | {"up": "mixer.in_proj", "down": "mixer.out_proj"}
  block |= _add_prefixes("scan.", "mixer.", _map_scan(""))
  depth = state.count_blocks(blocks + ".{}.")
  for i in range(depth):
    keys |= _add_prefixes(f"blocks.{i}.", f"{blocks}.{i}.", block)
  return {
    "num_classes": state.get_size("cls_head_finetune.8.weight"),
    "patch_width": state.get_size("encoder.first_conv.0.weight"),
    "width": state.get_size("encoder.second_conv.3.weight"),
    "state_size": state.get_size(f"{blocks}.0.mixer.A_log", 1),
    "depth": depth,
  }, keys


@_register(
  "blocks.layers.0.mixer.A_log",
  "OrderScale_gamma_1",
  assumed=("num_patches", "patch_size"),
)
def _map_pointmamba_keys(state: Shapes) -> ConfigAndKeys:
  config, keys = _map_mamba_layers(state, "blocks.layers", {"norm": "norm"})
  for i in range(2):
    keys[f"orders.{i}.scale"] = f"OrderScale_gamma_{i + 1}"
    keys[f"orders.{i}.bias"] = f"OrderScale_beta_{i + 1}"
  return config, keys | {"norm": "blocks.norm_f"}


@_register(
  "blocks.blocks.0.mixer.A_b_log",
  "blocks.blocks.0.lfa.lga.affine_alpha_feat",
  assumed=("num_patches", "patch_size", "k"),
)
def _map_mamba3d_keys(state: Shapes) -> ConfigAndKeys:
  block = _add_prefixes("flipped_scan.", "mixer.", _map_scan("_b")) | {
    "local_norm": "norm1",
    "local.scale": "lfa.lga.affine_alpha_feat",
    "local.bias": "lfa.lga.affine_beta_feat",
    "local.norm": "lfa.pre_norm_ft",
    "local.down": "lfa.mlp.share_mlp",
    "norm": "norm2",
  }
  config, keys = _map_mamba_layers(state, "blocks.blocks", block)
  class_keys = {"class_token": "cls_token", "class_position": "cls_pos", "norm": "norm"}
  return config, keys | class_keys


_CURVENET_BLOCK_LAYERS = {
  "grouping.gate": "{0}.curvegrouping.att",
  "grouping.policy": "{0}.curvegrouping.walk.agent_mlp.0"
  "+{0}.curvegrouping.walk.agent_mlp.1",
  "grouping.momentum": "{0}.curvegrouping.walk.momentum_mlp.0"
  "+{0}.curvegrouping.walk.momentum_mlp.1",
  "aggregation.score": "{0}.curveaggregation.line_conv_att",
  "aggregation.query": "{0}.curveaggregation.convc",
  "aggregation.keys.0": "{0}.curveaggregation.conva",
  "aggregation.keys.1": "{0}.curveaggregation.convb",
  "aggregation.values.0": "{0}.curveaggregation.convn",
  "aggregation.values.1": "{0}.curveaggregation.convl",
  "aggregation.out": "{0}.curveaggregation.convd.0+{0}.curveaggregation.convd.1",
  "down": "{0}.conv1.0+{0}.conv1.1",
  "position": "{0}.lpfa.xyz2feature.0+{0}.lpfa.xyz2feature.1",
  "edge": "{0}.lpfa.mlp.0.0+{0}.lpfa.mlp.0.1",
  "up": "{0}.conv2.0+{0}.conv2.1",
  "shortcut": "{0}.shortcut.0+{0}.shortcut.1",
}


@_register(
  "cic11.conv1.0.weight",
  "cic41.conv1.0.weight",
  assumed=("num_centers", "k", "num_curves", "curve_length"),
)
def _map_curvenet_keys(state: Shapes) -> ConfigAndKeys:
  depth = 1
  while state.has_prefix(f"cic1{depth + 1}."):
    depth += 1
  config = {
    "num_classes": state.get_size("conv2.weight"),
    "width": state.get_size("lpfa.mlp.0.0.weight"),
    "max_width": state.get_size("conv0.0.weight", 1),
    "embedding_width": state.get_size("conv0.0.weight"),
    "depth": depth,
  }
  if not state.has_prefix("cic21.curvegrouping."):  # The public code's `long` setting.
    config |= {"curve_stages": 1, "num_curves": 10, "curve_length": 30}
  keys = {
    f"stages.{stage}.{block}.{layer}": pattern.format(f"cic{stage + 1}{block + 1}")
    for stage in range(4)
    for block in range(depth)
    for layer, pattern in _CURVENET_BLOCK_LAYERS.items()
  }
  return config, keys | {
    "stem": "lpfa.mlp.0.0+lpfa.mlp.0.1",
    "embed": "conv0.0+conv0.1",
    "hidden": "conv1+bn1",
    "out": "conv2",
  }


# PointConv also has the markers of PointNet++. The later entry takes precedence.
@_register(
  "sa1.weightnet.mlp_convs.0.weight",
  "sa2.weightnet.mlp_convs.0.weight",
  assumed=("num_centers", "k", "coordinate_features"),
  input_keys=("sa1.mlp_convs.0.weight",),
)
def _map_pointconv_keys(state: Shapes) -> ConfigAndKeys:
  keys = dict(_FC_HEAD)
  stacks = {"layers": "", "basis": "weightnet.", "density": "densitynet."}
  for level, prefix in (("fine", "sa1."), ("coarse", "sa2."), ("embed", "sa3.")):
    keys[f"{level}.out"] = f"{prefix}linear+{prefix}bn_linear"
    keys |= {
      f"{level}.{stack}.{i}": f"{prefix}{net}mlp_convs.{i}+{prefix}{net}mlp_bns.{i}"
      for stack, net in stacks.items()
      for i in range(3)
    }
  return {
    "num_classes": state.get_size("fc3.weight"),
    "width": state.get_size("sa1.mlp_convs.0.weight"),
    "embedding_width": state.get_size("sa3.linear.weight"),
    "basis_size": state.get_size("sa1.weightnet.mlp_convs.2.weight"),
  }, keys


@_register("encoder.conv_layers.4.0.weight", "decoder.fc_layers.2.weight")
def _map_latent_3d_keys(state: Shapes) -> ConfigAndKeys:
  format_conv = "encoder.conv_layers.{0}.0+encoder.conv_layers.{0}.1".format
  keys = {f"shared.{i}": format_conv(i) for i in range(4)}
  keys["pooled"] = format_conv(4)
  keys |= {f"decoder.layers.{i}": f"decoder.fc_layers.{i}" for i in range(3)}
  return {
    "num_points": state.get_size("decoder.fc_layers.2.weight") // 3,
    "latent_size": state.get_size("encoder.conv_layers.4.0.weight"),
  }, keys


@_register(
  "FC_Modules.0.layer0.conv.weight", "pcd_layer.1.layer0.conv.weight", assumed=("k",)
)
def _map_pu_net_keys(state: Shapes) -> ConfigAndKeys:
  def map_convs(target: str, source: str, count: int) -> KeyMap:
    return {f"{target}.{i}": f"{source}.layer{i}.conv" for i in range(count)}

  keys = {f"carries.{i}": f"FP_Modules.{i}.mlp.layer0.conv" for i in range(3)}
  keys |= {f"out.layers.{i}": f"pcd_layer.{i}.layer0.conv" for i in range(2)}
  for i in range(4):
    keys |= map_convs(f"levels.{i}.layers", f"SA_modules.{i}.mlps.0", 3)
    keys |= map_convs(f"branches.{i}", f"FC_Modules.{i}", 2)
  return {"width": state.get_size("SA_modules.0.mlps.0.layer0.conv.weight")}, keys
