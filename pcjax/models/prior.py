"""CoSA's prior: a frozen autoencoder, and each class's prototypes among its latents."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from pcjax import validation
from pcjax.errors import InputError
from pcjax.models import checkpoints, zoo

PROTOTYPES_KEY = "prototypes"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior:
  """CoSA's autoencoder and prototypes, as a pytree that `jit` takes as an argument.

  Attributes:
    autoencoder: A pytree with `encode(points) -> (latent, context)` and
      `decode(latent, context) -> points`.
    prototypes: Each class's dictionary. Rows of zeros pad a class with few clouds.
    class_names: The names of the classes, if known.
  """

  autoencoder: Any
  prototypes: Float[Array, "classes m d"]
  class_names: tuple[str, ...] | None = dataclasses.field(
    default=None, metadata={"static": True}
  )

  @classmethod
  def validate_option(cls, name: str, value: Any) -> "Prior":
    """The rule for an attack's option that is annotated with `Prior`."""
    if not isinstance(value, cls):
      raise InputError(f"{name} must be a Prior, as from pcjax.load_prior().")
    return value

  def get_dictionary(
    self, label: ArrayLike, class_names: tuple[str, ...] | None, num_classes: int
  ) -> Float[Array, "d m"]:
    """Returns the prototypes of a model's class, matched by name if both have names."""
    if class_names and self.class_names:
      indices = validation.get_class_indices(
        class_names, self.class_names, owner="model", other="prior"
      )
      label = jnp.asarray(indices)[label]
    elif num_classes != len(self.prototypes):
      raise InputError(
        f"The model has {num_classes} classes and the prior {len(self.prototypes)}; "
        "`pcjax prior` builds one for your data."
      )
    return self.prototypes[label].T


def load_prior(source: str | os.PathLike[str] = "modelnet40") -> Prior:
  """Loads a prior by its bundled name, or from a directory that `pcjax prior` wrote."""
  record, arrays = checkpoints.load_checkpoint(source, "prior")
  autoencoder = zoo.restore_for_inference(record, arrays)
  names = record["class_names"]
  return Prior(autoencoder, jnp.asarray(arrays[PROTOTYPES_KEY]), names and tuple(names))
