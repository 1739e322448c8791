"""The table experiments: their definitions, stored results and smoke runs."""

import csv
import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import pcjax
from experiments import render_tables, scp_cooperation
from experiments.common import table_runner
from experiments.common.assets import DATASETS
from experiments.common.scales import SCALES
from tests.support import toys
from tests.support.subprocesses import ROOT, run_python

EXPERIMENTS = render_tables.import_experiments()
RESULTS_DIRECTORY = ROOT / "experiments/results/cpu"


@pytest.fixture(scope="module")
def tables():
  return {
    table.name: table
    for experiment in EXPERIMENTS.values()
    for table in experiment.build_tables(SCALES["cpu"])
  }


def test_each_published_value_has_a_row_and_a_column(tables):
  files = list(ROOT.glob("experiments/common/published/*.csv"))
  assert (len(EXPERIMENTS), len(files)) == (14, 11)
  for file in files:
    table, lines = tables[file.stem], file.read_text().splitlines()[1:]
    value_count = sum(bool(cell) for line in csv.reader(lines) for cell in line[2:])
    values = [
      table.get_published_values(name, row) for name in DATASETS for row in table.rows
    ]
    assert sum(map(len, values)) == value_count, file.name
  first_row = tables["cosa_1"].get_published_values(
    "ModelNet40", tables["cosa_1"].rows[0]
  )
  assert (first_row["transfer"], first_row["all/chamfer"]) == pytest.approx(
    (0.555, 1.749e-3)
  )


def test_row_names_are_unique_and_comparisons_refer_to_them(tables):
  for table in tables.values():
    names = {row.name for row in table.rows}
    assert len(names) == len(table.rows), table.name
    for comparison in table.comparisons:
      assert {name for pair in comparison.row_pairs for name in pair} <= names


def test_each_committed_record_has_a_row(tables):
  for name in EXPERIMENTS:
    stored = json.loads(
      (RESULTS_DIRECTORY / f"{name}.json").read_text(encoding="utf-8")
    )
    for table_name, records in stored["results"]["ModelNet40"].items():
      assert records.keys() <= {row.name for row in tables[table_name].rows}


def test_committed_pages_are_generated_from_the_committed_json(tmp_path):
  shutil.copytree(
    RESULTS_DIRECTORY, tmp_path / "cpu", ignore=shutil.ignore_patterns("*.md", "runs")
  )
  render_tables.main([f"--out={tmp_path / 'cpu'}"])
  for name in EXPERIMENTS:
    page = (tmp_path / f"cpu/{name}.md").read_text(encoding="utf-8")
    assert page == (RESULTS_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")
    assert "Measured with release" in page


@pytest.mark.parametrize(("curvature", "expected"), [(0.0, 0), (5.0, 1), (-5.0, -1)])
def test_pairs_cooperate_where_the_loss_is_concave(curvature, expected):
  clean = np.zeros((toys.POINTS, 3), np.float32)
  adversarial = clean.copy()
  adversarial[[3, 9], 0] = 0.5, -0.3

  def compute_logits(points):
    return jnp.stack([0.0, 9 * points[:, 0].sum() + curvature * (points**2).sum()])

  signs = scp_cooperation.classify_pairs(
    pcjax.as_classifier(compute_logits), clean, adversarial, 0
  )
  assert signs["odds"].tolist() == [[0, expected], [expected, 0]]
  assert signs["loss"].tolist() == [[0, 1], [1, 0]]  # Independent of the curvature.


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize(
  "prefixes", [("cosa", "own_transfer"), ("scp", "own_sparse")], ids="+".join
)
def test_every_experiment_runs_at_smoke_scale(shared, tmp_path, prefixes):
  """The experiments of a group share one cache, and thus runs and compiled programs."""
  data_path = shared / "data/modelnet40"
  cache = table_runner.open_cache(data_path, tmp_path, SCALES["smoke"])
  names = [name for name in EXPERIMENTS if name.startswith(prefixes)]
  for name in names:
    section = table_runner.run_experiment(EXPERIMENTS[name], cache, tmp_path)
    stored = json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8"))
    for table in EXPERIMENTS[name].build_tables(cache.scale):
      assert list(section[table.name]) == [row.name for row in table.rows]
      measured = {
        key for record in section[table.name].values() for key in record["figures"]
      }
      assert {column.key for column in table.columns} - measured <= {
        "pct",
        "pointmamba",
        "unseen",
      }
      assert bool(stored["sign_tests"]["ModelNet40"].get(table.name)) == bool(
        table.comparisons
      )
    page = (tmp_path / f"{name}.md").read_text(encoding="utf-8")
    for image in re.findall(r"\]\((.*\.png)\)", page):
      assert (tmp_path / image).stat().st_size > 5000

  # As a program, the last experiment finds all its rows and measures none.
  flags = "--scale=smoke", f"--data={data_path}", f"--out={tmp_path}"
  assert run_python("-m", f"experiments.{name}", *flags).startswith("Wrote")
  assert json.loads((tmp_path / f"{name}.json").read_text(encoding="utf-8")) == stored
