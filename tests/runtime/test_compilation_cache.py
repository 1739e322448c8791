"""The persistent compilation cache of the command line."""

import os

import pytest

from pcjax.runtime import compilation_cache
from tests.support.subprocesses import ROOT, run_python


def test_least_recently_used_entries_are_evicted(tmp_path, monkeypatch):
  monkeypatch.setattr(compilation_cache, "_MAX_BYTES", 25)
  for age in range(4):
    (entry := tmp_path / f"{age}-cache").write_bytes(bytes(10))
    os.utime(entry, (1000 - age, 0))
  compilation_cache._evict_entries(tmp_path)
  assert sorted(entry.name[0] for entry in tmp_path.glob("*-cache")) == ["0", "1"]


@pytest.mark.slow
def test_second_command_compiles_nothing_and_replaces_a_corrupt_entry(tmp_path):
  flags = "--attack=cosa", "--options=steps=2", "--limit=1", "--out=run", "--overwrite"
  environment = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
  program = (
    "import jax, pcjax.cli.main as command; events = []; "
    "jax.monitoring.register_event_listener(lambda name, **_: events.append(name)); "
    "command.main(); prefix = '/jax/compilation_cache/'; print(events.count(prefix + "
    "'compile_requests_use_cache') - events.count(prefix + 'cache_hits'))"
  )

  def count_compilations():
    stdout = run_python("-c", program, "attack", *flags, cwd=tmp_path, **environment)
    return int(stdout.split()[-1])

  assert count_compilations() > 3
  entry = min(tmp_path.glob("pcjax/*/*_freeze_exact_and_fast*"))
  entry.write_bytes(entry.read_bytes()[:100])
  assert [count_compilations(), count_compilations()] == [1, 0]
  assert entry.parent.stat().st_mode & 0o077 == 0
