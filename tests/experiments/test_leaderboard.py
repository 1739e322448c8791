"""The leaderboard and its page."""

import pytest

from experiments import leaderboard
from pcjax import InputError
from tests.support.subprocesses import ROOT


def test_documented_page_is_generated_from_the_committed_results(tmp_path):
  page_file = tmp_path / "page.md"
  leaderboard.main(
    [
      "--data=unused",
      f"--out={ROOT}/experiments/results",
      "--models=",
      f"--page={page_file}",
    ]
  )
  page = page_file.read_text(encoding="utf-8")
  assert page == (ROOT / "docs/benchmarks/leaderboard.md").read_text(encoding="utf-8")
  assert "Measured with release 0.5.0" in page


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_leaderboard_runs_at_smoke_scale(shared, tmp_path):
  flags = f"--data={shared}/data/modelnet40", f"--out={tmp_path}", "--models=pointnet"
  leaderboard.main([*flags, "--limit=2", "--rival=ifgm", "--scale=smoke"])
  entry = leaderboard.load_entries(tmp_path / "leaderboard.json")["pointnet"]
  assert entry["surrogate"] == "pointnet"
  assert entry["by_epsilon"][-1]["accuracy"] == entry["by_points"][-1]["accuracy"] == 0
  assert entry["rivals_by_epsilon"]["ifgm"]["only_it"] == 0
  assert "| `pointnet` |" in (tmp_path / "leaderboard.md").read_text(encoding="utf-8")
  with pytest.raises(InputError, match="another suite version or --limit"):
    leaderboard.main([*flags, "--limit=3"])
