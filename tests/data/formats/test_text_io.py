"""Text decoding."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcjax import InputError
from pcjax.data import class_names, discovery
from pcjax.data.formats import text_io
from tests.support.file_builders import POINTS, format_ply, format_table, write_file

UNICODE_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
HEADER_BY_CODE_PAGE = {
  "cp1252": "Höhe über NN, 20°",
  "cp1251": "Облако точек",
  "cp932": "点群データ",
  "gbk": "点云数据",
}


@pytest.mark.parametrize("encoding", [*UNICODE_ENCODINGS, *HEADER_BY_CODE_PAGE])
def test_every_encoding_gives_the_same_points(tmp_path, encoding):
  header = HEADER_BY_CODE_PAGE.get(encoding, "Höhe über NN")
  files = {
    "a.xyz": f"{header}\n{format_table()}",
    "a.obj": f"# {header}\n" + format_table("v {} {} {}"),
    "a.ply": format_ply(POINTS).replace("element", f"comment {header}\nelement"),
  }
  for name, text in files.items():
    [shape] = discovery.read_shapes(write_file(tmp_path, name, text.encode(encoding)))
    np.testing.assert_array_equal(shape.vertices, POINTS)


@given(
  text=st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1),
  encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_text_round_trips(tmp_path_factory, text, encoding):
  path = write_file(tmp_path_factory.mktemp("text"), "a.txt", text.encode(encoding))
  assert text_io.read_header(path) == text


def test_first_non_ascii_character_may_be_in_a_later_block(tmp_path, monkeypatch):
  monkeypatch.setattr(text_io, "_BLOCK_SIZE", 600)
  text = "1 2 3\n" * 1000 + "\N{MINUS SIGN}4 5 6\n"
  blocks = list(text_io.iterate_blocks(write_file(tmp_path, "a.xyz", text)))
  assert max(map(len, blocks)) <= 607
  assert "".join(blocks) == "1 2 3\n" * 1000 + "-4 5 6\n"


def test_class_names_in_a_code_page_are_rejected_rather_than_guessed(tmp_path):
  path = write_file(tmp_path, "shape_names.txt", "écrou\nvis\n".encode("cp1252"))
  with pytest.raises(InputError, match=r"shape_names\.txt.*utf-8"):
    class_names.read_lines(path)
