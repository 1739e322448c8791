"""`import_torch` and the `import` command."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import pcjax
from pcjax import InputError
from tests.support import toys

CLOUD = toys.make_clouds(1)[0]
LEARNING3D = "checkpoints/learning3d_pointnet_mn40/best_model.t7"


@pytest.fixture(scope="module")
def state(golden):
  return golden("pointnet_ifdefense")[0]


@pytest.fixture(scope="module")
def logits(state):
  return pcjax.import_torch(state)(CLOUD)


def add_prefix(prefix, state):
  return {prefix + key: value for key, value in state.items()}


@pytest.mark.slow
def test_public_checkpoint_has_its_pytorch_accuracy(shared, run_cli):
  output = run_cli(f"import --checkpoint={shared / LEARNING3D} --out=imported")
  assert "pointnet (num_classes=40, transforms=0, normals=0)" in output
  assert "up_axis = y (assumed)" in output
  prediction_output = run_cli(
    f"predict --model=imported --data={shared}/data/modelnet40"
  )
  assert "Accuracy: 86.3%" in prediction_output


@pytest.mark.parametrize(
  "wrap",
  [
    lambda s: add_prefix("module.", s),
    lambda s: add_prefix("_orig_mod.module.", s),
    lambda s: {k.replace("feat.", "feat.module."): v for k, v in s.items()},
    lambda s: {"model_state_dict": s, "instance_acc": np.float64(0.9), "epoch": 3},
    lambda s: {"base_model": add_prefix("module.", s), "optimizer": {0: {"m": CLOUD}}},
    lambda s: {"state_dict": add_prefix("model.", s)},
    lambda s: {"run": {"net": s}},
  ],
)
def test_prefixes_and_wrappers_need_no_option(state, logits, wrap):
  np.testing.assert_array_equal(pcjax.import_torch(wrap(state))(CLOUD), logits)


def test_prefix_selects_one_of_several_networks(state, logits):
  checkpoint = {"model": state, "ema": state | {"fc3.bias": state["fc3.bias"] + 1}}
  with pytest.raises(InputError, match="Give a prefix: 'ema', 'model'"):
    pcjax.import_torch(checkpoint)
  selected = pcjax.import_torch(checkpoint, prefix="ema")
  np.testing.assert_allclose(selected(CLOUD), logits + 1, atol=1e-5)


def test_the_class_count_is_inferred(state, logits):
  head = {key: state[key][:15] for key in ("fc3.weight", "fc3.bias")}
  model = pcjax.import_torch(state | head)
  np.testing.assert_allclose(model(CLOUD), logits[:15], atol=1e-5)
  assert model.class_names is None


def test_missing_tensor_is_rejected(state):
  required_keys = [key for key in state if not key.endswith("num_batches_tracked")]
  for key in required_keys[::7]:
    with pytest.raises(InputError, match="lacks"):
      pcjax.import_torch({k: v for k, v in state.items() if k != key})


@pytest.mark.parametrize(
  ("change", "options", "message"),
  [
    (
      {"feat.conv1.0.weight": np.ones((64, 4, 1))},
      {},
      r"feat.conv1.0.weight has shape \[64, 4, 1\], .* needs \[64, 3\].*wrap_torch",
    ),
    ({"fc2.bias": np.ones(128)}, {}, r"fc2.bias has shape \[128\], .* \[256\]"),
    ({"fc3.bias": np.full(40, np.nan)}, {}, "fc3.bias has values that are not finite"),
    ({"fc4.weight": np.ones((40, 40))}, {}, "no layer for fc4.weight"),
    ({}, {"k": 20}, "Unknown pointnet option 'k'"),
    ({}, {"class_names": ["a", "b"]}, "2 class names for 40 logits"),
    ({}, {"class_names": ["a"] * 40}, "Two classes are named 'a'"),
    ({}, {"num_points": 5}, "num_points must be from 32"),
    ({}, {"up_axis": "w"}, "Unknown up axis"),
    ({}, {"normalization": "cube"}, "Unknown normalization"),
  ],
)
def test_invalid_tensor_or_option_is_rejected(
  state, tmp_path, change, options, message
):
  with pytest.raises(InputError, match=message):
    pcjax.import_torch(state | change, tmp_path / "out", **options)
  assert not (tmp_path / "out").exists()


def test_unknown_architecture_error_suggests_wrap_torch():
  with pytest.raises(InputError, match=r"none of pointnet.*wrap_torch"):
    pcjax.import_torch({"stem.0.weight": np.ones((8, 3), np.float32)})


def test_options_are_printed_stored_and_applied(golden, run_cli, tmp_path):
  state = golden("dgcnn")[0]
  safetensors.numpy.save_file(state, tmp_path / "dgcnn.safetensors")
  names = [f"part {index}" for index in range(40)]
  (tmp_path / "names.txt").write_text("\r\n".join(names), "utf-8-sig")
  command = "import --checkpoint=dgcnn.safetensors --out=imported"
  assert "k = 20 (assumed)" in run_cli(command)
  assert "not empty" in run_cli(command, 2)
  assert "k = 5 (given)" in run_cli(
    f"{command} --overwrite --options=k=5 --up=z --num_points=64 "
    "--class_names=names.txt --normalization=none"
  )
  model = pcjax.load_model(tmp_path / "imported")
  assert (model.num_points, model.up_axis, model.normalization) == (64, "z", "none")
  assert model.class_names == tuple(names)
  z_up = pcjax.import_torch(state, k=5)(CLOUD[:, [0, 2, 1]])
  # The two compiled programs round differently, and the logits reach 8.
  np.testing.assert_allclose(model(CLOUD), z_up, atol=5e-5)
  assert json.loads((tmp_path / "imported/record.json").read_text())["assumed"] == []


@pytest.mark.slow
def test_import_reports_on_stderr_and_does_not_load_pytorch(shared):
  program = "import pcjax, sys; pcjax.import_torch(sys.argv[1]); print(*sys.modules)"
  command = [sys.executable, "-c", program, shared / LEARNING3D]
  process = subprocess.run(command, capture_output=True, text=True, check=True)
  assert "torch" not in process.stdout.split()
  assert "up_axis = y (assumed)" in process.stderr


@pytest.mark.parametrize(
  ("verbose", "level"), [(True, logging.WARNING), (False, logging.INFO)]
)
def test_description_is_logged(state, caplog, capsys, verbose, level):
  with caplog.at_level(logging.INFO, "pcjax"):
    pcjax.import_torch(state, verbose=verbose)
  [record] = [r for r in caplog.records if r.name.startswith("pcjax")]
  assert record.levelno == level
  assert "up_axis = y (assumed)" in record.getMessage()
  assert not capsys.readouterr().out
