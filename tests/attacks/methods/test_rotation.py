"""The attack `rotation`, against SciPy's rotations."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pcjax import attacks
from tests.support.attack_references import CLOUD, compute_perturbation
from tests.support.toys import KEY

pytestmark = pytest.mark.usefixtures("quick_compile")

OFFSETS = CLOUD - CLOUD.mean(0)


def fit_rotation_vector(points):
  """Returns it in degrees, and asserts that `points` is a rotation of `CLOUD`."""
  offsets = np.array(points) - CLOUD.mean(0)
  rotation, _ = Rotation.align_vectors(offsets, OFFSETS)
  np.testing.assert_allclose(rotation.apply(OFFSETS), offsets, atol=1e-5)
  return rotation.as_rotvec(degrees=True)


@pytest.mark.parametrize("max_angle", [5.0, 40.0, 180.0])
def test_result_is_a_rotation_within_the_maximum_angle(max_angle):
  moves = compute_perturbation(attacks.rotation, max_angle=max_angle, epsilon=9.0)
  angle = np.linalg.norm(fit_rotation_vector(CLOUD + moves))
  assert 0.2 * max_angle < angle <= max_angle + 1e-3


def test_local_search_finds_a_narrow_range_about_the_up_axis():
  worst = np.float32(Rotation.from_euler("y", -71, degrees=True).apply(OFFSETS))

  def classify_pose(points):
    return jnp.stack([jnp.linalg.norm(points - CLOUD.mean(0) - worst), 0.01])

  result = attacks.rotation(classify_pose, CLOUD, 0, KEY, axis="up", max_angle=90.0)
  assert result.success
  np.testing.assert_allclose(fit_rotation_vector(result.points), [0, -71, 0], atol=0.3)
