"""`load_onnx` and `--model=FILE.onnx`."""

import sys

import numpy as np
import pytest

import pcjax
from pcjax import InputError
from pcjax.workflows import fingerprints
from tests.support import toys
from tests.support.toys import POINTS

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

CLOUDS = toys.make_clouds(5)
WEIGHTS = np.random.default_rng(0).normal(size=(3, 4))
EXPECTED = CLOUDS.max(1) @ WEIGHTS


def write_model(file, shape, dtype="f4", head="Identity", weights=WEIGHTS, **options):
  """Writes `head(max over points @ weights)`."""
  helper = onnx.helper
  element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
  point_axis = 2 if shape[1] == 3 else 1
  head_options = {"axis": 1, "keepdims": 0} if head == "ArgMax" else {}
  nodes = [
    helper.make_node("ReduceMax", ["x"], ["pooled"], axes=[point_axis], keepdims=0),
    helper.make_node("MatMul", ["pooled", "weights"], ["product"]),
    helper.make_node(head, ["product"], ["y"], **head_options),
  ]
  graph = helper.make_graph(
    nodes,
    "classifier",
    [helper.make_tensor_value_info("x", element_type, shape)],
    [helper.make_empty_tensor_value_info("y")],
    [onnx.numpy_helper.from_array(weights.astype(dtype), "weights")],
  )
  opsets = [helper.make_opsetid("", 17)]
  onnx.save(
    helper.make_model(graph, opset_imports=opsets, ir_version=8), file, **options
  )
  return file


@pytest.mark.parametrize(
  ("shape", "dtype", "num_points"),
  [
    (["b", "n", 3], "f4", 1024),
    ([None, 3, None], "f8", 1024),
    ([1, 3, POINTS], "f2", POINTS),
    ([4, POINTS, 3], "f4", POINTS),
  ],
)
def test_input_shapes_and_dtypes_are_detected(tmp_path, shape, dtype, num_points):
  model = pcjax.load_model(write_model(tmp_path / "net.ONNX", shape, dtype))
  assert (model.access, model.num_points) == ("scores", num_points)
  np.testing.assert_allclose(model(CLOUDS), EXPECTED, atol=5e-3)


def test_probabilities_and_labels(tmp_path):
  file = write_model(tmp_path / "net.onnx", ["b", "n", 3], head="Softmax")
  actual = pcjax.load_onnx(file)(CLOUDS)
  np.testing.assert_allclose(np.diff(actual), np.diff(EXPECTED), atol=1e-5)
  model = pcjax.load_onnx(
    write_model(file, ["b", "n", 3], head="ArgMax"), num_classes=4
  )
  assert model.access == "labels"
  np.testing.assert_array_equal(model(CLOUDS), np.eye(4)[EXPECTED.argmax(-1)])


def test_fingerprint_covers_external_weights(tmp_path):
  def compute_fingerprint(name, weights):
    (directory := tmp_path / name).mkdir()
    options = {
      "save_as_external_data": True,
      "location": "net.bin",
      "size_threshold": 0,
    }
    file = write_model(directory / "net.onnx", [1, 3, 64], weights=weights, **options)
    return fingerprints.build_model_fingerprint(pcjax.load_onnx(file), POINTS, "model")

  reference = compute_fingerprint("original", WEIGHTS)
  assert compute_fingerprint("moved", WEIGHTS) == reference
  assert compute_fingerprint("retrained", WEIGHTS + 1e-6) != reference


def test_invalid_files_are_rejected(tmp_path, monkeypatch):
  (tmp_path / "text.onnx").write_text("version https://git-lfs")
  fixed = write_model(tmp_path / "fixed.onnx", [1, 3, POINTS])
  for file, message in (
    (tmp_path / "missing.onnx", r"Cannot read .*missing\.onnx"),
    (tmp_path / "text.onnx", r"Cannot read .*text\.onnx"),
    (write_model(tmp_path / "int.onnx", [1, 3, 64], "i4"), "one floating-point input"),
  ):
    with pytest.raises(InputError, match=message):
      pcjax.load_model(file)
  with pytest.raises(InputError, match=r"fails on a batch of shape \[1, 3, 32\]"):
    pcjax.load_onnx(fixed)(CLOUDS[0, :32])
  monkeypatch.setitem(sys.modules, "onnxruntime", None)
  with pytest.raises(InputError, match=r"pcjax\[onnx\]"):
    pcjax.load_onnx(fixed)


def test_command_line_attacks_a_file(run_cli, tmp_path):
  write_model(tmp_path / "net.onnx", ["b", 3, POINTS])
  run_cli("attack --attack=rand_occ --model=net.onnx --limit=2 --out=run")
  results = pcjax.load_results(tmp_path / "run")
  expected = (results.adversarial.max(1) @ WEIGHTS).argmax(-1)
  np.testing.assert_array_equal(results.prediction, expected)
  assert results.summary["model"] == "ONNX model net.onnx"
