"""Every use of private or unstable JAX and NumPy interfaces, in one module.

It imports JAX only on use, since the command line sets up the process first.
"""

import re
from collections.abc import Mapping
from typing import Any


def get_cpu_features() -> Mapping[str, bool]:
  """Returns whether the CPU has each instruction set extension that NumPy knows."""
  from numpy._core._multiarray_umath import __cpu_features__

  return __cpu_features__


def get_varying_axes(value: Any) -> frozenset[str]:
  """Returns the axes of an enclosing `shard_map` along which `value` varies."""
  import jax

  return jax.typeof(value).manual_axis_type.varying


def is_input_used(closed_jaxpr: Any) -> list[bool]:
  """Returns, for each input of `closed_jaxpr`, whether an output depends on it."""
  from jax.interpreters import partial_eval

  return partial_eval.dce_jaxpr(closed_jaxpr.jaxpr, used_outputs=True)[1]


def is_out_of_memory(error: Exception) -> bool:
  """Whether a `JaxRuntimeError` reports a failed allocation."""
  return "RESOURCE_EXHAUSTED" in str(error)


def parse_cache_warning(message: str) -> str | None:
  """Returns the program that a compilation cache warning names; None for any other."""
  match = re.match(r"Error \w+ persistent compilation cache entry for '(\w*)", message)
  return match and match[1]
