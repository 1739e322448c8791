"""Seeds the global random generators that user code draws from, and restores them."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def seed_generators(seed: int) -> Iterator[None]:
  """Seeds the generators of Python, NumPy and PyTorch for the duration of the block."""
  python_state, numpy_state = random.getstate(), np.random.get_state()
  torch_states = [(each, each.get_state()) for each in _list_torch_generators()]
  random.seed(seed)
  np.random.seed(seed)
  for generator, _ in torch_states:
    generator.manual_seed(seed)
  try:
    yield
  finally:
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    for generator, state in torch_states:
      generator.set_state(state)


def get_generator_states() -> list[Any]:
  """Returns a value that changes whenever one of those generators is used."""
  numpy_state = [np.asarray(part).tobytes() for part in np.random.get_state()]
  torch_states = [g.get_state().numpy().tobytes() for g in _list_torch_generators()]
  return [random.getstate(), numpy_state, torch_states]


def _list_torch_generators() -> list[Any]:
  if (torch := sys.modules.get("torch")) is None:
    return []
  return [torch.default_generator, *torch.cuda.default_generators]
