"""Fingerprints: the named values that determine a computation's result."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# Under this key, a fingerprint may hold numbers that another machine rounds otherwise.
APPROXIMATE_VALUES_KEY = "measured"
DIGEST_LENGTH = 24
_RELATIVE_TOLERANCE = 1e-4

Fingerprint = Mapping[str, Any]


def compute_digest(tree: Any) -> str:
  """Returns a hash of the dtypes, shapes and values of the leaves of a pytree."""
  hasher = hashlib.sha256()
  for leaf in jax.tree.leaves(tree):
    is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(leaf) if is_key else leaf, order="C")
    hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
  return hasher.hexdigest()[:DIGEST_LENGTH]


def find_differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
  """Returns the names whose values differ after a round trip through JSON."""
  stored, current = json.loads(json.dumps([stored, current]))
  names = sorted((stored.keys() | current.keys()) - {APPROXIMATE_VALUES_KEY})
  if differences := [name for name in names if stored.get(name) != current.get(name)]:
    return differences
  expected, actual = (
    np.array(each.get(APPROXIMATE_VALUES_KEY, 0), float) for each in (stored, current)
  )
  tolerance = _RELATIVE_TOLERANCE * np.abs(expected).max()
  if expected.shape == actual.shape and np.allclose(expected, actual, 0, tolerance):
    return []
  return ["the model's outputs"]
