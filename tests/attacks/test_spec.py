"""Attack specifications, the registry, and the decorator that builds the criterion."""

import functools
import inspect
import pkgutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pcjax
from pcjax import InputError, attacks
from pcjax.attacks import AttackSpec, methods
from pcjax.options import Scalar, get_option_parameters
from tests.support.attack_references import CLOUD, LOW_MARGIN_MODEL
from tests.support.toys import KEY


def test_every_method_module_is_registered_and_exported():
  assert attacks.ATTACKS.keys() == {
    name
    for _, name, _ in pkgutil.iter_modules(methods.__path__)
    if hasattr(pkgutil.resolve_name(f"{methods.__name__}.{name}"), name)
  }
  for name, attack in attacks.ATTACKS.items():
    assert name in attacks.__all__
    assert attack.__name__ == name
    assert attack in attacks.FAMILIES[attacks.get_spec(attack).family]
  assert list(attacks.FAMILIES)[:4] == ["sparse", "dense", "transfer", "physical"]


@pytest.mark.parametrize("name", attacks.ATTACKS)
def test_spec_and_docstring_match_the_options(name):
  attack = attacks.ATTACKS[name]
  spec, options = attacks.get_spec(attack), get_option_parameters(attack).keys()
  assert set(spec.assets) == options & {"prior", "autoencoder", "surrogate"}
  assert ("max_points" in options) == (spec.threat_model not in ("move_all", "rotate"))
  assert ("max_queries" in options) == (spec.family == "query")
  assert ("epsilon" in options) == (spec.threat_model != "remove")
  assert not [n for n in options if f" {n}: " not in attacks.__doc__ + attack.__doc__]


def test_title_marks_unpublished_attacks():
  titles = {attacks.title(attack) for attack in attacks.ATTACKS.values()}
  expected = {"shape_adv (approximation)", "mat_adv (approximation)"}
  expected |= {"sparse (pcjax's own)", "transfer (pcjax's own)"}
  assert expected | {"scp", "pgd"} <= titles


def test_get_spec_accepts_partials_and_user_functions():
  def copy_points(model, points, label, key, *, prior, steps=1):
    return points

  partial = functools.partial(attacks.sparse, steps=1)
  assert attacks.get_spec(partial) is attacks.get_spec(attacks.sparse)
  assert attacks.title(partial) == "sparse (pcjax's own)"
  for attack in (copy_points, attacks.attack(copy_points)):
    assert attacks.get_spec(attack) == AttackSpec(assets=("prior",))
    assert attacks.title(attack) == "copy_points"
  with pytest.raises(InputError, match="Unknown threat_model"):
    AttackSpec("dense", "moves_all")


@pytest.mark.parametrize("normalized_logits", [False, True])
def test_define_attack_builds_the_goal_and_the_result(normalized_logits):
  @attacks.define_attack(AttackSpec("dense"), normalized_logits=normalized_logits)
  def translate_cloud(model, goal, points, key, *, offset: Scalar = 0.0):
    assert (goal.logit_scale is None) == normalized_logits
    return attacks.FinalCloud(points + offset, key, jnp.arange(len(points)) > 0)

  parameters = inspect.signature(translate_cloud).parameters
  assert list(parameters) == ["model", "points", "label", "key", "target", "offset"]
  model = pcjax.as_classifier(lambda points: points.mean(0) * jnp.arange(3.0) ** 4)
  for target in (1, 2):
    result = translate_cloud(model, CLOUD, 0, KEY, target=target, offset=1.0)
    assert (result.prediction, result.success) == (2, target == 2)
    np.testing.assert_array_equal(result.points[1:], CLOUD[1:] + 1)
    assert np.flatnonzero(~result.mask).tolist() == [0]


class OutsideTopTwo:
  """A `Criterion` other than `Goal`: class 0 is not among the two largest logits."""

  safety_margin = 1e-3

  def margin(self, logits):
    return logits[0] - jnp.sort(logits[1:])[-2]

  def met(self, points, logits):
    return self.margin(logits) < 0


def test_components_accept_another_criterion():
  @attacks.attack
  def demote_label(model, points, label, key):
    goal = OutsideTopTwo()

    def compute_loss(cloud, key):
      logits = model.search(cloud, key)
      return attacks.losses.margin(logits, goal), attacks.Iterate(cloud, logits)

    options = {"optimizer": optax.adam(1e-3), "steps": 50, "epsilon": None}
    best = attacks.shift_points(
      model, goal, points, key, objective=compute_loss, stop_at_success=True, **options
    )
    return attacks.conclude(model, goal, best.points, key)

  result = demote_label(LOW_MARGIN_MODEL, CLOUD, 0, KEY)
  assert result.success
  assert 0 not in np.argsort(LOW_MARGIN_MODEL(result.points))[-2:]
