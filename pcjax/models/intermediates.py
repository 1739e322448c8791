"""Access to a network's intermediate activations, for the attacks that need them."""

from collections.abc import Callable

from jaxtyping import Array, ArrayLike, Float

Intermediates = dict[str, Array]
INTERMEDIATE_DESCRIPTIONS = {
  "early": "an early feature of each point or patch, with the offset added",
  "embedding": "the input of the last linear layer",
  "pointwise": "each input point's channels before the global maximum",
  "logits": "the logits of the same pass",
}


class Probe:
  """The hooks that a network passes its activations through. These do nothing."""

  def record_early(self, x: Float[Array, "*batch m c"]) -> Float[Array, "*batch m c"]:
    return x

  def record_embedding(self, x: Float[Array, "*batch c"]) -> Float[Array, "*batch c"]:
    return x

  def record_pointwise(self, compute: Callable[[], Float[Array, "*batch n c"]]) -> None:
    """Takes a function, since a pooled layer does not otherwise store all its rows."""


class Recorder(Probe):
  """Stores the activations. The gradient of `offset` is that of the early feature."""

  def __init__(self, offset: Float[ArrayLike, "*shape"]) -> None:
    self.offset = offset
    self.features: Intermediates = {}

  def record_early(self, x: Float[Array, "*batch m c"]) -> Float[Array, "*batch m c"]:
    return self.features.setdefault("early", x + self.offset)

  def record_embedding(self, x: Float[Array, "*batch c"]) -> Float[Array, "*batch c"]:
    return self.features.setdefault("embedding", x)

  def record_pointwise(self, compute: Callable[[], Float[Array, "*batch n c"]]) -> None:
    self.features["pointwise"] = compute()


NULL_PROBE = Probe()
