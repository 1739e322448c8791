"""The registry, and the networks' settings."""

import json

import numpy as np
import pytest
from flax import nnx

from pcjax import InputError
from pcjax.models import registry
from pcjax.training.presets import PRESETS
from tests.support.network_references import (
  build_abstract_network,
  count_parameters,
)


@pytest.mark.parametrize(
  ("architecture", "config", "expected"),
  [
    ("pointnet", {"transforms": 0}, 819_624),
    ("pointnet", {}, 1_614_129),
    ("pointnet", {"transforms": 2}, 3_471_473),
    ("pointnet2", {}, 1_475_688),
    ("pointnet2_msg", {}, 1_747_368),
    ("dgcnn", {}, 1_809_576),
    ("pct", {}, 2_876_136),
    ("point_transformer", {}, 9_584_040),
    ("pointmlp", {}, 13_238_504),
    ("pointmlp", PRESETS["pointmlp"]["elite"].config, 716_232),
    ("pointmamba", {}, 12_297_768),
    ("mamba3d", {}, 16_934_184),
    ("curvenet", {}, 2_140_672),
    ("pointconv", {}, 19_569_465),
  ],
)
def test_published_parameter_counts(architecture, config, expected):
  assert count_parameters(build_abstract_network(architecture, config)) == expected


@pytest.mark.parametrize("architecture", ["curvenet", "pointconv"])
def test_small_preset_is_within_its_parameter_limit(architecture):
  network = build_abstract_network(architecture, PRESETS[architecture]["small"].config)
  assert count_parameters(network) <= 800_000


def test_config_is_plain_data_that_rebuilds_the_network():
  network_type = registry.ARCHITECTURES["pointnet"]
  network = nnx.eval_shape(
    lambda: network_type(np.int64(5), transforms=0, rngs=nnx.Rngs(0))
  )
  expected = '{"num_classes": 5, "transforms": 0, "dropout": 0.3, "normals": 0}'
  assert json.dumps(network.config) == expected
  rebuilt = nnx.eval_shape(lambda: type(network)(**network.config, rngs=nnx.Rngs(0)))
  assert nnx.graphdef(rebuilt) == nnx.graphdef(network)


@pytest.mark.parametrize(
  ("architecture", "config", "message"),
  [
    ("resnet", {}, "architecture 'resnet'"),
    ("dgcnn", {"width": 8}, "setting of dgcnn 'width'"),
    ("dgcnn", {"k": 0}, "k must be an integer from 1 .* not 0"),
    ("dgcnn", {"k": 2.0}, "k must be an integer from 1 .* not 2.0"),
    ("pointnet", {"dropout": 1}, "dropout must be a number from 0 to below 1, not 1"),
    ("pointnet", {"transforms": True}, "transforms must be 0, 1 or 2, not True"),
    ("pu_net", {"residual": 2}, "residual must be 0 or 1, not 2"),
    ("pointnet2_msg", {"num_centers": 15}, "num_centers .* at least 16, not 15"),
    ("pointnet2_msg", {"k": 1}, "k .* at least 2, not 1"),
    ("pct", {"num_centers": 31}, "num_centers .* at least 32, not 31"),
    ("point_transformer", {"num_centers": 63}, "num_centers=63 is too few for depth=4"),
    ("pointmlp", {"num_centers": 95}, "num_centers .* at least 96, not 95"),
    ("pointmlp", {"width": 1, "bottleneck_ratio": 4}, "width .* at least 2, not 1"),
    ("curvenet", {"num_centers": 99}, "num_centers .* at least 100, not 99"),
    ("curvenet", {"k": 1024}, "num_centers .* at least 1025, not 1024"),
    ("curvenet", {"width": 3}, "width .* at least 4, not 3"),
    ("curvenet", {"curve_stages": 3}, "curve_stages must be 1 or 2, not 3"),
    ("pointconv", {"num_centers": 7}, "num_centers .* at least 8, not 7"),
    ("point_mae", {"num_centers": 5}, "num_centers=5 must divide 1024"),
    ("point_mae", {"width": 50}, "width=50 must be a multiple of 48"),
  ],
)
def test_invalid_settings_are_rejected(architecture, config, message):
  with pytest.raises(InputError, match=message):
    registry.build_network(architecture, config)
