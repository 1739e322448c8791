"""`wrap_torch`, and PyTorch modules passed as models."""

import copy
import importlib
import json

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError
from pcjax.models.pytorch import checkpoint_reader
from tests.support import toys

pytestmark = pytest.mark.slow
CLOUD = toys.make_clouds(1)[0]


@pytest.fixture(scope="module")
def torch_toys():
  pytest.importorskip("torch")
  return importlib.import_module("tests.support.torch_toys")


def compute_logits_and_gradient(model, cloud):
  gradient_fn = jax.grad(lambda cloud: model(cloud)[0] - model(cloud)[1])
  return model(cloud), gradient_fn(cloud)


def compute_torch_reference(torch_toys, module):
  cloud = torch_toys.torch.tensor(CLOUD, requires_grad=True)
  logits = module.eval()(cloud.T[None])[0]
  (logits[0] - logits[1]).backward()
  return logits.detach().numpy(), cloud.grad.numpy()


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(
  "postprocess",
  [
    lambda logits, features: logits,
    lambda logits, features: logits.squeeze(),
    lambda logits, features: (logits, None, features),
    lambda logits, features: [features[..., None], logits],
    lambda logits, features: {"features": features, "logits": logits},
    lambda logits, features: logits.softmax(1),
    lambda logits, features: (logits.log_softmax(-1), features),
    lambda logits, features: logits.log_softmax(-1).exp(),
  ],
)
def test_common_output_formats_give_raw_logits(torch_toys, channels_first, postprocess):
  model = pcjax.wrap_torch(torch_toys.SmallNet(channels_first, postprocess))
  for actual, expected in zip(
    compute_logits_and_gradient(model, CLOUD),
    compute_torch_reference(torch_toys, torch_toys.SmallNet()),
    strict=True,
  ):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_saturated_probabilities_keep_their_gradient(torch_toys):
  module = torch_toys.SmallNet(postprocess=lambda logits, _: (1000 * logits).softmax(1))
  gradient = compute_logits_and_gradient(pcjax.wrap_torch(module), CLOUD)[1]
  np.testing.assert_allclose(
    gradient / 1000,
    compute_torch_reference(torch_toys, torch_toys.SmallNet())[1],
    atol=1e-5,
  )


def test_probabilities_without_softmax_become_log_probabilities(torch_toys):
  module = torch_toys.SmallNet(postprocess=lambda x, _: x.exp() / x.exp().sum())
  expected = jax.nn.log_softmax(
    compute_torch_reference(torch_toys, torch_toys.SmallNet())[0]
  )
  np.testing.assert_allclose(pcjax.wrap_torch(module)(CLOUD), expected, atol=1e-5)


@pytest.mark.parametrize("convert", ["double", "bfloat16"])
def test_float64_and_bfloat16_modules(torch_toys, convert):
  model = pcjax.wrap_torch(getattr(torch_toys.SmallNet(), convert)())
  np.testing.assert_allclose(
    model(CLOUD),
    compute_torch_reference(torch_toys, torch_toys.SmallNet())[0],
    atol=0.2,
  )


def test_module_and_rng_state_are_not_modified(torch_toys):
  module = torch_toys.StochasticNet()
  module(torch_toys.torch.randn(2, 3, 64))  # It now stores an activation with a graph.
  before = copy.deepcopy(module.state_dict()), torch_toys.torch.get_rng_state()
  model = pcjax.wrap_torch(module)
  np.testing.assert_equal(
    *(jax.device_get(compute_logits_and_gradient(model, CLOUD)) for _ in "ab")
  )
  torch_toys.torch.testing.assert_close(
    (module.state_dict(), torch_toys.torch.get_rng_state()), before
  )
  assert module.training
  assert all(p.requires_grad and p.grad is None for p in module.parameters())


def test_wrapped_and_imported_networks_agree(torch_toys, shared, shapes):
  file = shared / "checkpoints/learning3d_pointnet_mn40/best_model.t7"
  module = torch_toys.PlainPointNet()
  # `torch.load` reads this legacy format only by executing its pickle.
  arrays = checkpoint_reader.read_checkpoint(file)
  module.load_state_dict({k: torch_toys.torch.tensor(v) for k, v in arrays.items()})
  wrapped = compute_logits_and_gradient(pcjax.wrap_torch(module), shapes.clouds[0])
  for imported in (pcjax.import_torch(file), pcjax.import_torch(module)):
    for actual, expected in zip(
      compute_logits_and_gradient(imported, shapes.clouds[0]), wrapped, strict=True
    ):
      assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", sorted({*toys.DISTINCT_ATTACKS} - {"cfg"}))
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.filterwarnings("ignore:This model exposes no inner features")
def test_every_attack_accepts_an_unwrapped_module(torch_toys, name):
  clouds = toys.make_clouds(3)
  module, options = (
    torch_toys.make_low_margin_module(clouds),
    toys.get_quick_options(name),
  )
  if name == "cosa":
    options |= {"perceptual_weight": 0.0, "epsilon": 2.0}
  attack = pcjax.attacks.ATTACKS[name]
  result = pcjax.run(attack, module, clouds, None, toys.KEY, **options)
  before, after = (
    module.eval()(torch_toys.torch.tensor(x).mT).argmax(1).numpy()
    for x in (clouds, result.points)
  )
  np.testing.assert_array_equal(result.prediction, after)
  np.testing.assert_array_equal(result.success, before != after)
  assert result.success.any() or name == "low_sal"


def test_gradients_under_vmap_and_shard_map(torch_toys):
  model, clouds = pcjax.wrap_torch(torch_toys.SmallNet()), toys.make_clouds(4)
  gradients = jax.vmap(jax.grad(lambda cloud: model.exact(cloud, None)[0]))
  mesh, partition = jax.sharding.Mesh(jax.devices(), "clouds"), jax.P("clouds")
  sharded = jax.jit(
    jax.shard_map(gradients, mesh=mesh, in_specs=partition, out_specs=partition)
  )
  expected = np.concatenate([gradients(cloud[None]) for cloud in clouds])
  np.testing.assert_allclose(sharded(clouds), expected, atol=1e-6)


def test_command_line_accepts_a_module_factory(torch_toys, run_cli, tmp_path):
  run_cli(
    "attack --model=tests.support.torch_toys:build_module --limit=2 --out=run "
    "--options=rounds=2,steps=60"
  )
  assert json.loads((tmp_path / "run/summary.json").read_text())["success_rate"] > 0
  assert "chair: class" in run_cli("predict --model=tests.support.torch_toys:SmallNet")


def test_ambiguous_or_invalid_module_is_rejected(torch_toys):
  nn = torch_toys.torch.nn
  features_first = torch_toys.SmallNet(
    postprocess=lambda logits, features: (features, logits)
  )
  flat = nn.Sequential(nn.Flatten(), nn.Linear(3072, 4))
  for module, message in (
    (features_first, "output="),
    (flat, "channels_first="),
    (nn.Conv1d(7, 4, 1), r"fails on a batch of shape \[1, 3, 1024\].*7 channels"),
    (nn.Conv1d(3, 4, 1), r"must return logits \[B, C\].*\[1, 4, 1024\]"),
    (len, "takes a torch.nn.Module"),
  ):
    with pytest.raises(InputError, match=message):
      pcjax.wrap_torch(module)
  assert pcjax.wrap_torch(features_first, output=1)(CLOUD).shape == (4,)
  with pytest.raises(InputError, match=r"fails on a batch of shape \[1, 64, 3\]"):
    pcjax.wrap_torch(flat, channels_first=False)(CLOUD)
  detached = torch_toys.SmallNet(postprocess=lambda logits, _: logits.detach())
  with pytest.raises(InputError, match="adv3d needs gradients"):
    pcjax.attacks.adv3d(detached, CLOUD, 0, toys.KEY)
