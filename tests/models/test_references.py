"""Agreement with the public PyTorch networks.

The stored references are from these repositories:
- tiangexiang/CurveNet 0d2f62562e90, with the start points in CUDA's order.
  `curvenet_resampled` has 900 points, so its first block pads and pools the cloud.
- DylanWusee/pointconv_pytorch 4a01ee9e1742. `pointconv` has no input features; in
  `pointconv_features` they are the coordinates.
- yanx27/Pointnet_Pointnet2_pytorch eb64fe0b4c24, ma-xu/pointMLP-pytorch 1ab7f04e88d2
  and a772316182/pwavep b20ce021bf1f. Their cloud has a point near the origin, which
  only ma-xu's farthest-point sampling skips.
- The `_normals` references are from yanx27, DylanWusee and qq456cvb/Point-Transformers
  5f6ef586b24e, with the group sizes in `NORMALS_SETTINGS`. PointConv is narrower and
  Point Transformer shallower than published. Their `points` are [N, 6].
"""

import dataclasses

import jax
import numpy as np
import pytest

import pcjax
from pcjax.models import registry
from pcjax.models.pytorch.key_maps import FAMILIES
from pcjax.models.pytorch.state_dict import StateDict
from pcjax.training.presets import PRESETS
from tests.support.network_references import (
  assert_matches_reference,
  import_in_float64,
  load_reference,
)

pytestmark = pytest.mark.usefixtures("quick_compile")

SHARED_NAMES = [
  "pointnet_ifdefense",
  "pointnet",
  "pointnet2_ssg",
  "dgcnn",
  "pct",
  "point_transformer",
  "pointmamba",
  "mamba3d",
]
STORED_NAMES = ["pointnet2_msg", "pointmlp", "pointmlp_elite", "curvenet", "pointconv"]
SETTINGS = {
  "pointmlp_elite": {"skip_origin": 0},
  "pointconv_features": {"coordinate_features": 1},
}
NORMALS_SETTINGS = {
  "pointnet_normals": {},
  "pointnet2_ssg_normals": {"num_centers": 64, "k": 8},
  "pointnet2_msg_normals": {"num_centers": 64, "k": 8},
  "pointconv_normals": {"num_centers": 64, "k": 8},
  "point_transformer_normals": {"num_centers": 64},
}
ELITE_CHECKPOINT = "checkpoints/pwavep_pointmlp_elite_mn40/modelnet40_pointmlpelite.pth"


@pytest.fixture
def reference(request, name):
  """The state dict of the reference `name`, and its outputs."""
  load = request.getfixturevalue("golden") if name in SHARED_NAMES else load_reference
  return load(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARED_NAMES + STORED_NAMES)
def test_unfolded_network_matches_pytorch_in_float64(name, reference):
  tensors, outputs = reference
  with jax.enable_x64():
    apply_fn = import_in_float64(tensors, **SETTINGS.get(name, {}))
    assert_matches_reference(apply_fn, outputs, 1e-9, 1e-6, np.float64)


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMALS_SETTINGS)
def test_network_with_normals_matches_pytorch_in_float64(name, reference):
  tensors, outputs = reference
  points = np.float64(outputs["points"][0])
  with jax.enable_x64():
    apply_fn = import_in_float64(tensors, **NORMALS_SETTINGS[name])
    logits = jax.jit(lambda function: function(points, None))(apply_fn)
  np.testing.assert_allclose(logits, outputs["logits"][0], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
  "name",
  [
    SHARED_NAMES[0],
    *(pytest.param(name, marks=pytest.mark.slow) for name in SHARED_NAMES[1:]),
  ],
)
def test_imported_model_matches_pytorch_in_float32(reference):
  tensors, outputs = reference
  assert_matches_reference(pcjax.import_torch(tensors).exact, outputs, 1e-4, 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
  ("name", "gradient_tolerance"),
  [
    ("pointnet_ifdefense", 0.5),
    ("dgcnn", 0.5),
    ("curvenet_resampled", 0.3),
    ("pointconv_features", 0.3),
  ],
)
def test_default_search_form_is_close_to_pytorch(name, reference, gradient_tolerance):
  tensors, outputs = reference
  model = pcjax.import_torch(tensors, **SETTINGS.get(name, {}))
  # At full size, bfloat16 resolves many near-ties differently. `test_classifiers`
  # has the tight bounds.
  assert_matches_reference(model.fast, outputs, 2e-2, gradient_tolerance)


@pytest.mark.parametrize("name", STORED_NAMES)
def test_import_infers_the_settings_of_the_preset(name, reference):
  architecture = name.removesuffix("_elite")
  preset = PRESETS[architecture]["published" if name == architecture else "elite"]
  expected = registry.ARCHITECTURES[architecture].get_settings_type()(**preset.config)
  state = StateDict(reference[0], None)
  assert state.architecture == architecture
  inferred = FAMILIES[architecture].build_key_map(state)[0]
  assert inferred.items() <= dataclasses.asdict(expected).items()


def test_import_infers_the_long_curve_setting():
  tensors = {
    key: tensor
    for key, tensor in load_reference("curvenet")[0].items()
    if not key.startswith(("cic21.curve", "cic22.curve"))
  }
  config = FAMILIES["curvenet"].build_key_map(StateDict(tensors, None))[0]
  expected = {"curve_stages": 1, "num_curves": 10, "curve_length": 30}
  assert expected.items() <= config.items()


def test_pointconv_features_are_normals_unless_declared_as_coordinates():
  state = StateDict(load_reference("pointconv_features")[0], None)
  assert state.infer_config({})[0]["normals"] == 1
  assert "normals" not in state.infer_config({"coordinate_features": 1})[0]


@pytest.mark.slow
def test_public_elite_checkpoint_classifies_fifty_clouds_correctly(shared):
  model = pcjax.import_torch(shared / ELITE_CHECKPOINT, skip_origin=0)
  data = pcjax.load_dataset(shared / "data/modelnet40_uniform", "test")
  np.testing.assert_array_equal(model(data.clouds[:50]).argmax(-1), data.labels[:50])
