"""`evaluate` reuses a finished audit. tests/evaluation tests the audit itself."""

import shutil
from pathlib import Path

import pcjax
from pcjax.evaluation.audit import suite
from pcjax.storage import resumable_job
from tests.support.toy_runs import write_attack_inputs


def test_finished_audit_is_reused_with_a_notice(run_cli, tmp_path, monkeypatch):
  stored_audit = Path(__file__).parents[1] / "stored/audit_version_1"
  cloud_count = len(pcjax.load_audit(stored_audit).by_points.label)
  shutil.copytree(stored_audit, tmp_path / "audit")
  write_attack_inputs(tmp_path)
  command = "evaluate --model=toy:build_model --data=clouds.npy --surrogate=none"
  command += f" --limit={cloud_count} --out=audit"
  assert "other data or settings" in run_cli(command, 2)
  monkeypatch.setattr(resumable_job, "find_differences", lambda *_: [])
  monkeypatch.delattr(suite, "run_suite")
  notice = f"Reused the stored results of {cloud_count} of {cloud_count} clouds"
  assert notice in run_cli(command)
  assert "Reused" not in str(pcjax.load_audit(tmp_path / "audit"))
