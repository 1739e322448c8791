"""The contract that every attack satisfies."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from scipy import spatial

import pcjax
from pcjax import InputError, attacks
from pcjax.models import registry
from pcjax.options import Count, MaybeCount, Steps, get_option_parameters, get_rule
from tests.support import toys
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

CLOUDS = toys.make_clouds(2)
MODEL = toys.make_low_margin_model(CLOUDS[0])
REMOVAL_ATTACKS = [
  name
  for name, attack in attacks.ATTACKS.items()
  if attacks.get_spec(attack).threat_model == "remove"
]
DISPLACEMENT_ATTACKS = [name for name in attacks.ATTACKS if name not in REMOVAL_ATTACKS]

parametrize_attacks = pytest.mark.parametrize("name", attacks.ATTACKS)


def get_options(name):
  return get_option_parameters(attacks.ATTACKS[name])


def configure_attack(name, **changes):
  """Always passes the float options, so that most tests share one compiled program."""
  settings = {"epsilon": 0.5, "step_size": 0.05, "l2_radius": 2.0}
  settings |= toys.get_quick_options(name) | changes
  return functools.partial(
    attacks.ATTACKS[name],
    **{n: v for n, v in settings.items() if n in get_options(name)},
  )


def configure_short_run(name):
  """Uses few steps, so that rounding errors cannot make two runs diverge."""
  return configure_attack(name, steps=3, max_queries=30)


def get_origins(name, points, clean):
  """Returns the clean point of each row; for an added row, the nearest."""
  if attacks.get_spec(attacks.ATTACKS[name]).threat_model != "add":
    return clean
  np.testing.assert_array_equal(points[: len(clean)], clean)
  return clean[spatial.KDTree(clean).query(np.float64(points))[1]]


def count_changed_points(name, points):
  return (points != get_origins(name, points, CLOUDS[0])).any(-1).sum()


def assert_valid_result(name, result, clean, epsilon=np.inf, label=0):
  points, mask = np.asarray(result.points), np.asarray(result.mask)
  clean = get_origins(name, points, clean)
  assert points.shape == clean.shape
  assert np.isfinite(points).all()
  if name in REMOVAL_ATTACKS:
    np.testing.assert_array_equal(points[mask], clean[mask])
    np.testing.assert_array_equal(
      points[~mask], np.resize(clean[mask], (sum(~mask), 3))
    )
  else:
    assert mask.all()
    assert np.linalg.norm(
      np.float64(points) - clean, axis=-1
    ).max() <= epsilon + 1e-6 * max(epsilon, 1)
  logits = np.asarray(MODEL(points))
  assert result.prediction == logits.argmax()
  assert result.success == (logits.argmax() != label and not np.isnan(logits).any())


def assert_expected_success(name, result):
  # MiniPert's last iterate oscillates around the boundary, so rounding decides it.
  assert name == "mini_pert" or result.success == (name != "low_sal")


@parametrize_attacks
def test_attack_succeeds_and_reports_success(name):
  attack = configure_attack(name)
  result = attack(MODEL, CLOUDS[0], 0, KEY)
  assert_valid_result(name, result, CLOUDS[0], 0.5)
  assert_expected_success(name, result)
  changed_count = count_changed_points(name, result.points)
  if attacks.get_spec(attack).threat_model in ("move_some", "add", "add_solid"):
    assert 0 < changed_count <= toys.POINTS // 2
  chex.assert_trees_all_equal(result, attack(MODEL, CLOUDS[0], 0, KEY))


@pytest.mark.parametrize("name", DISPLACEMENT_ATTACKS)
@pytest.mark.parametrize("epsilon", [0, 1e-5, 0.03, 0.3])
def test_attack_holds_its_budget(name, epsilon):
  attack = configure_attack(name, epsilon=epsilon, learning_rate=0.2, step_size=0.2)
  result = attack(MODEL, CLOUDS[0], 0, KEY)
  assert_valid_result(name, result, CLOUDS[0], epsilon)
  # Duplicates of clean points suffice against the toy model, which sums over points.
  assert epsilon > 1e-5 or not result.success or name == "add_points"


@pytest.mark.parametrize("name", DISPLACEMENT_ATTACKS)
def test_float_options_at_their_extremes(name):
  float_options = [
    option
    for option, parameter in get_options(name).items()
    if isinstance(configure_attack(name).keywords.get(option, parameter.default), float)
  ]
  assert "epsilon" in float_options
  for extreme in (0.0, 1e-37, 3e38):
    extreme_options = {
      n: min(extreme, get_rule(get_options(name)[n].annotation).maximum)
      for n in float_options
    }
    for changes in (
      *({n: value} for n, value in extreme_options.items()),
      extreme_options,
    ):
      result = configure_attack(name, **changes)(MODEL, CLOUDS[0], 0, KEY)
      assert_valid_result(name, result, CLOUDS[0], changes.get("epsilon", 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("name", toys.DISTINCT_ATTACKS)
@pytest.mark.parametrize("extreme", ["minimum", "maximum"])
def test_integer_options_at_their_extremes(name, extreme):
  counts = {
    option: 0 if parameter.annotation == Steps else 1
    for option, parameter in get_options(name).items()
    if parameter.annotation in (Count, MaybeCount, Steps)
  }
  if extreme == "maximum":  # Except the options that cost time or have a limit.
    counts = dict.fromkeys(counts.keys() - {"steps", "rounds", "operators"}, 10**8)
    counts |= {"noises": 20, "rank": 64, "steps": 3}
    counts |= {"max_points": toys.POINTS - 1} if name.endswith("_sal") else {}
  result = configure_attack(name, **counts)(MODEL, CLOUDS[0], 0, KEY)
  assert_valid_result(name, result, CLOUDS[0], 0.5)
  if "max_points" in counts:
    assert count_changed_points(name, result.points) <= counts["max_points"]


@parametrize_attacks
@pytest.mark.filterwarnings("ignore:A cloud is far")
def test_degenerate_clouds_stay_finite(name):
  side = np.linspace(-0.5, 0.5, 8, dtype=np.float32)
  grid = np.stack([*np.meshgrid(side, side), np.zeros((8, 8), np.float32)], -1)
  doubled = np.repeat(CLOUDS[0, :32], 2, 0)
  for cloud in (grid.reshape(-1, 3), doubled, np.zeros_like(doubled)):
    label = int(MODEL(cloud).argmax())
    result = configure_attack(name)(MODEL, cloud, label, KEY)
    assert_valid_result(name, result, cloud, 0.5, label)


@pytest.mark.parametrize("name", toys.DISTINCT_ATTACKS)
@pytest.mark.slow
def test_batched_results_are_independent(name):
  attack_cloud = functools.partial(configure_attack(name), MODEL)
  batched = jax.jit(jax.vmap(attack_cloud))
  nan_cloud = CLOUDS[1].copy()
  nan_cloud[3, 1] = np.nan
  second_inputs = (
    (CLOUDS[1], MODEL(CLOUDS[1]).argmax()),
    (nan_cloud, 1),
    (CLOUDS[0], -1),
    (CLOUDS[0], 4),
  )
  results = [
    jax.device_get(
      batched(
        np.stack([CLOUDS[0], second_cloud]), np.int32([0, label]), jax.random.split(KEY)
      )
    )
    for second_cloud, label in second_inputs
  ]
  first_results = [jax.tree.map(lambda field: field[0], result) for result in results]
  chex.assert_trees_all_equal(*first_results)
  assert_valid_result(name, first_results[0], CLOUDS[0], 0.5)
  assert_expected_success(name, first_results[0])
  # Invalid input is never a success, unless its NaN point was removed.
  assert not results[1].success[1] or not results[1].mask[1, 3]
  assert not any(result.success[1] for result in results[2:])


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in toys.DISTINCT_ATTACKS if n != "low_sal"])
def test_reaches_a_traced_target_within_a_traced_budget(name):
  def attack_cloud(epsilon, target):
    return configure_attack(name, epsilon=epsilon)(
      MODEL, CLOUDS[0], 0, KEY, target=target
    )

  epsilons, targets = np.float32([0.5, 0.5, 1e-5]), np.int32([1, 2, 1])
  results = jax.jit(jax.vmap(attack_cloud))(epsilons, targets)
  np.testing.assert_array_equal(
    results.success, MODEL(results.points).argmax(-1) == targets
  )
  if name in (*REMOVAL_ATTACKS, "add_points"):
    assert results.success.any()
  else:
    assert results.success.tolist() == [True, True, False]
    max_displacements = np.linalg.norm(results.points - CLOUDS[0], axis=-1).max(-1)
    assert (max_displacements <= epsilons + 1e-6).all()


def shard_function(function):
  mesh, rows = Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows")
  return jax.jit(
    jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=rows, out_specs=rows)
  )


@pytest.mark.slow
@pytest.mark.parametrize(
  ("name", "transform"),
  [
    *((name, shard_function) for name in toys.DISTINCT_ATTACKS),
    ("scp", jax.pmap),
    ("aof", jax.pmap),
  ],
)
def test_sharded_results_equal_unbatched_results(name, transform):
  attack_cloud = functools.partial(configure_short_run(name), MODEL)
  labels = toys.predict_labels(MODEL, CLOUDS)
  expected = [
    attack_cloud(*row)
    for row in zip(CLOUDS, labels, jax.random.split(KEY), strict=True)
  ]
  actual = jax.device_get(
    transform(attack_cloud)(CLOUDS, labels, jax.random.split(KEY))
  )
  assert np.abs(actual.points[:, -toys.POINTS :] - CLOUDS).max() > 1e-3
  chex.assert_trees_all_close(
    actual, jax.tree.map(lambda *x: np.stack(x), *expected), atol=1e-4
  )


@pytest.mark.parametrize("name", ["scp", "cosa", "cfg", "ops", "crit_occ"])
@pytest.mark.slow
def test_results_have_no_gradient(name):
  def compute_loss(weights, points):
    model = pcjax.as_classifier(  # Both functions close over tracers.
      functools.partial(toys.compute_smooth_logits, weights),
      features=functools.partial(toys.compute_smooth_features, weights),
    )
    adversarial = configure_short_run(name)(model, points, 0, KEY).points
    return model(adversarial)[0], adversarial

  weights = toys.make_smooth_weights()
  (weight_gradients, point_gradients), adversarial = jax.grad(
    compute_loss, (0, 1), has_aux=True
  )(weights, CLOUDS[0])
  expected = jax.grad(
    lambda weights: toys.compute_smooth_logits(weights, adversarial)[0]
  )(weights)
  chex.assert_trees_all_close(weight_gradients, expected, atol=1e-5)
  assert not point_gradients.any()


def assert_rejected(name, change, message):
  arguments = {"model": MODEL, "points": CLOUDS[0], "label": 0, "key": KEY}
  with pytest.raises(InputError, match=message):
    configure_attack(name)(**arguments | change)


@parametrize_attacks
def test_every_attack_validates_its_arguments_and_option_names(name):
  assert_rejected(name, {"points": CLOUDS[0] * np.inf}, "non-finite")
  assert_rejected(name, {"targt": 3}, "Unknown option")


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"points": CLOUDS[0].T}, r"shape \[N, 3\], not \[3, 64\]"),
    ({"points": CLOUDS}, r"shape \[N, 3\]"),
    ({"points": CLOUDS[0, :10]}, "10 points"),
    ({"points": np.zeros((40_000, 3))}, "40,000 points"),
    ({"label": 4}, "label 4 is out of range"),
    ({"label": 1.5}, "integer"),
    ({"label": np.eye(4, dtype=int)[0]}, "one class index"),
    ({"key": 0}, "random key"),
    ({"model": "pointnet"}, "load_model"),
    ({"model": lambda points: points}, r"to logits \[C\]"),
  ],
)
def test_decorator_names_an_invalid_argument(change, message):
  assert_rejected("pgd", change, message)


@pytest.mark.parametrize(
  ("change", "message"),
  [
    ({"target": -1}, "target -1 is out of range"),
    ({"steps": 1.5}, "steps must be an integer"),
    ({"steps": -1}, "steps must be an integer"),
    ({"epsilon": -0.1}, "epsilon must be a .*number"),
    ({"epsilon": np.nan}, "epsilon must be a .*number"),
    ({"learning_rate": np.inf}, "learning_rate must be a finite"),
    ({"learning_rate": 1e39}, "learning_rate must be a finite"),
    ({"view_weight": 1.5}, "view_weight must be a number from 0 to 1"),
    ({"max_points": 0}, "max_points must be an integer"),
    ({"normals": CLOUDS}, r"normals must have shape \[64, 3\], not \[2, 64, 3\]"),
    ({"normals": CLOUDS[0] * np.nan}, "normals has non-finite"),
    ({"guides": CLOUDS[0]}, r"guides must have shape \[G, M, 3\]"),
    ({"autoencoder": "advpc"}, "load_autoencoder"),
    ({"surrogate": "dgcnn"}, "surrogate must be a model"),
    ({"max_queries": 0}, "max_queries must be an integer"),
    ({"queries_per_step": 1025}, "queries_per_step must be an integer .* to 1,024"),
    ({"norm": "l1"}, "Unknown norm"),
    ({"max_angle": 181}, "max_angle must be an angle from 0 to 180"),
  ],
)
def test_invalid_option_is_named_by_every_attack_that_declares_it(change, message):
  names = [
    name for name in attacks.ATTACKS if change.keys() <= get_options(name).keys()
  ]
  assert names
  for name in names:
    assert_rejected(name, change, message)


def test_unnormalized_cloud_causes_a_warning():
  with pytest.warns(UserWarning, match="unit ball"):
    configure_attack("adv3d")(MODEL, 1000 * CLOUDS[0], 0, KEY)


class UserModule(nnx.Module):
  def __init__(self):
    rngs = nnx.Rngs(0)
    self.linear, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
    self.dropout = nnx.Dropout(0.5, rngs=rngs)

  def __call__(self, points):
    return self.dropout(self.norm(self.linear(points))).max(0)


@pytest.mark.parametrize(
  "build", [UserModule, lambda: registry.build_network("pointnet", {"num_classes": 4})]
)
def test_training_module_is_attacked_in_evaluation_mode_and_not_modified(build):
  module = build()
  evaluated = nnx.clone(module)
  evaluated.eval()
  label = evaluated(CLOUDS[0]).argmax()
  before = jax.tree.map(jnp.copy, nnx.state(module, nnx.BatchStat))

  @nnx.jit
  def attack_in_training_step(module):
    return attacks.adv3d(module, CLOUDS[0], label, KEY, rounds=2, steps=20)

  result = attack_in_training_step(module)
  assert result.prediction == evaluated(result.points).argmax()
  chex.assert_trees_all_equal(nnx.state(module, nnx.BatchStat), before)


def test_closure_is_attacked_with_its_current_weights():
  state = {}

  def compute_logits(points):
    return (
      toys.compute_smooth_logits(toys.make_smooth_weights(), points) + state["bias"]
    )

  for biased_class in (1, 2):
    state["bias"] = 100 * np.eye(4, dtype=np.float32)[biased_class]
    assert (
      attacks.adv3d(compute_logits, CLOUDS[0], 0, KEY, rounds=1, steps=1).prediction
      == biased_class
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointnet", "dgcnn"])
def test_bundled_networks_work_inside_shard_map(name):
  model = pcjax.load_model(name)
  attack_cloud = functools.partial(attacks.scp, model, rounds=1, steps=2, candidates=4)
  result = shard_function(attack_cloud)(
    CLOUDS, model(CLOUDS).argmax(-1), jax.random.split(KEY)
  )
  np.testing.assert_array_equal(result.prediction, model(result.points).argmax(-1))
  assert np.abs(result.points - CLOUDS).max((1, 2)).min() > 1e-3
