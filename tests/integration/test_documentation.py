"""The links of every page, and its examples, run alone in an empty directory."""

import re

import nbclient
import nbformat
import numpy as np
import pytest

from tests.support import toys
from tests.support.subprocesses import ROOT, get_quick_environment, run_python
from tools import generate_reference

pytestmark = pytest.mark.usefixtures("quick_compile")

# The reader supplies these files, so the README's examples must not name one.
USER_FILES = {
  "bed.off": "files/modelnet_bed_0001.off",
}
PAGES = [
  str(path.relative_to(ROOT))
  for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]
PYTHON_PAGES = [page for page in PAGES if "```python" in (ROOT / page).read_text()]


@pytest.fixture
def read_examples(request, tmp_path):
  """Joins a page's code blocks, and links the files that they name into `tmp_path`."""

  def read_page(page, language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)
    source = "\n".join(blocks)
    for name, target in USER_FILES.items():
      if name in source and page != "README.md":
        (tmp_path / name).symlink_to(request.getfixturevalue("shared") / target)
    return source

  return read_page


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_existing_files_and_headings(page):
  path = ROOT / page
  for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", path.read_text()):
    target = path.parent / file if file else path
    assert target.exists(), file
    if anchor:
      headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
      slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
      assert anchor in slugs, (file, anchor)


def test_readme_links_to_every_page():
  readme = (ROOT / "README.md").read_text()
  assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]


def test_generated_reference_is_current():
  pages = generate_reference.generate_pages()
  for path, expected in pages.items():
    assert path.read_text() == expected, "Run `python tools/generate_reference.py`."
    assert str(ROOT) not in expected and " at 0x" not in expected
  options_page = pages[ROOT / "docs/reference/attack-options.md"]
  scp_section = options_page.split("### scp\n")[1].split("###")[0]
  assert "| `max_points` | `Count` | `256` |" in scp_section


@pytest.mark.slow
@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_python_examples_run(read_examples, tmp_path, page):
  source = read_examples(page, "python")
  if re.search(r"^(import|from) torch\b", source, re.M):
    pytest.importorskip("torch")
  output = run_python("-c", source, cwd=tmp_path, **get_quick_environment())
  assert bool(output) == ("print(" in source)
  if re.search(r"print\(.*\.success\b", source):
    assert "True" in output


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/reference/output-formats.md"])
def test_command_examples_run(read_examples, run_cli, page):
  source = read_examples(page, "sh")
  attack, *commands = re.findall(r"^pcjax (\w+ --.*?)(?: +#.*)?$", source, re.M)
  output = run_cli(f"{attack} --limit=1 --options=rounds=2,steps=200")
  assert "Success on all clouds: 100.0% (1/1" in output
  for command in commands:
    limit = "--limit=1" if command.startswith("evaluate") else ""
    assert re.search(
      r"Success|\.ply: |Accuracy of pointnet under", run_cli(f"{command} {limit}")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
  ("page", "name"),
  [("docs/guides/custom-attacks.md", "stretch"), ("CONTRIBUTING.md", "translate")],
)
def test_example_attack_succeeds(read_examples, run_cli, tmp_path, page, name):
  (tmp_path / "mine.py").write_text(read_examples(page, "python"))
  output = run_cli(f"attack --attack=mine:{name} --limit=1 --out=out")
  assert "Success on all clouds: 100.0% (1/1" in output


@pytest.mark.slow
def test_scanobjectnn_commands_run_from_files_to_transfer_rate(
  read_examples, run_cli, tmp_path
):
  toys.write_scans(tmp_path)
  assignment, *commands = read_examples("docs/guides/data.md", "sh").splitlines()
  data_flags = assignment.removeprefix("DATA=").strip('"')
  flags_by_prefix = {
    "train --model=point_mae": "--epochs=1 --options=num_patches=4,depth=1,width=48",
    "train --model=pointnet": f"--epochs=1 {toys.PLAIN}",
    "train": "--epochs=1 --options=k=4",
    "attack": "--options=steps=3",
    "": "",
  }
  for command in commands:
    line = command.removeprefix("pcjax ").replace("$DATA", data_flags)
    prefix = next(filter(line.startswith, flags_by_prefix))
    output = run_cli(f"{line} {flags_by_prefix[prefix]}")
  assert "Success on all clouds" in output
  arrays = np.load(tmp_path / "scan/run/results.npz")
  label_names = arrays["class_names"][arrays["label"]]
  assert label_names[8:11].tolist() == ["shelf", "table", "bed"]


@pytest.mark.slow
@pytest.mark.parametrize(
  "path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem
)
def test_notebook_runs_and_draws_clouds(tmp_path, monkeypatch, path):
  if "torch" in path.read_text():
    pytest.importorskip("torch")
  for name, value in get_quick_environment().items():
    monkeypatch.setenv(name, value)
  notebook = nbformat.read(path, as_version=4)
  cells = notebook.cells
  assert not any(cell.get("outputs") for cell in cells)
  [settings] = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
  settings.source = re.sub(r"= \d+", "= 2", settings.source)
  nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
  outputs = [out.get("data", {}) for cell in cells for out in cell.get("outputs", ())]
  assert any("image/png" in data and "canvas" in data["text/html"] for data in outputs)
