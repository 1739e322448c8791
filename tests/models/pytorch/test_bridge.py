"""Batches, live modules, randomness and calling conventions of PyTorch modules."""

import importlib
import sys
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError, attacks
from tests.support import toys
from tests.support.toys import KEY, POINTS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compile")]
CLOUDS = toys.make_clouds(6)


@pytest.fixture(scope="module")
def torch():
  return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def torch_toys(torch):
  return importlib.import_module("tests.support.torch_toys")


def record_batch_sizes(module):
  sizes = []
  module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
  return sizes


def compute_jacobians(model, clouds=CLOUDS):
  return jax.vmap(jax.jacrev(lambda cloud: model.exact(cloud, None)))(clouds)


def compute_reference_jacobians(torch, function):
  """`function` maps a batch [1, N, 3] to logits."""
  jacobian = torch.autograd.functional.jacobian
  return [jacobian(lambda x: function(x[None])[0], c) for c in torch.tensor(CLOUDS)]


@pytest.mark.parametrize(("batch_size", "expected_sizes"), [(None, [6]), (4, [4, 2])])
def test_jacobians_of_a_batch_take_one_forward_pass(
  torch, torch_toys, batch_size, expected_sizes
):
  module = torch_toys.SmallNet(channels_first=False).eval()
  expected, sizes = (
    compute_reference_jacobians(torch, module),
    record_batch_sizes(module),
  )
  model = pcjax.wrap_torch(module, num_points=POINTS, batch_size=batch_size)
  sizes.clear()
  np.testing.assert_allclose(compute_jacobians(model), expected, atol=1e-5)
  assert sizes == expected_sizes


def test_gradients_are_recomputed_after_their_graphs_are_dropped(torch, torch_toys):
  module = torch_toys.SmallNet(channels_first=False).eval()
  model = pcjax.wrap_torch(
    module, num_points=POINTS, batch_size=1
  )  # It keeps 4 graphs.
  expected = compute_reference_jacobians(torch, module)
  np.testing.assert_allclose(compute_jacobians(model), expected, atol=1e-5)


def test_run_passes_batches_without_the_finished_clouds(torch_toys):
  module = torch_toys.make_low_margin_module(CLOUDS)
  sizes = record_batch_sizes(module)
  model = pcjax.wrap_torch(module, num_points=POINTS)
  results, calls = [], []
  for batch_size in (1, None):
    sizes.clear()
    options = {"batch_size": batch_size, "step_size": 0.003}
    results.append(pcjax.run(attacks.ifgm, model, CLOUDS, None, KEY, **options))
    calls.append(list(sizes))
  np.testing.assert_allclose(results[0].points, results[1].points, atol=1e-5)
  assert calls[1].count(len(CLOUDS)) > 3 and min(calls[1]) < len(CLOUDS)
  assert sum(calls[1]) <= sum(calls[0])


def test_a_live_module_is_attacked_without_copies_or_compilation(
  torch, torch_toys, monkeypatch, caplog
):
  module = torch_toys.SmallNet()
  module.head[0].eval()  # Modes may differ between submodules.
  modes = [each.training for each in module.modules()]
  monkeypatch.setattr(torch.nn.Parameter, "__deepcopy__", None)
  optimizer = torch.optim.SGD(module.parameters(), 0.05)
  clouds, labels = torch.tensor(CLOUDS), torch.arange(6) % 4
  options = {"steps": 1, "step_size": 0.01, "loss": "cross_entropy", "progress": False}
  for step in range(3):
    caplog.clear()
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with jax.log_compiles():
      result = pcjax.run(attacks.ifgm, module, clouds, labels, KEY, **options)
    assert ("Compiling" in caplog.text) == (step == 0)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert modes == [each.training for each in module.modules()]
    assert all(weight.grad is None for weight in module.parameters())

    reference, inputs = torch_toys.SmallNet().eval(), clouds.clone().requires_grad_()
    reference.load_state_dict(state)
    torch.testing.assert_close(result.prediction, reference(result.points.mT).argmax(1))
    torch.nn.functional.cross_entropy(reference(inputs.mT), labels).backward()
    directions = inputs.grad / inputs.grad.norm(dim=(1, 2), keepdim=True)
    torch.testing.assert_close(
      result.points, clouds + 0.01 * directions, atol=1e-4, rtol=0
    )

    torch.nn.functional.cross_entropy(module(result.points.mT), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_only_a_module_that_is_not_copied_follows_updates(torch, torch_toys):
  module, cloud = torch_toys.SmallNet(), torch.tensor(CLOUDS[0])
  copied, live = (
    pcjax.wrap_torch(module, num_points=POINTS, copy=copy) for copy in (True, False)
  )
  before = live(cloud)
  module.head[1].bias.data += 1
  torch.testing.assert_close(copied(cloud), before)
  torch.testing.assert_close(live(cloud), before + 10)


def test_a_live_module_is_probed_again_after_a_structural_change(torch, torch_toys):
  module = torch_toys.SmallNet()

  def prepare_model():
    return attacks.base.prepare_model(module, CLOUDS, KEY)

  assert (prepare_model().count_classes(POINTS), prepare_model().draws) == (4, 1)
  module.head[1] = torch.nn.Linear(16, 7)
  assert prepare_model().count_classes(POINTS) == 7
  module.postprocess = lambda logits, _: logits + torch.randn_like(logits)
  assert prepare_model().draws > 1


def test_a_single_attack_returns_tensors(torch, torch_toys):
  cloud = torch.tensor(CLOUDS[0], requires_grad=True)
  result = attacks.rand_occ(torch_toys.SmallNet(), cloud, torch.tensor(0), KEY)
  dtypes = result.points.dtype, result.mask.dtype, result.prediction.dtype
  assert dtypes == (torch.float32, torch.bool, torch.int64)
  assert torch.equal(result.points[result.mask], cloud[result.mask])


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_random_module_is_sampled_as_its_owner_runs_it(torch, torch_toys, library):
  permute = torch.randperm if library == "torch" else np.random.permutation
  module = torch_toys.SmallNet(channels_first=False).eval()
  module.register_forward_pre_hook(lambda _, x: x[0][:, permute(POINTS)[: POINTS // 2]])
  model, keys = pcjax.wrap_torch(module, num_points=POINTS), jax.random.split(KEY, 300)
  assert model.draws > 1
  actual = np.asarray(jax.vmap(model.exact, (None, 0))(CLOUDS[0], keys))
  np.testing.assert_array_equal(actual[7], model(CLOUDS[0], keys[7]))
  torch.manual_seed(0)
  np.random.seed(0)
  expected = (
    torch.cat([module(torch.tensor(CLOUDS[:1])) for _ in keys]).detach().numpy()
  )
  assert np.all(abs(actual.mean(0) - expected.mean(0)) < 0.3 * expected.std(0))
  np.testing.assert_allclose(actual.std(0), expected.std(0), rtol=0.25)


def mock_torch_geometric(torch):
  def collate(items):
    indices = [torch.full((len(item.pos),), i) for i, item in enumerate(items)]
    positions = torch.cat([item.pos for item in items])
    return SimpleNamespace(pos=positions, batch=torch.cat(indices))

  return SimpleNamespace(
    Data=SimpleNamespace, Batch=SimpleNamespace(from_data_list=collate)
  )


def make_variant(torch_toys, name):
  """Returns a module that computes `SmallNet`'s logits, in an unusual way."""
  torch, base = torch_toys.torch, torch_toys.SmallNet(channels_first=False).eval()

  class Variant(torch.nn.Module):
    def __init__(self):
      super().__init__()
      self.base = base

    def classify_rows(self, pos, batch):
      return torch.cat([self.base(pos[batch == i][None]) for i in batch.unique()])

  def forward_with_squeeze(self, x):
    return 10 * self.base.head(
      self.base.shared(x).amax(2, keepdim=True).squeeze()[:, :]
    )

  def forward_with_cache(self, x):
    self.cache = {"layers": [self.base(x)]}
    return self.cache["layers"][0]

  Variant.forward = {
    "squeeze": forward_with_squeeze,
    "cache": forward_with_cache,
    "single": lambda self, x: self.base(x.view(1, POINTS, x.shape[2])),
    "mixing": lambda self, x: self.base(x.mean(0, keepdim=True).expand_as(x)),
    "pos_batch": lambda self, pos, batch: self.classify_rows(pos, batch),
    "x_pos_batch": lambda self, x, pos, batch: self.classify_rows(pos, batch),
    "data": lambda self, data: self.classify_rows(data.pos, data.batch),
  }[name]
  return Variant(), base


@pytest.mark.parametrize(
  "name", ["squeeze", "cache", "single", "mixing", "pos_batch", "x_pos_batch", "data"]
)
def test_modules_as_people_write_them(torch, torch_toys, monkeypatch, name):
  if name == "data":
    for package in ("torch_geometric", "torch_geometric.data"):
      monkeypatch.setitem(sys.modules, package, mock_torch_geometric(torch))
  module, base = make_variant(torch_toys, name)
  expected = compute_reference_jacobians(torch, base)
  if name == "cache":
    module(torch.tensor(CLOUDS))
  with torch.inference_mode():
    model = pcjax.wrap_torch(module, num_points=POINTS)
  np.testing.assert_allclose(compute_jacobians(model), expected, atol=1e-5)
  np.testing.assert_allclose(
    compute_jacobians(model, CLOUDS[:1]), expected[:1], atol=1e-5
  )


def test_inference_weights_and_uncopyable_attributes(torch, torch_toys):
  reference = torch_toys.SmallNet(channels_first=False).eval()
  expected = compute_reference_jacobians(torch, reference)
  with torch.inference_mode():
    module = torch_toys.SmallNet(channels_first=False)
  model = attacks.base.prepare_model(module, CLOUDS, KEY)
  np.testing.assert_allclose(compute_jacobians(model), expected, atol=1e-5)
  reference.lock = threading.Lock()
  with pytest.warns(UserWarning, match="cannot be copied"):
    model = pcjax.wrap_torch(reference, num_points=POINTS)
  np.testing.assert_allclose(compute_jacobians(model), expected, atol=1e-5)


def test_a_module_without_input_gradient_offers_scores(torch, torch_toys):
  module = torch_toys.SmallNet()
  module.register_forward_pre_hook(lambda _, x: (127 * x[0]).to(torch.int8) / 127)
  with pytest.raises(InputError, match=r"pgd needs gradients, .* only scores"):
    attacks.pgd(module, CLOUDS[0], 0, KEY)
