"""`pcjax.score`: rates and distortion of clouds of any size."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import pcjax
from pcjax import InputError, attacks
from pcjax.evaluation import scoring
from tests.support import toys
from tests.support.toys import KEY

CLEAN = toys.make_clouds(4)
LABELS = [0] * 4


def classify_by_extent(points):
  """Class 1 once a point is beyond x = 2, or the highest one is gone."""
  is_top_removed = jnp.abs(points[:, 1].max() - CLEAN[..., 1].max(1)).min() > 0
  return jnp.stack([0.5, jnp.float32(is_top_removed | (points[:, 0].max() > 2))])


def test_clouds_may_have_removed_or_added_points():
  by_height = [cloud[np.argsort(cloud[:, 1])] for cloud in CLEAN]
  ragged = [
    by_height[0][:50],
    by_height[1][20:],
    np.vstack([CLEAN[2], [[3, 0, 0]] * 2]),
    CLEAN[3],
  ]
  summary = pcjax.score(classify_by_extent, CLEAN, ragged, LABELS)
  assert summary["success_rate_counts"] == (2, 4)
  mean = summary["distortion"]
  assert mean["points_changed"] == (14 + 2) / 2
  assert mean["emd"] is mean["l2_mean"] is None
  expected = [pcjax.metrics.chamfer(CLEAN[row], ragged[row]) for row in (0, 2)]
  assert mean["chamfer"] == pytest.approx(np.mean(expected), rel=1e-5)


def test_removal_scores_alike_as_a_result_as_a_mask_and_as_shorter_clouds():
  model, clean = toys.make_low_margin_model(CLEAN[0]), CLEAN[:1]
  result = pcjax.run(attacks.high_sal, model, clean, [0], KEY, max_points=12)
  nan_filled = np.where(result.mask[..., None], clean, np.nan)
  as_result = pcjax.score(model, clean, result.points, [0])
  assert as_result["distortion"]["points_changed"] == 12
  assert as_result["distortion"]["l2_frobenius"] == 0
  assert pcjax.score(model, clean, nan_filled, [0], mask=result.mask) == as_result
  shorter = pcjax.score(model, clean, clean[:, result.mask[0]], [0])["distortion"]
  for name in ("chamfer", "hausdorff", "regularity", "curvature", "points_changed"):
    assert shorter[name] == pytest.approx(as_result["distortion"][name], rel=1e-5)


@pytest.mark.parametrize(
  ("overrides", "message"),
  [
    ({"adversarial": CLEAN[:3]}, "4 clean clouds, but 3"),
    ({"adversarial": CLEAN[0]}, r"\[B, M, 3\]"),
    ({"adversarial": CLEAN.transpose(0, 2, 1)}, r"shape \[M, 3\].*not \[3, 64\]"),
    ({"adversarial": CLEAN[:, :0]}, "M from 1"),
    ({"mask": np.ones((3, 64), bool)}, "a row for each"),
    ({"mask": np.zeros((4, 64), bool)}, "at least one true"),
    ({"mask": np.tile(np.arange(64), (4, 1))}, "64 booleans"),
  ],
)
def test_score_rejects_invalid_input(overrides, message):
  with pytest.raises(InputError, match=message):
    pcjax.score(
      classify_by_extent, CLEAN, **{"adversarial": CLEAN, "labels": LABELS} | overrides
    )


@pytest.mark.parametrize("batch_size", [1, 4, 32])
def test_the_last_batch_is_scored_and_its_padding_is_not(batch_size):
  clean = np.resize(CLEAN, (10, 64, 3))

  def move_first_point(model, points, label, key):  # Returns only the points.
    return points.at[0, 0].set(
      jnp.where(points[0, 0] == CLEAN[1, 0, 0], 3, points[0, 0])
    )

  result = pcjax.run(
    move_first_point, classify_by_extent, clean, [0] * 10, KEY, batch_size=batch_size
  )
  assert np.flatnonzero(result.success).tolist() == [1, 5, 9]
  summary = pcjax.score(classify_by_extent, clean, result.points, [0] * 10)
  assert summary["success_rate_counts"] == (3, 10)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_success_is_recomputed_from_the_points(run_cli, tmp_path):
  (tmp_path / "false_success.py").write_text(
    "import jax.numpy as jnp, pcjax\n"
    "def add_points(model, points, label, key):\n"
    "  points = jnp.concatenate([points, points[:8] + 1e-3])\n"
    "  mask = jnp.ones(len(points), bool)\n"
    "  return pcjax.attacks.AttackResult(points, mask, label + 1, jnp.array(True))\n"
  )
  output = run_cli("attack --attack=false_success:add_points --limit=2 --out=run")
  assert "correct when clean: 0.0% (0/2" in output
  assert np.load(tmp_path / "run/results.npz")["adversarial"].shape == (2, 1032, 3)
  assert "correct when clean: 0.0% (0/2" in run_cli("score --results=run")


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_a_removal_run_is_stored_drawn_and_rescored(run_cli, tmp_path):
  output = run_cli(
    "attack --attack=high_sal --options=max_points=700 --limit=2 --out=run"
  )
  assert "700.0 points" in output
  assert "EMD" not in output
  summary = json.loads((tmp_path / "run/summary.json").read_text())
  rescored = json.loads(run_cli("score --results=run --json"))
  assert rescored.pop("attacked_model") == summary["model"]
  assert rescored == {name: summary[name] for name in rescored}
  assert "squared" in summary["convention"]


def classify_by_first_coordinate(points):
  return jnp.stack([0.0, points[0, 0]])


def test_rates_count_the_clouds_that_were_correct():
  clean = np.zeros((10, 32, 3), np.float32)
  clean[:, 0, 0] = [1, 1] + [-1] * 8
  adversarial = clean.copy()
  adversarial[2:6, 0, 0], adversarial[9, :2, 0] = 2, [1, np.nan]
  summary = pcjax.score(classify_by_first_coordinate, clean, adversarial, [0] * 10)
  rates = [
    summary[name] for name in ("clean_accuracy", "success_rate", "success_rate_all")
  ]
  assert rates == [0.8, 0.5, 0.6]
  assert summary["success_rate_counts"] == (4, 8)
  del summary["distortion"]["regularity"], summary["distortion"]["curvature"]
  assert summary["distortion"] == {
    "emd": 3 / 32,
    "chamfer": 4 / 32,
    "hausdorff": 4,
    "l2_frobenius": 3,
    "l2_mean": 3 / 32,
    "longest_move": 3,
    "points_changed": 1,
  }


def test_undefined_rates_are_none():
  clean = np.ones((3, 32, 3), np.float32)
  all_wrong = pcjax.score(classify_by_first_coordinate, clean, clean, [0] * 3)
  own_class = pcjax.score(classify_by_first_coordinate, clean, clean, [1] * 3, target=1)
  for summary in (all_wrong, own_class):
    assert summary["success_rate"] is None
    assert summary["success_rate_interval"] is None
    assert summary["distortion"] is None


def test_query_statistics_exclude_clean_mistakes_and_failures():
  correct, success = np.array([[0, 1, 1, 1, 1], [1, 1, 1, 1, 0]], bool)
  outcomes = scoring.Outcomes(correct, np.ones(5, bool), success)
  assert scoring.summarize_queries(outcomes, np.array([2, 10, 11, 99, 250])) == {
    "total": 372,
    "median": 11,
    "mean": 40,
    "success_rate_within": {"10": 0.25, "30": 0.5, "100": 0.75, "250": 0.75},
  }
  mistakes = outcomes.select_clouds(~correct)
  assert scoring.summarize_queries(mistakes, np.array([2]))["median"] is None
