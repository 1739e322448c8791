"""The install cell of the notebooks."""

import importlib.util
import json
import shlex

import pytest

from tests.support.subprocesses import ROOT


@pytest.mark.parametrize(
  "notebook", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem
)
@pytest.mark.parametrize(
  ("plugin", "expected"),
  [
    (None, [".."]),
    ("jax_cuda12_plugin", ["..", "jax[cuda12]"]),
    ("jax_cuda13_plugin", ["..", "jax[cuda13]"]),
  ],
)
def test_install_cell_upgrades_the_cuda_plugin_with_jax(
  monkeypatch, notebook, plugin, expected
):
  cells = json.loads(notebook.read_text())["cells"]
  source = next(
    "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"
  )
  lines = [line.partition("%pip install --quiet ") for line in source.splitlines()]
  program = "\n".join(
    f"{prefix}commands.append(f{arguments!r})" if magic else prefix
    for prefix, magic, arguments in lines
  )
  commands = []
  with monkeypatch.context() as patch:
    patch.setattr(importlib.util, "find_spec", lambda name: name in (plugin, "torch"))
    exec(program, {"commands": commands})
  assert list(map(shlex.split, commands)) == [expected]
