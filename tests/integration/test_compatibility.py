"""The interface and the checkpoints of release 0.5.0, which recorded the fixtures."""

import functools
import hashlib
import inspect
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import pcjax
from pcjax.models import checkpoints, registry
from pcjax.training import presets
from pcjax.workflows import specs

STORED = Path(__file__).parents[1] / "stored"
INTERFACE = json.loads((STORED / "interface_0_5_0.json").read_text())


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_documented_name_keeps_its_parameters_and_choices(name):
  value = functools.reduce(getattr, name.split("."), pcjax)
  expected = dict(
    entry.partition(":")[::2] for entry in INTERFACE["names"][name].split()
  )
  parameters = inspect.signature(value).parameters if expected else {}
  assert [each for each in parameters if each in expected] == list(expected)
  for parameter, choices in expected.items():
    if choices:
      actual = specs.list_alternatives(parameters[parameter].annotation)
      assert set(choices.split("|")) <= set(map(str, actual))


@pytest.mark.parametrize("command", INTERFACE["commands"])
def test_command_keeps_its_flags(command, run_cli):
  actual = set(re.findall(r"--(\w+)", run_cli(f"{command} --help")))
  assert set(INTERFACE["commands"][command].split()) <= actual


@pytest.mark.parametrize("name", INTERFACE["presets"])
def test_preset_keeps_its_checkpoint_keys_and_shapes(name):
  architecture, preset = name.split("/")
  expected = INTERFACE["presets"][name]
  assert preset in presets.PRESETS[architecture]
  network = nnx.eval_shape(
    lambda: registry.build_network(architecture, expected["config"])
  )
  keys = sorted(
    f"{checkpoints.format_key(path)}{list(variable.shape)}"
    for path, variable in nnx.to_flat_state(nnx.state(network))
  )
  assert hashlib.sha256(" ".join(keys).encode()).hexdigest() == expected["keys_sha256"]


def test_version_1_checkpoint_and_prior_give_their_recorded_outputs():
  expected = np.load(STORED / "checkpoint_version_1_outputs.npz")
  model = pcjax.load_model(STORED / "checkpoint_version_1")
  prior = pcjax.load_prior(STORED / "prior_version_1")
  with jax.default_matmul_precision("highest"):
    reconstruct = jax.jit(lambda autoencoder, points: autoencoder(points))
    reconstruction = reconstruct(prior.autoencoder, expected["points"])
  np.testing.assert_allclose(model(expected["points"]), expected["logits"], rtol=1e-4)
  np.testing.assert_allclose(reconstruction, expected["reconstruction"], atol=1e-5)
  np.testing.assert_array_equal(prior.prototypes, expected["prototypes"])
  assert model.class_names == prior.class_names == pcjax.sample_shapes().class_names
