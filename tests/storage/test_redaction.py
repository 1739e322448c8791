"""Directories of the local machine are removed from stored text."""

import pytest

from pcjax.storage import redaction


@pytest.mark.parametrize(
  ("text", "expected"),
  [
    ("Cannot open '/home/a b/c,d/e.h5': bad", "Cannot open 'e.h5': bad"),
    (r"No file C:\Users\a\e.ply", "No file e.ply"),
    (
      "custom(k=2, table=~/a/e.npy, other=../b/f.npy)",
      "custom(k=2, table=e.npy, other=f.npy)",
    ),
    ("target=and/or, 3 / 4", "target=and/or, 3 / 4"),
  ],
)
def test_redact_text_removes_directories(text, expected):
  assert redaction.redact_text(text) == expected


def test_redact_path_keeps_every_ensemble_member():
  assert redaction.redact_path("/a/x,b/y/,custom:model") == "x,y,custom:model"
