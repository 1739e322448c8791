"""The experiments that write one JSON report, at smoke size."""

import json

import pytest

import pcjax
from experiments import (
  attack_times,
  baselines,
  defense_rates,
  departures,
  model_steps,
  query_attacks,
  scan_artifacts,
  survey,
)
from pcjax.runtime import hardware
from tests.support.subprocesses import get_quick_environment

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compile")]


@pytest.fixture
def run_report(tmp_path):
  """Runs an experiment in this process, and returns its report."""

  def run_experiment(module, *flags, name=None):
    module.main(["--smoke", f"--out={tmp_path}", *flags])
    name = name or module.__name__.removeprefix("experiments.")
    return json.loads((tmp_path / f"{name}.json").read_text())

  return run_experiment


@pytest.fixture
def data_flag(shared):
  return f"--data={shared}/data/modelnet40"


def test_scan_artifacts_cost_accuracy_only_without_preparation(run_report, data_flag):
  flags = data_flag, "--models=pointnet"
  report = run_report(scan_artifacts, *flags, name="scan_artifacts_test")
  rows = {row["artifact"]: row for row in report["rows"]}
  missing_returns = rows["50% missing returns"]
  assert missing_returns["default"] == rows["none"]["default"]
  assert missing_returns["unprepared"] != missing_returns["default"]


def test_survey_times_each_available_interface(run_report, monkeypatch):
  for name, value in get_quick_environment().items():
    monkeypatch.setenv(name, value)
  report = run_report(survey, "--subjects=defense/sor,metric/emd")
  interfaces = {
    name: [row["interface"] for row in report[name]] for name in report if "/" in name
  }
  assert interfaces == {
    "defense/sor": ["function", "run", "command"],
    "metric/emd": ["function"],
  }


def test_model_steps_times_the_bundled_and_published_sizes(run_report):
  report = run_report(model_steps, "--models=pointnet2")["pointnet2"]
  assert report["bundled"]["parameters"] < report["published"]["parameters"]


def test_departures_scores_each_variant(run_report, data_flag):
  flags = data_flag, "--attack=cfg", "--options=steps=1", "--limit=2"
  report = run_report(departures, *flags, name="cfg_departures")
  assert report["options"]["steps"] == 1
  for variant in departures.VARIANTS["cfg"]:
    assert report[variant]["pointnet"]["clean_accuracy_counts"] == [2, 2]


def test_baselines_scores_each_attack_on_each_target(run_report, data_flag):
  names = "shape_adv", "mat_adv", "pgd", "rand_occ"
  report = run_report(baselines, data_flag, f"--attacks={','.join(names)}", "--limit=2")
  assert all(report[name]["success_rate_all_counts"][1] == 2 for name in names)
  assert report["mat_adv"]["attack"] == "mat_adv (approximation)"
  for target in ("srs", "sor", "dup_net", "pointnet_at", "dgcnn"):
    count, total = report["pgd"]["blind"][f"{target}_counts"]
    assert 0 <= count <= total <= 2 and total


def test_query_attacks_reports_the_query_counts(run_report, data_flag):
  flags = data_flag, "--attack=simba", "--limit=1"
  report = run_report(query_attacks, *flags, name="simba")
  assert 2 < report["queries"]["total"] <= 20


def test_attack_times_excludes_the_first_batch_and_keeps_its_report(
  run_report, data_flag
):
  report = run_report(attack_times, data_flag, "--attacks=ifgm")
  assert report["ifgm"]["clouds"] == 2 * hardware.get_core_count()
  with pytest.raises(pcjax.InputError, match="pass --overwrite"):
    run_report(attack_times, data_flag, "--attacks=ifgm")


def test_adaptive_attack_is_at_least_as_successful_on_each_defense(
  run_report, data_flag
):
  report = run_report(defense_rates, data_flag, "--limit=2")
  for name in ("none", "srs", "sor", "dup_net", "pointnet_at"):
    assert (
      report[name]["through"]["success_rate"] >= report[name]["blind"]["success_rate"]
    )
  assert report["sor"]["through"]["success_rate"] == 1
