"""Installation into a new environment, without a compiler, then offline use."""

import json
import shutil

import pytest

from tests.support.subprocesses import ROOT, run_program, run_python

pytestmark = pytest.mark.slow
OFFLINE_SITECUSTOMIZE = """
import sys
def reject_network_access(event, arguments):
  if event in ("socket.connect", "socket.getaddrinfo"):
    raise OSError("Network access is disabled.")
sys.addaudithook(reject_network_access)
"""
NETWORK_CHECK_PROGRAM = """
import importlib.resources, importlib.util, jax, numpy, pcjax
from pcjax.models import checkpoints
assert not importlib.util.find_spec("torch")
assert (importlib.resources.files("pcjax") / "py.typed").is_file()
weights = importlib.resources.files("pcjax.weights")
assert sum(file.stat().st_size for file in weights.rglob("*")) < 44e6
pcjax.load_autoencoder(), pcjax.load_upsampler()
points = pcjax.sample_shapes().clouds[0]
names = checkpoints.list_bundled("classifier")
assert {"pointnet", "pointnet_at", "dgcnn", "pct", "pointmamba"} <= set(names)
for name in names:  # Loading reads every weight file. Tracing needs no compilation.
  model = pcjax.load_model(name)
  assert all(numpy.isfinite(leaf).all() for leaf in jax.tree.leaves(model))
  gradient = jax.eval_shape(jax.grad(lambda points: model(points).max()), points)
  assert gradient.shape == points.shape
try:
  pcjax.wrap_torch(object())
except pcjax.InputError as error:
  print(error)
"""


def assert_attacks_succeed(names, bin_directory, directory, **environment):
  for name in names:
    options = {"scp": "rounds=1,steps=200", "cosa": "steps=100"}[name]
    flags = f"--attack={name}", f"--options={options}", f"--out={name}", "--limit=1"
    run_program(
      bin_directory / "pcjax",
      "attack",
      *flags,
      "--overwrite",
      cwd=directory,
      **environment,
    )
    assert (
      json.loads((directory / name / "summary.json").read_text())["success_rate"] == 1
    )
    assert "<canvas" in (directory / name / "report.html").read_text()


def test_wheel_and_git_url_installs_run_offline_outside_the_checkout(tmp_path):
  source, home = tmp_path / "source", tmp_path / "home"
  bin_directory = tmp_path / "env/bin"
  ignore = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__")
  shutil.copytree(ROOT, source, ignore=ignore)
  git = "git", "-c", "user.name=pcjax", "-c", "user.email=", "-C", source
  for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
    run_program(*git, *arguments)
  home.mkdir()
  (home / "sitecustomize.py").write_text(OFFLINE_SITECUSTOMIZE)
  offline = {"PYTHONPATH": str(home), "HOME": str(home)}

  run_python("-m", "pip", "wheel", "--no-deps", f"--wheel-dir={tmp_path}", source)
  run_python("-m", "venv", tmp_path / "env")
  [wheel] = tmp_path.glob("pcjax-*.whl")
  run_program(
    bin_directory / "pip", "install", "--no-compile", "--only-binary=:all:", wheel
  )
  assert_attacks_succeed(["scp", "cosa"], bin_directory, home, **offline)
  assert "torch" in run_program(
    bin_directory / "python", "-c", NETWORK_CHECK_PROGRAM, cwd=home, **offline
  )

  run_program(bin_directory / "pip", "uninstall", "--yes", "pcjax")
  run_program(bin_directory / "pip", "install", f"git+{source.as_uri()}")
  shutil.rmtree(source)
  assert_attacks_succeed(["cosa"], bin_directory, home, **offline)
