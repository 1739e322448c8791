"""The hash of an object changes with the code and data that it reaches."""

import importlib
import sys
import types

import pytest

from pcjax.storage.object_graph import hash_object_graph


@pytest.mark.parametrize(
  "source",
  [
    "import helper\ndef run(): return helper.apply()",
    "from helper import apply\ndef run(): return apply()",
    "import helper\ndef run(): return getattr(helper, 'app' + 'ly')()",
    "def run():\n  import helper\n  return helper.apply()",
  ],
)
def test_object_graph_follows_imports(tmp_path, monkeypatch, source):
  digests = []
  for index, value in enumerate((1, 1, 2)):
    (directory := tmp_path / str(index)).mkdir()
    (directory / "helper.py").write_text(f"def apply(): return {value}")
    (directory / "entry.py").write_text(source)
    monkeypatch.syspath_prepend(directory)
    digests.append(hash_object_graph(importlib.import_module("entry").run))
    for name in ("entry", "helper"):
      sys.modules.pop(name, None)
  assert digests[0] == digests[1] != digests[2]


def test_object_graph_handles_cycles():
  first, second = (types.SimpleNamespace(value=value) for value in (1, 2))
  first.parent, second.parent = first, second
  assert hash_object_graph(first) != hash_object_graph(second)
