"""The attack `scp`, against independent references."""

import jax.numpy as jnp
import pytest

import pcjax
from pcjax.attacks import scp
from tests.support import toys
from tests.support.toys import KEY

MODEL, CLOUD = toys.make_smooth_model(), toys.make_clouds(1)[0]
LABEL = int(toys.compute_reference_logits(*MODEL.args, CLOUD).argmax())


def count_moved_points(result):
  return int((result.points != CLOUD).any(-1).sum())


@pytest.mark.parametrize("max_points", [1, 5, 1000])
def test_unselected_points_are_bitwise_unchanged(max_points):
  result = scp(
    MODEL, CLOUD, LABEL, KEY, max_points=max_points, rounds=8, steps=5, epsilon=1e-4
  )
  assert not result.success
  assert count_moved_points(result) == min(max_points, toys.POINTS)


def test_subset_grows_until_a_round_succeeds():
  def compute_three_point_logits(points):
    return 1e3 * jnp.stack([0.025 - (points - CLOUD)[:, 0].sum(), 0.0])

  options = {"start_points": 1, "selection": "gradient", "epsilon": 0.01, "steps": 30}
  result = scp(compute_three_point_logits, CLOUD, 0, KEY, **options)
  assert result.success
  assert count_moved_points(result) == 4


@pytest.mark.slow
def test_succeeds_on_the_bundled_pointnet_with_few_points(pointnet, shapes):
  result = scp(pointnet, shapes.clouds[0], shapes.labels[0], KEY, rounds=2, steps=200)
  distortion = pcjax.metrics.distortion(shapes.clouds[0], result.points)
  assert pointnet(result.points).argmax() != shapes.labels[0]
  assert distortion["points_changed"] <= 32
  assert distortion["chamfer"] < 5e-4
