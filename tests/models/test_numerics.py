"""Products in reduced precision."""

import jax
import jax.numpy as jnp
import numpy as np

from pcjax.models.numerics import Numerics


def test_bfloat16_product_has_the_gradients_of_a_product():
  rng = np.random.default_rng(0)
  x, kernel = (
    jnp.float32(rng.normal(size=(2, 40, 24))),
    jnp.float32(rng.normal(size=(24, 16))),
  )
  gradients = [
    jax.grad(lambda *xs, f=f: (f(*xs) ** 2).sum(), (0, 1))(x, kernel)
    for f in (Numerics(bfloat16_from=0).matmul, jnp.matmul)
  ]
  for rounded, exact in zip(*gradients, strict=True):
    assert 0 < np.linalg.norm(rounded - exact) < 1e-2 * np.linalg.norm(exact)
