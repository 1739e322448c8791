"""Attacks with and without knowledge of the defense."""

import json

import jax
import numpy as np
import pytest

import pcjax
from pcjax import attacks, defenses
from tests.support import toys
from tests.support.toys import KEY

CLOUDS = toys.make_clouds(3)
ATTACK_FLAGS = "--attack=ifgm --limit=2"


def test_adaptive_attack_succeeds_on_unseen_draws():
  plain = toys.make_low_margin_model(CLOUDS[0], (20.0, 0, -20, -90))
  model, copies = defenses.srs(plain, drop=16), np.repeat(CLOUDS[:1], 200, 0)

  def measure_success_rate(source_model):
    actual = attacks.adv3d(source_model, CLOUDS[0], 0, KEY, rounds=3, steps=150).points
    summary = pcjax.score(model, copies, 0 * copies + actual, [0] * 200)
    assert summary["defense"] == model.defense
    return summary["success_rate_all"]

  assert measure_success_rate(plain) < 0.7 < 0.9 < measure_success_rate(model)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
  "name", ["scp", "ifgm", "cfg", "ops", "rand_occ", "crit_occ", "high_sal"]
)
def test_search_runs_through_stacked_defenses(name):
  filtered = defenses.drop_outliers(CLOUDS[0])
  undefended = toys.make_low_margin_model(filtered, (9.0, 0.5, 0, -9))
  model = defenses.srs(defenses.sor(undefended), drop=2, draws=2)
  label = 0
  assert model(CLOUDS[0], KEY).argmax() == label
  result = attacks.ATTACKS[name](
    model, CLOUDS[0], label, KEY, **toys.get_quick_options(name)
  )
  assert np.isfinite(result.points).all()

  def compute_mean_margin(cloud):
    logits = jax.vmap(model.exact, (None, 0))(cloud, jax.random.split(KEY, 64))
    return jax.vmap(attacks.Goal(label).margin)(logits).mean()

  margins = jax.jit(jax.vmap(compute_mean_margin))(np.stack([CLOUDS[0], result.points]))
  assert margins[1] < margins[0] - 0.1
  assert result.success == (result.prediction != label)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_nonadaptive_attack_ignores_the_defense_and_the_summary_records_the_setting(
  run_cli, tmp_path, pointnet
):
  flags = {
    "plain": "",
    "blind": "--defense=sor",
    "through": "--defense=sor --through_defense",
  }
  output = {n: run_cli(f"attack {ATTACK_FLAGS} {flags[n]} --out={n}") for n in flags}
  results = {name: np.load(tmp_path / name / "results.npz") for name in flags}
  np.testing.assert_array_equal(
    results["blind"]["adversarial"], results["plain"]["adversarial"]
  )
  assert "to which the attack is blind" in output["blind"]
  assert "which the attack goes through" in output["through"]
  assert results["through"]["success"].all()
  for name in ("blind", "through"):
    summary = json.loads((tmp_path / name / "summary.json").read_text())
    assert (summary["defense"], summary["defense_setting"]) == (
      "sor(k=2, alpha=1.1)",
      name,
    )
    assert summary["undefended_clean_accuracy"] == 1
    for clouds, classes in (
      ("clean", "clean_prediction"),
      ("adversarial", "prediction"),
    ):
      expected = defenses.sor(pointnet)(results[name][clouds]).argmax(-1)
      np.testing.assert_array_equal(results[name][classes], expected)
    rescored = json.loads(run_cli(f"score --results={name} --defense=sor --json"))
    assert rescored.pop("attacked_model") == summary["model"]
    assert rescored == {key: summary[key] for key in rescored}
  other = "score --results=through --defense=sor --defense_options=k=3"
  assert "blind" in run_cli(other)
