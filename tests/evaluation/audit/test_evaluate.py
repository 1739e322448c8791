"""`pcjax.evaluate` and its command: resuming, stored audits, errors, exit statuses."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import pcjax
from pcjax import InputError
from pcjax.cli.main import main
from pcjax.evaluation import results
from pcjax.runtime import batching
from tests.support import toys
from tests.support.evaluation_toys import (
  CLOUDS,
  LABELS,
  audit_model,
  make_mean_model,
)
from tests.support.subprocesses import ROOT


def test_audit_resumes_and_rejects_other_settings(tmp_path, monkeypatch):
  stream_rows, start_indices = batching.stream_rows, []

  def interrupt_stream(function, rows, **settings):
    batches = stream_rows(function, rows, **settings)
    if "start" in settings:
      start_indices.append(settings["start"])
    for index, batch in enumerate(batches):
      if "start" in settings and start_indices == [0] and index == 3:
        raise KeyboardInterrupt
      yield batch

  uninterrupted = audit_model(make_mean_model())
  monkeypatch.setattr(batching, "stream_rows", interrupt_stream)
  with pytest.raises(KeyboardInterrupt):
    audit_model(make_mean_model(), out=tmp_path)
  with pytest.raises(InputError, match="other data or settings: model"):
    audit_model(make_mean_model(gain=50), out=tmp_path)
  audit_model(make_mean_model(), out=tmp_path)
  for audit in (
    audit_model(make_mean_model(), out=tmp_path),
    pcjax.load_audit(tmp_path),
  ):
    assert audit.summary["rows"] == uninterrupted.summary["rows"]
    np.testing.assert_array_equal(
      audit.by_points.points, uninterrupted.by_points.points
    )
  assert start_indices == [0, 3]
  with pytest.raises(InputError, match="not empty"):
    audit_model(make_mean_model(), out=tmp_path, key=jax.random.key(1))


def test_load_audit_reads_version_1_and_rejects_version_2(tmp_path):
  shutil.copytree(ROOT / "tests/stored/audit_version_1", tmp_path, dirs_exist_ok=True)
  audit = pcjax.load_audit(tmp_path)
  assert (audit.accuracy(epsilon=0.02), len(audit.by_points)) == (0.5, 2)
  (tmp_path / "audit.json").write_text(json.dumps({"format_version": 2}))
  with pytest.raises(InputError, match="upgrade"):
    pcjax.load_audit(tmp_path)


def test_evaluate_rejects_invalid_input():
  data = pcjax.sample_shapes(num_points=toys.POINTS)
  for arguments, settings, message in (
    ((make_mean_model(), CLOUDS[0]), {}, r"shape \[B, N, 3\]"),
    ((make_mean_model(), CLOUDS, LABELS[1:]), {}, "label"),
    ((make_mean_model(), data, LABELS), {}, "its own labels"),
    ((make_mean_model(gain=np.nan), CLOUDS), {}, "not finite"),
    (
      (make_mean_model(), CLOUDS),
      {"surrogate": toys.make_smooth_model()},
      "has 4 classes",
    ),
    (
      (dataclasses.replace(make_mean_model(), normalization="none"), data),
      {},
      "normalization",
    ),
  ):
    with pytest.raises(InputError, match=message):
      pcjax.evaluate(*arguments, **settings)


def make_exact_model():
  return make_mean_model()


def make_masked_model():
  return make_mean_model(slope=0)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_exit_status_depends_on_accuracy_and_sanity_checks(tmp_path, capsys):
  data = tmp_path / "clouds"  # A run's clouds are read without normalization.
  stored = pcjax.load_results(ROOT / "tests/stored/audit_version_1/by_points")
  data.mkdir()
  results.write_results(data, dataclasses.replace(stored, adversarial=stored.clean))

  def run_command(model, *flags):
    paths = f"--data={data}", f"--out={tmp_path / model}"
    return main(["evaluate", f"--model={__name__}:{model}", *paths, *flags])

  assert run_command("make_exact_model") == 0
  output = capsys.readouterr().out
  assert "Transfer is left out: no bundled model" in output
  assert (
    "With only 2 clouds, an accuracy of 50% has a 95% interval from 9% to 91%" in output
  )
  summary = json.loads((tmp_path / "make_exact_model/audit.json").read_text())
  assert summary["robust_accuracy"] == 0.5
  assert run_command("make_exact_model", "--fail_below=0.5") == 0
  assert run_command("make_exact_model", "--fail_below=0.51") == 1
  assert run_command("make_exact_model", "--fail_below=0.5", "--at_points=128") == 1
  assert run_command("make_masked_model", "--fail_below=0.1") == 1
  assert "a check puts it in doubt" in capsys.readouterr().out
  for flags, message in (
    (["--fail_below=50"], "a fraction"),
    (["--fail_below=nan"], "a fraction"),
    (["--at_points=4"], "need --fail_below"),
    (["--fail_below=0.5", "--at_epsilon=0.03"], "It has 0.002, 0.005"),
    (["--seed=1"], "not empty"),
  ):
    assert run_command("make_exact_model", *flags) == 2
    assert message in capsys.readouterr().err
