"""Importing the package."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_every_public_name_loads_and_changes_no_jax_setting():
  program = (
    "import jax; before = dict(jax.config.values); from pcjax import *; "
    "changed = {k for k in before if jax.config.values[k] != before[k]}; print(changed)"
  )
  process = subprocess.run(
    [sys.executable, "-c", program], capture_output=True, text=True, check=True
  )
  assert process.stdout == "set()\n"
