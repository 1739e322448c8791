"""Activation functions, with the constants of the public PyTorch networks."""

import functools

import jax

leaky_relu = functools.partial(jax.nn.leaky_relu, negative_slope=0.2)
gelu = functools.partial(jax.nn.gelu, approximate=False)
