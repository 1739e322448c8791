"""Mamba's selective scan."""

import jax.numpy as jnp
import numpy as np

from pcjax.models.layers import state_space


def test_selective_scan_equals_its_sum_over_earlier_steps():
  rng = np.random.default_rng(0)
  inputs, steps = rng.normal(size=(7, 5)), rng.uniform(size=(7, 5))
  rates, (input_maps, output_maps) = (
    -rng.uniform(size=(5, 3)),
    rng.normal(size=(2, 7, 3)),
  )
  elapsed = steps.cumsum(0)[:, None] - steps.cumsum(0)
  decay = np.exp(elapsed[..., None] * rates) * np.tri(7)[..., None, None]
  expected = np.einsum(
    "ts,tucs,us,uc->tc", output_maps, decay, input_maps, inputs * steps
  )
  arguments = map(jnp.float32, (inputs, steps, rates, input_maps, output_maps))
  np.testing.assert_allclose(
    state_space.selective_scan(*arguments), expected, atol=1e-5
  )
