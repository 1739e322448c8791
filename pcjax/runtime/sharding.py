"""Keeps attacks valid inside a caller's `shard_map`."""

from typing import Any

import jax

from pcjax.runtime.compat import get_varying_axes


def mark_varying_like(reference: Any, tree: Any) -> Any:
  """Marks `tree` as differing between devices wherever `reference` does.

  `shard_map` requires that of a loop's first state. It matters even more for what is
  differentiated: JAX sums the gradient of an unmarked value over the devices, which
  would mix clouds. Outside `shard_map` this does nothing.
  """
  axes = frozenset().union(*map(get_varying_axes, jax.tree.leaves(reference)))

  def mark_leaf(leaf: Any) -> Any:
    missing = tuple(axes - get_varying_axes(leaf))
    return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

  return jax.tree.map(mark_leaf, tree)
