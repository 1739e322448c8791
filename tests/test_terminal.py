"""Escaping of control characters."""

import io
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax.terminal import EscapingStream


@given(st.text(st.characters(max_codepoint=0xA0) | st.characters()))
def test_terminal_receives_no_control_character(text):
  EscapingStream(stream := io.StringIO()).write(text)
  for output in (stream.getvalue(), str(pcjax.InputError(text))):
    assert {c for c in output if unicodedata.category(c) == "Cc"} <= {"\n", "\t"}
  assert "\n" not in str(pcjax.InputError(text))
  assert stream.getvalue() == text or not text.isprintable()
