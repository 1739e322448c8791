"""Sanity checks reject constant models and ineffective attacks at any threshold."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pcjax
from pcjax.data.coordinate_frame import Frame
from pcjax.data.dataset import Dataset
from pcjax.evaluation.audit import sanity_checks, suite
from pcjax.evaluation.audit.suite import SuiteResult
from pcjax.evaluation.statistics import Rate
from tests.support import toys
from tests.support.subprocesses import ROOT
from tests.support.toys import KEY

ELONGATED_CLOUDS = toys.make_clouds(4) * np.float32([1, 0.2, 0.2])


def compute_logits(bias, points, key):
  """The class is the longest axis, unless `bias` outweighs it."""
  return points.std(0) + bias


def run_checks(bias, labels, robust_count=0):
  """Returns the checks for clouds of which `robust_count` are never misclassified."""
  count = len(labels)
  model = pcjax.Classifier(Partial(compute_logits, jnp.float32(bias)))
  data = Dataset(
    ELONGATED_CLOUDS[:count], np.array(labels), None, ("",) * count, (Frame(),) * count
  )
  logits = np.asarray(model(data.clouds))
  accuracy = np.zeros((count, len(suite.EPSILONS) + len(suite.POINT_COUNTS)))
  accuracy[:robust_count] = 1
  clean = np.float32(logits.argmax(-1) == labels)
  result = SuiteResult(clean, accuracy, accuracy, None, None, None, np.ones(count))
  return sanity_checks.run_checks(model, data, logits, result, KEY, None)


@pytest.mark.parametrize("labels", [[0], [0, 0, 0, 0], [0, 0, 0, 1]])
def test_constant_model_is_invalid_even_if_attacks_succeed(labels):
  result = run_checks([5, 0, 0], labels)
  assert not result["valid"]
  assert result["invalid_reason"] == result["checks"]["single_class"]


@pytest.mark.parametrize("labels", [[0], [0, 0, 0, 0]])
def test_non_constant_model_is_valid_on_clouds_of_one_class(labels):
  expected = {"checks": {}, "valid": True, "invalid_reason": None}
  assert run_checks([0, 0, 0], labels) == expected


@pytest.mark.parametrize(("robust_count", "valid"), [(2, True), (3, False)])
def test_largest_budget_must_succeed_on_half_of_the_clouds(robust_count, valid):
  result = run_checks([0, 0, 0], [0, 0, 0, 0], robust_count)
  assert result["valid"] == valid
  assert valid or result["invalid_reason"].startswith("3 of 4 correct clouds stay")


def test_threshold_applies_to_stored_audit_of_revision_1():
  summary = pcjax.load_audit(ROOT / "tests/stored/audit_version_1").summary
  assert sanity_checks.check_accuracy(summary, 0.5)
  assert sanity_checks.check_accuracy(summary, 0.51).reason.endswith(
    "50.0%, below 51.0%."
  )
  unattacked = Rate.from_summary(summary, "clean_accuracy").to_summary("accuracy")
  curve = [entry | unattacked for entry in summary["by_epsilon"]]
  result = sanity_checks.check_accuracy(summary | {"by_epsilon": curve}, 0.5)
  assert not result
  assert "stay correct at ε = 0.18" in result.reason
  with pytest.raises(pcjax.InputError, match="min_accuracy"):
    sanity_checks.check_accuracy(summary, 50)


@pytest.mark.parametrize("cloud_count", [1, 29, 30])
def test_small_sample_gets_a_warning(cloud_count):
  warnings = sanity_checks.list_warnings({"checks": {}, "clouds": cloud_count})
  assert len(warnings) == (cloud_count < 30)
  assert all(text.startswith(f"With only {cloud_count} cloud") for text in warnings)
