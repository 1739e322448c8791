"""Scales, the run cache, and resuming a table."""

import dataclasses
import re
import shutil
import types

import pytest

import pcjax
from experiments.common import runs, scp_tables, table_runner
from experiments.common.runs import Run
from experiments.common.scales import SCALES
from experiments.common.tables import Column, Row, Table, create_rate_column
from pcjax.data.class_names import PUBLIC_CLASS_NAMES
from pcjax.models import checkpoints, registry
from tests.support import toys
from tests.support.subprocesses import ROOT

CPU = SCALES["cpu"]


@pytest.mark.parametrize(
  ("full", "expected"), [(2000, 400), (500, 100), (200, 100), (50, 50), (0, 0)]
)
def test_only_non_primary_runs_have_reduced_steps(full, expected):
  options = {"steps": full, "rounds": 10}
  assert CPU.limit_options(options, full_steps=False) == {
    "steps": expected,
    "rounds": 10,
  }
  assert CPU.limit_options(options, full_steps=True) == options
  assert SCALES["paper"].limit_options(options, full_steps=False) == options


def test_mini_pert_keeps_its_full_steps(tmp_path):
  shapes = pcjax.sample_shapes()
  cache = runs.RunCache(
    tmp_path, types.SimpleNamespace(test=shapes, samples=shapes), CPU
  )
  assert cache.format_steps(Run("mini_pert")) == "250"
  assert cache.format_steps(Run("sparse")) == "100 of 250"


def write_untrained_pointnet(directory, seed):
  network = registry.build_network(
    "pointnet", {"num_classes": 15, "transforms": 0}, seed
  )
  record = checkpoints.read_record(ROOT / "weights/pointnet")
  record |= {
    "config": network.config,
    "class_names": PUBLIC_CLASS_NAMES["scanobjectnn"],
  }
  checkpoints.save_checkpoint(
    directory / "pointnet", record, checkpoints.get_weights(network)
  )


def run_table(
  root, cloud_count, name="first", scale=CPU, has_weights=True, overwrite=False
):
  """Runs a one-row table on ScanObjectNN's layout, and returns the row's record."""
  row = Row(
    ("pointnet", "pgd"), Run("pgd", options={"steps": 2}), {"at": "pointnet_at"}
  )
  columns = (
    scp_tables.SUCCESS,
    create_rate_column("AT", "at"),
    Column("CD", "all/chamfer"),
  )
  table = Table("scp_2", "Table 2", ("Model", "Attack"), [row], columns)
  experiment = table_runner.Experiment(name, "Title", lambda scale: [table])
  scale = dataclasses.replace(scale, pointnet_clouds=cloud_count)
  weights_directory = root / "weights" if has_weights else None
  cache = table_runner.open_cache(
    root / "scans", root / "out", scale, weights_directory
  )
  section = table_runner.run_experiment(experiment, cache, root / "out", overwrite)
  return section["scp_2"]["pointnet / pgd"]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_tables_reuse_runs_and_reject_mismatched_records(tmp_path, monkeypatch):
  toys.write_scans(tmp_path / "scans")
  write_untrained_pointnet(tmp_path / "weights", seed=0)
  stream_results, attacked_counts = runs.runner.stream_results, []

  def record_count(*args, start):
    attacked_counts.append(len(args[2]) - start)
    return stream_results(*args, start=start)

  monkeypatch.setattr(runs.runner, "stream_results", record_count)
  first = run_table(tmp_path, 3)
  assert first["paper"] == {"success": 1}
  assert run_table(tmp_path, 15, "longer")["figures"]["success"]["counts"][1] > 0
  assert run_table(tmp_path, 3, "repeated") == first
  shutil.rmtree(tmp_path / "out/runs")
  assert run_table(tmp_path, 3)["identity"] == first["identity"]
  assert attacked_counts == [3, 12]

  page = (tmp_path / "out/longer.md").read_text()
  assert "| pointnet | pgd |  |  | not measured [100] | not measured" in page
  assert re.search(
    r"\| 15 \| 2 \| \*\*[\d.]+\*\* \(\d+/\d+; .+\) \[100\] \| not measured", page
  )

  stored = (tmp_path / "out/first.json").read_bytes()
  shutil.rmtree(tmp_path / "weights")
  write_untrained_pointnet(tmp_path / "weights", seed=1)
  for changes, message in (
    ({"has_weights": False}, "No bundled classifier is trained on ScanObjectNN"),
    ({"scale": SCALES["smoke"]}, "has the scale cpu, not smoke"),
    ({}, "from other weights"),
  ):
    with pytest.raises(pcjax.InputError, match=message):
      run_table(tmp_path, 3, **changes)
  assert (tmp_path / "out/first.json").read_bytes() == stored
  assert run_table(tmp_path, 3, overwrite=True)["identity"] != first["identity"]
