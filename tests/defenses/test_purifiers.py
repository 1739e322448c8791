"""PyTorch modules as defenses."""

import importlib

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError, defenses
from pcjax.workflows import specs
from tests.support import toys
from tests.support.toys import KEY, POINTS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compile")]
CLOUDS = toys.make_clouds(3)
MATRIX = np.float32([[1, 0.2, 0], [0, 0.9, 0], [0.1, 0, 1]])


@pytest.fixture(scope="module")
def make_module():
  pytest.importorskip("torch")
  return importlib.import_module("tests.support.torch_toys").FunctionModule


@pytest.fixture
def model():
  return pcjax.as_classifier(toys.make_smooth_model(), num_points=POINTS)


def compute_gradients(function, clouds=CLOUDS):
  return jax.vmap(jax.value_and_grad(lambda cloud: function(cloud)[0]))(clouds)


@pytest.mark.parametrize(
  "purify",
  [
    lambda x: x[:, :40] @ x.new_tensor(MATRIX),
    lambda x: (x.new_tensor(MATRIX.T) @ x[:, :, :40], x.sum()),
    lambda x: [cloud[:40] @ x.new_tensor(MATRIX) for cloud in x],
  ],
)
def test_gradients_pass_through_a_purifier(make_module, model, purify):
  defended = defenses.preprocessed(model, make_module(purify))
  assert (defended.defense, defended.draws) == ("PyTorch purifier FunctionModule", 1)
  expected = compute_gradients(lambda cloud: model(cloud[:40] @ MATRIX))
  for actual, reference in zip(compute_gradients(defended), expected, strict=True):
    np.testing.assert_allclose(actual, reference, atol=1e-5)


def test_a_purifier_without_gradient_uses_bpda(make_module, model):
  purifier = make_module(lambda x: (1000 * x.flip(1)).int() / 1000)
  defended = defenses.purified(model, purifier, channels_first=False)
  assert defended.defense.endswith("(BPDA)")
  expected = compute_gradients(model, np.trunc(1000 * CLOUDS) / 1000)
  for actual, reference in zip(compute_gradients(defended), expected, strict=True):
    np.testing.assert_allclose(actual, reference, atol=1e-4)


def test_a_data_dependent_size_is_restored_by_repetition(make_module, model):
  purifier = make_module(lambda x: [cloud[cloud.norm(dim=1) < 0.7] for cloud in x])
  kept = [cloud[np.linalg.norm(cloud, axis=1) < 0.7] for cloud in CLOUDS]
  expected = model(np.stack([np.resize(cloud, (POINTS, 3)) for cloud in kept]))
  defended = defenses.purified(model, purifier, channels_first=False)
  np.testing.assert_allclose(defended(CLOUDS), expected, atol=1e-5)


def test_a_random_purifier_is_seeded_by_the_key(make_module, model):
  purifier = make_module(lambda x: x + 0.05 * x.new_empty(x.shape).normal_())
  defended, keys = defenses.purified(model, purifier), jax.random.split(KEY)
  first, repeated, second = (defended(CLOUDS[0], keys[index]) for index in (0, 0, 1))
  assert defended.draws > 1 and (first == repeated).all() and (first != second).all()


def test_a_purifier_is_named_by_its_import_path(make_module, model):
  spec = "tests.support.torch_toys:build_centering_purifier"
  with pytest.raises(InputError, match="pass channels_first"):
    specs.apply_defense(model, spec)
  with pytest.raises(InputError, match="Unknown option 'channel_first'"):
    specs.apply_defense(model, spec, "channel_first=false")
  defended = specs.apply_defense(model, spec, "channels_first=false")
  expected = model(CLOUDS - CLOUDS.mean(1, keepdims=True))
  np.testing.assert_allclose(defended(CLOUDS), expected, atol=1e-5)


def test_invalid_purifier_is_rejected(make_module, model):
  with pytest.raises(InputError, match="must return clouds"):
    defenses.purified(model, make_module(lambda x: x.sum((1, 2))))
  with pytest.raises(InputError, match=r"must be a torch\.nn\.Module"):
    defenses.purified(model, np.abs)
