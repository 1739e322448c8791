"""Flag parsing, help and error reporting."""

import importlib.metadata

import h5py
import numpy as np
import pytest

from pcjax.cli.main import COMMANDS, build_parser
from tests.support import toys


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
  directory = tmp_path_factory.mktemp("inputs")
  toys.write_dataset(directory / "dataset")
  np.save(directory / "wide.npy", np.ones((50, 50)))
  (directory / "unnamed").mkdir()
  with h5py.File(directory / "unnamed/label40.h5", "w") as file:
    file["data"], file["label"] = toys.make_clouds(1), [40]
  return directory


@pytest.mark.parametrize(
  ("line", "message"),
  [
    ("atack", "Did you mean 'attack'"),
    ("attack", "--out needs a path"),
    ("attack --out=o --limt=3", "Did you mean 'limit'"),
    ("attack --out=o --limit=0", "--limit: must be at least 1, not 0"),
    ("attack --out=o --limit=many", "--limit: invalid integer value: 'many'"),
    ("attack --out=o --lim=3", "Unknown flag 'lim'"),
    ("attack --out=o --overwrite=maybe", "must be true or false"),
    ("attack --out=o --model=pointnet+sorr", "Did you mean 'sor'"),
    ("evaluate --out=o --at_points=32", "need --fail_below"),
    ("attack --out=o --attack=SCP", "Did you mean 'scp'"),
    ("attack --out=o --model=pointnt", "Did you mean 'pointnet'"),
    ("attack --out=o --model=absent.module:model", "Cannot load"),
    ("attack --out=o --options=stepz=1", "Did you mean 'steps'"),
    ("attack --out=o --options=steps", "name=value"),
    ("attack --out=o --options=steps=many", "steps must be an integer"),
    ("attack --out=o --options=epsilon=0,18", "name=value"),
    ("attack --out=o --options=selection=best", "Unknown selection"),
    ("attack --out=o --options=target=40", "target 40 is out of range"),
    ("attack --out=o --options=target=chiar", "Did you mean 'chair'"),
    ("attack --out=o --prior=modelnet40", "takes no --prior"),
    ("attack --out=o --attack=cosa --options=residual=2", "true or false"),
    ("attack --out=o --data=absent.off", "absent.off does not exist"),
    ("attack --out=o --data=dataset", "the model lacks: 'wide'"),
    ("attack --out=wide.npy", "is a file"),
    ("predict chair.off", "Unexpected argument 'chair.off'"),
    ("predict --data=wide.npy", "shape must be"),
    ("predict --data=unnamed/label40.h5", "label 40 is out of range"),
    ("predict --model=dataset", "not a finished checkpoint"),
    ("attack --out=o --autoencoder=advpc", "takes no --autoencoder"),
    ("attack --out=o --attack=advpc --autoencoder=pointnet", "Unknown autoencoder"),
    ("attack --out=o --attack=high_sal --options=max_points=2000", "2000 of 1024"),
    ("attack --out=o --defense=SOR", "Did you mean 'sor'"),
    ("attack --out=o --defense=at", "--model=pointnet_at"),
    ("attack --out=o --through_defense", "needs a --defense"),
    ("attack --out=o --defense=sor --defense_options=drop=1", "Unknown option 'drop'"),
    ("attack --out=o --defense=srs --defense_options=drop=2000", "2000 of 1024"),
    ("predict --defense=sor --upsampler=pu_net", "Unknown option 'upsampler'"),
    ("score --results=dataset", "no results.npz"),
    ("score --results=dataset --limit=3", "--limit cannot be combined with --results"),
    ("score --adversarial=unnamed/label40.h5", "both --data and --adversarial"),
    ("train --data=dataset --out=o --start=dgcnn", "is a dgcnn, not a pointnet"),
    ("train --data=dataset --out=o --start=pointnet", "num_classes=40, not 3"),
    ("train --data=dataset --out=o --model=pcn", "Unknown architecture"),
    ("train --data=dataset --out=o --preset=huge", "Unknown preset"),
    ("predict --data=dataset --variant=OBJ_BG", "has no variants"),
    ("predict --model=wide.npy", "`pcjax import`"),
    ("import --checkpoint=wide.npy --out=o", "not from torch.save"),
    ("import --checkpoint=absent.pth --out=o", "absent.pth"),
    ("import --checkpoint=wide.npy --out=o --options=out=1", "--options takes"),
    ("train --data=dataset --out=o --options=k=3", "Unknown setting"),
    ("train --data=dataset --out=o --model=dgcnn --options=k=0", "k must be"),
    ("train --data=dataset --out=o --model=dgcnn --options=k=100", "100 neighbours"),
    (
      "train --data=dataset --out=o --model=point_mae --options=num_centers=5",
      "must divide",
    ),
    ("prior --out=o", "--data needs a path"),
    ("attack --out=o --num_processes=2", "all of --coordinator"),
    ("train --coordinator=a:1 --num_processes=2 --process_id=2", "below 2"),
    ("train --coordinator=a --num_processes=2 --process_id=1", "HOST:PORT"),
  ],
)
def test_bad_input_prints_one_line_and_writes_nothing(
  run_cli, input_directory, monkeypatch, line, message
):
  monkeypatch.chdir(input_directory)
  [error_line] = run_cli(line, 2).splitlines()
  assert message in error_line
  assert not list(input_directory.glob("o/[!.]*"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_only_the_flags_of_the_command(run_cli, command):
  assert command in run_cli("--help")
  stdout = run_cli(f"{command} --help")
  assert stdout == run_cli(f"help {command}")
  assert f"pcjax {command} --" in stdout
  assert ("--epochs" in stdout) == (command == "train")


@pytest.mark.parametrize(
  ("line", "expected"),
  [
    ("", {"json": False, "check_pairs": True, "defense_options": "", "seed": 0}),
    ("--json --nocheck_pairs", {"json": True, "check_pairs": False}),
    ("--json=true --check_pairs=False", {"json": True, "check_pairs": False}),
    ("--json --nojson", {"json": False}),
    ("--limit 3 --up=Z", {"limit": 3, "up": "z"}),
    (
      "--defense_options=k=3 --defense_options alpha=2",
      {"defense_options": "k=3,alpha=2"},
    ),
  ],
)
def test_flag_spellings(line, expected):
  args = build_parser("score").parse_args(line.split())
  assert vars(args).items() >= expected.items()


def test_version(run_cli):
  assert run_cli("--version") == f"pcjax {importlib.metadata.version('pcjax')}\n"
