"""The settings that distinguish a network's exact form from its search form."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pcjax.kernels.gather import transpose
from pcjax.runtime import hardware
from pcjax.runtime.sharding import mark_varying_like

# With fewer rows, converting the kernel costs more than bfloat16 saves.
_MIN_BFLOAT16_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Numerics:
  """How a layer computes. The default is exact.

  Attributes:
    approximate: Use the approximate kernels, and TF32 for features on a GPU.
    bfloat16_from: Products whose kernel has at least this many entries round
      their operands to bfloat16.
  """

  approximate: bool = False
  bfloat16_from: float = math.inf

  def matmul(
    self, x: Float[Array, "*rows a"], kernel: Float[Array, "a b"]
  ) -> Float[Array, "*rows b"]:
    """`x @ kernel`."""
    row_count = x.size // x.shape[-1]
    if self._uses_bfloat16(row_count, kernel):
      flat = _bfloat16_matmul(x.reshape(row_count, -1), mark_varying_like(x, kernel))
      return flat.reshape(*x.shape[:-1], -1).astype(x.dtype)
    multiply = jnp.matmul if self.approximate and len(kernel) > 3 else exact_matmul
    return multiply(x.reshape(row_count, -1), kernel).reshape(*x.shape[:-1], -1)

  def matmul_for_argmax(
    self, x: Float[Array, "n a"], kernel: Float[Array, "a b"]
  ) -> Float[Array, "n b"]:
    """`x @ kernel`, of which only each column's argmax is used.

    An accelerator writes the product to memory, so a bfloat16 result halves the cost.
    """
    if hardware.is_cpu() or not self._uses_bfloat16(len(x), kernel):
      return self.matmul(x, kernel)
    return (kernel.T.astype(jnp.bfloat16) @ x.T.astype(jnp.bfloat16)).T

  def _uses_bfloat16(self, row_count: int, kernel: Float[Array, "a b"]) -> bool:
    return kernel.size >= self.bfloat16_from and row_count >= _MIN_BFLOAT16_ROWS


def exact_matmul(a: Float[Array, "*rows a"], b: Float[Array, "*b a c"]) -> Array:
  """`a @ b` in full float32, which a GPU would otherwise round."""
  return jnp.matmul(a, b, precision=hardware.get_float32_precision())


def get_fast_numerics(*, training: bool = False) -> Numerics:
  """The settings that are fastest on the default device.

  A search keeps its narrow layers in float32: they cost little, and its logits
  must stay close to the exact ones.
  """
  if not hardware.has_bfloat16():
    return Numerics(approximate=True)
  return Numerics(approximate=True, bfloat16_from=64 * 64 if training else 128 * 128)


def _multiply_in_bfloat16(a: Float[Array, "n a"], b: Float[Array, "a b"]) -> Array:
  a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
  return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _transpose_product(
  operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
  x, kernel = operands
  return (
    _multiply_in_bfloat16(cotangent, transpose(kernel)).astype(x.dtype),
    _multiply_in_bfloat16(transpose(x), cotangent).astype(kernel.dtype),
  )


# JAX's own rule would leave the cotangent, and so the backward pass, in float32.
_bfloat16_matmul = jax.custom_vjp(_multiply_in_bfloat16)
_bfloat16_matmul.defvjp(
  lambda *xs: (_multiply_in_bfloat16(*xs), xs), _transpose_product
)
