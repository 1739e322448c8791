"""The controls' distortion, measured with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import pcjax
from pcjax.attacks.controls import CONTROLS
from tests.support import toys


def compute_chamfer_and_hausdorff(first, second):
  distances = cdist(first, second, "sqeuclidean")
  forward, backward = distances.min(1), distances.min(0)
  return np.array(
    [max(forward.mean(), backward.mean()), max(forward.max(), backward.max())]
  )


@pytest.mark.parametrize("name", ["gaussian_noise", "snapped", "point_wise"])
def test_control_matches_the_reference_distortion(name):
  clouds = toys.make_clouds(1, points=256)
  reference = clouds + 0.05 * toys.make_clouds(1, 1, points=256)
  model = toys.make_low_margin_model(clouds[0])
  options = {"like": reference[:, None]} | (
    {"steps": 150} if name == "point_wise" else {}
  )
  result = pcjax.run(CONTROLS[name], model, clouds, [0], jax.random.key(0), **options)
  actual, expected = (
    compute_chamfer_and_hausdorff(x[0], clouds[0]) for x in (result.points, reference)
  )
  assert actual[0] == pytest.approx(expected[0], rel=0.1)
  if name == "point_wise":
    assert result.success[0]
    assert (actual <= 1.001 * expected).all()


def test_patch_elsewhere_applies_the_same_norms_at_an_extreme_point():
  clean = toys.make_clouds(1, points=256)[0]
  reference = np.zeros_like(clean)
  reference[:6] = [0.3, 0, 0] + 0.05 * toys.make_clouds(1, 1, 256)[0, :6]
  control = jax.jit(CONTROLS["patch_elsewhere"])
  actual = (
    np.asarray(
      control(None, clean, 0, jax.random.key(0), like=(clean + reference)[None])
    )
    - clean
  )
  np.testing.assert_allclose(
    *(np.sort(np.linalg.norm(d, axis=1)) for d in (actual, reference)), atol=1e-5
  )
  extreme_point = clean[(clean @ actual.sum(0)).argmax()]
  nearest = np.linalg.norm(clean - extreme_point, axis=1).argsort()[:6]
  assert set(np.flatnonzero(actual.any(1))) == set(nearest)


@pytest.mark.parametrize("name", CONTROLS)
def test_control_requires_a_reference(name):
  def run_control():
    return CONTROLS[name](None, jnp.zeros((8, 3)), 0, jax.random.key(0))

  with pytest.raises(pcjax.InputError, match="requires the option 'like'"):
    jax.eval_shape(run_control)
