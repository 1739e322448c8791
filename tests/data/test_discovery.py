"""Listing and reading the files of a directory."""

import os

import pytest

import pcjax
from pcjax import InputError
from tests.support.file_builders import format_table, write_file


def test_misspelled_path_suggests_the_file(tmp_path):
  write_file(tmp_path, "chair.xyz", format_table())
  with pytest.raises(InputError, match=r"chiar\.xyz does not exist.*chair\.xyz\?"):
    pcjax.load_cloud(tmp_path / "chiar.xyz")


def test_unreadable_files_are_skipped(tmp_path):
  unreadable = {
    "a.ply": "",
    "c.las": "LASF",
    "e.xyz": format_table("1 1 1"),
    "f.h5": "no",
    "g.bin": "text",
  }
  for name, contents in (
    unreadable | {"b.xyz": format_table(), "d.XYZ": format_table(), "g.png": "."}
  ).items():
    write_file(tmp_path, name, contents)
  (tmp_path / "h.obj").symlink_to("gone")
  with pytest.warns(UserWarning, match="is skipped") as caught:
    data = pcjax.load_clouds(tmp_path, num_points=64)
  assert data.names == ("b.xyz", "d.XYZ")
  assert list(data.skipped) == [*unreadable, "h.obj"]
  assert len(caught) == 6
  assert data.skipped["a.ply"] == "a.ply is empty."
  with pytest.warns(UserWarning, match="is skipped"):
    assert pcjax.load_clouds(tmp_path, limit=2, num_points=64).names == data.names
  for name in data.names:
    (tmp_path / name).unlink()
  with pytest.raises(InputError, match=r"a\.ply is empty. All 6 files are unreadable"):
    pcjax.load_clouds(tmp_path, num_points=64)


def test_file_names_become_valid_unicode(tmp_path):
  for name in (os.fsdecode(b"caf\xe9.xyz"), "e\u0301 \x1b[2J\n.xyz"):
    write_file(tmp_path, name, format_table())
  names = pcjax.load_clouds(tmp_path, num_points=64).names
  assert names == ("caf\ufffd.xyz", "\xe9 \ufffd[2J\ufffd.xyz")
