"""`scp_physical` from the command line to a patch that is scanned again."""

import csv
import json
import shutil

import pytest
import trimesh

import pcjax


@pytest.mark.slow
def test_command_writes_a_patch_that_succeeds_on_new_mesh_samples(
  run_cli, pointnet, shared, tmp_path
):
  bed = trimesh.load(shared / "files/modelnet_bed_0001.off", force="mesh")
  bed.apply_scale(25.4).apply_translation((4e6, 5e6, 0)).export(tmp_path / "bed.off")
  output = run_cli("attack --attack=scp_physical --data=bed.off --out=run")
  summary = json.loads((tmp_path / "run/summary.json").read_text())
  assert summary["rescan_success_rate"] > 0.8
  for text in (output, (tmp_path / "run/report.html").read_text()):
    assert "Success on those scans with the patch" in text
  [row] = csv.DictReader((tmp_path / "run/clouds.csv").read_text().splitlines())
  assert int(row["rescans_fooled"]) == summary["rescan_success_rate_counts"][0]

  patch = trimesh.load(tmp_path / "run/patches/0000_bed.stl")
  assert patch.is_watertight
  trimesh.util.concatenate(bed, patch).export(tmp_path / "patched.off")
  is_adversarial = [
    pointnet(pcjax.load_cloud(tmp_path / "patched.off", seed=seed)).argmax()
    != pointnet.class_names.index("bed")
    for seed in range(10)
  ]
  assert sum(is_adversarial) >= 7

  shutil.copy(tmp_path / "run/patches/0000_bed.stl", tmp_path / "run/patches/mine.stl")
  run_cli("attack --attack=ifgm --data=bed.off --out=run --overwrite")
  assert [file.name for file in (tmp_path / "run/patches").iterdir()] == ["mine.stl"]
