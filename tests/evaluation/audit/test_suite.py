"""The audit suite, on models whose robustness is known."""

import functools
import json

import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

import pcjax
from pcjax.evaluation.audit import suite
from tests.support import toys
from tests.support.evaluation_toys import OFFSETS, audit_model, make_mean_model
from tests.support.subprocesses import ROOT

EXPECTED_CURVE = [np.mean(epsilon < OFFSETS) for epsilon in suite.EPSILONS]
VARIANTS = {
  "exact_gradient": ({}, {}),
  "zero_gradient": ({"slope": 0}, {}),
  "negated_gradient": ({"slope": -1}, {}),
  "random": ({"noise": 2}, {"surrogate": None}),
}


@functools.cache
def audit_variant(name):
  parameters, settings = VARIANTS[name]
  return audit_model(make_mean_model(**parameters), **settings)


def get_curve(audit, name="by_epsilon"):
  return [entry["accuracy"] for entry in audit.summary[name]]


def extract_outputs(audit):
  outputs = {}
  for name in ("by_epsilon", "by_points"):
    minima = (row[name] or {} for row in audit.summary["rows"])
    outputs[f"{name}.attack"] = [minimum.get("attack") for minimum in minima]
    outputs[f"{name}.accuracy"] = get_curve(audit, name)
    for metric in ("points_changed", "l2_frobenius"):
      outputs[f"{name}.{metric}"] = getattr(audit, name).distortion[metric].tolist()
  return outputs


@pytest.mark.parametrize("variant", ["exact_gradient", "zero_gradient", "random"])
def test_results_change_only_with_version_or_revision(variant):
  """After a deliberate change, raise one and store `extract_outputs` under its name."""
  file = ROOT / f"tests/stored/suite_{suite.VERSION}_revision_{suite.REVISION}.json"
  stored = json.loads(file.read_text())[variant]
  expected = {
    name: values if name.endswith("attack") else pytest.approx(values, rel=2e-3)
    for name, values in stored.items()
  }
  assert extract_outputs(audit_variant(variant)) == expected


def assert_equal_audits(actual, expected):
  for name in ("checks", "by_epsilon", "by_points", "classes", "rows"):
    assert actual.summary[name] == expected.summary[name]
  np.testing.assert_array_equal(actual.by_epsilon.points, expected.by_epsilon.points)
  np.testing.assert_array_equal(actual.by_points.points, expected.by_points.points)


def test_audit_is_invariant_to_logit_scale():
  scaled = audit_model(make_mean_model(gain=100 * 2**-10))
  assert_equal_audits(scaled, audit_variant("exact_gradient"))


@pytest.mark.slow
def test_audit_of_nonlinear_model_is_invariant_to_logit_scale(quick_compile):
  first, second = toys.make_smooth_weights()
  scaled, unscaled = (
    pcjax.evaluate(model, toys.make_clouds(3), surrogate=model, progress=False)
    for scale in (2**-10, 1)
    for model in [Partial(toys.compute_smooth_logits, (first, scale * second))]
  )
  assert unscaled.accuracy(epsilon=0.002) > unscaled.accuracy(epsilon=0.18)
  assert_equal_audits(scaled, unscaled)


@pytest.mark.parametrize("branch_gain", [0, 2])
def test_quantized_model_fails_even_if_a_linear_branch_has_gradients(branch_gain):
  model = make_mean_model(step=2**-9, branch_gain=branch_gain)
  audit = audit_model(model, surrogate=None)
  assert audit.accuracy(epsilon=0.05) > 0.6 > EXPECTED_CURVE[4]
  assert "ineffective_attacks" in audit.summary["checks"]
  assert ("vanishing_gradients" in audit.summary["checks"]) == (branch_gain == 0)
  assert not audit.check_accuracy(0.6, epsilon=0.05)
  assert audit_model(model).accuracy(epsilon=0.05) == pytest.approx(EXPECTED_CURVE[4])


def test_curves_are_exact_and_clouds_respect_budgets():
  audit = audit_variant("exact_gradient")
  assert audit.summary["checks"] == {}
  assert get_curve(audit) == pytest.approx(EXPECTED_CURVE)
  assert audit.accuracy() == audit.summary["robust_accuracy"] == pytest.approx(4 / 9)
  interval = stats.binomtest(4, 9).proportion_ci(method="wilson")
  assert audit.summary["robust_accuracy_interval"] == pytest.approx(interval)
  for count in suite.POINT_COUNTS:
    mean_shift = 0.18 * min(count, toys.POINTS) / toys.POINTS
    assert audit.accuracy(points=count) <= np.mean(mean_shift < OFFSETS) + 1e-6
  for name, metric in (
    ("by_epsilon", "longest_move"),
    ("by_points", "points_changed"),
  ):
    run = getattr(audit, name)
    for row, entry in enumerate(audit.summary["rows"]):
      assert (run.adversarial[row, :, 0].mean() < 0) == (bool(entry[name]) or row == 0)
      budget = entry[name]["budget"] if entry[name] else 0
      assert run.distortion[metric][row] <= budget + 1e-6
    assert run.distortion["longest_move"].max() <= 0.18 + 1e-6
  assert audit.by_epsilon.mask.all()
  assert "removal" in {
    (r["by_points"] or {}).get("attack") for r in audit.summary["rows"]
  }


@pytest.mark.parametrize(
  ("variant", "failed_checks"),
  [
    ("zero_gradient", {"vanishing_gradients", "transfer_wins"}),
    ("negated_gradient", {"transfer_wins"}),
  ],
)
def test_transfer_attack_detects_gradient_masking(variant, failed_checks):
  audit = audit_variant(variant)
  assert audit.summary["checks"].keys() == failed_checks
  assert get_curve(audit) == pytest.approx(EXPECTED_CURVE)


def test_accuracy_near_chance_is_reported():
  assert "near_chance" in audit_model(make_mean_model(gain=-100)).summary["checks"]


def test_random_model_is_detected_and_averaged():
  audit = audit_variant("random")
  assert audit.summary["checks"].keys() == {"random", "no_transfer"}
  expected = [stats.norm.cdf(OFFSETS, e, 0.02).mean() for e in (0, *suite.EPSILONS)]
  actual = [audit.summary["clean_accuracy"], *get_curve(audit)]
  assert actual == pytest.approx(expected, abs=0.06)
  assert any(0 < row["clean_accuracy"] < 1 for row in audit.summary["rows"])
