"""Multilayer perceptrons: a plain one, and the classification head."""

from collections.abc import Callable, Sequence

import jax
from flax import nnx
from jaxtyping import Array, Float

from pcjax.models.intermediates import Probe
from pcjax.models.layers.dense import Dense, build_linear, build_stack
from pcjax.models.layers.dropout import TrainingKey, apply_dropout
from pcjax.types import BatchedLogits


class MLP(nnx.Module):
  """Affine maps without norms, and an activation between each and the next."""

  def __init__(
    self,
    widths: Sequence[int],
    activation: Callable[[Array], Array] = jax.nn.relu,
    *,
    rngs: nnx.Rngs,
  ) -> None:
    self.layers = build_stack(widths, norm=False, rngs=rngs)
    self.activation = activation

  def __call__(self, x: Float[Array, "*rows a"]) -> Float[Array, "*rows b"]:
    return self.layers[-1](self.apply_hidden_layers(x))

  def apply_hidden_layers(self, x: Float[Array, "*rows a"]) -> Float[Array, "*rows c"]:
    """Returns the input of the last layer."""
    for layer in self.layers[:-1]:
      x = self.activation(layer(x))
    return x


class Head(nnx.Module):
  """Two normed layers, each with an activation and dropout, and then the logits."""

  def __init__(
    self,
    widths: tuple[int, int, int, int],
    dropout_rate: float,
    *,
    activation: Callable[[Array], Array] = jax.nn.relu,
    first_bias: bool = True,
    rngs: nnx.Rngs,
  ) -> None:
    self.first = Dense(*widths[:2], bias=first_bias, rngs=rngs)
    self.second = Dense(*widths[1:3], rngs=rngs)
    self.out = build_linear(*widths[2:], rngs=rngs)
    self.dropout_rate, self.activation = dropout_rate, activation

  def __call__(
    self, x: Float[Array, "*batch a"], key: TrainingKey, probe: Probe
  ) -> BatchedLogits:
    for index, layer in enumerate((self.first, self.second)):
      x = apply_dropout(self.activation(layer(x)), self.dropout_rate, key, index)
    return self.out(probe.record_embedding(x))
