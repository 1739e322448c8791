"""The names of models in summaries."""

import json

import numpy as np

import pcjax
from pcjax.models import checkpoints
from tests.support import toys

CLEAN, LABELS = toys.make_clouds(2), np.zeros(2, int)


def classify_by_mean(points):
  return points.mean(0)


def test_a_summary_names_the_members_of_an_ensemble_and_their_defenses():
  defended = pcjax.defenses.srs(pcjax.as_classifier(classify_by_mean, name="b"), drop=8)
  summary = pcjax.score([classify_by_mean, defended], CLEAN, CLEAN, LABELS)
  expected = "ensemble (mean logits) of classify_by_mean, [b behind srs(drop=8"
  assert summary["model"].startswith(expected)


def test_a_checkpoint_is_named_without_its_parent_directories(tmp_path, monkeypatch):
  record, arrays = checkpoints.load_checkpoint("pointnet", "classifier")
  checkpoints.save_checkpoint(
    tmp_path / "mine", record | {"imported_from": "best.t7"}, arrays
  )
  monkeypatch.chdir(tmp_path / "mine")
  for source in (tmp_path / "mine", "."):
    name = pcjax.load_model(source).name
    assert name == "pointnet (checkpoint mine, imported from best.t7)"


def test_score_names_the_scored_and_the_attacked_model(run_cli, tmp_path):
  (tmp_path / "toy.py").write_text(
    "import pcjax\n"
    "a, b = (\n"
    "  pcjax.as_classifier(lambda p: p.mean(0), name=name, num_points=64)\n"
    "  for name in ('first', 'second')\n"
    ")\n"
  )
  (tmp_path / "run").mkdir()
  arrays = {"clean": CLEAN, "adversarial": CLEAN, "mask": np.ones((2, 64), bool)}
  arrays |= {"label": LABELS, "name": ["x", "y"], "pcjax_format_version": 1}
  np.savez(tmp_path / "run/results.npz", **arrays)
  stored = {"attack": "pgd", "model": None, "settings": {"model": "/data/surrogate"}}
  (tmp_path / "run/summary.json").write_text(json.dumps(stored))
  lines = run_cli("score --results=run --model=toy:a,toy:b").splitlines()
  assert lines[1] == "Attacked model: surrogate"
  assert lines[2].startswith("Model: ensemble (mean logits) of ")
  assert "first" in lines[2] and "second" in lines[2]
