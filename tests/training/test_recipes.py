"""Learning-rate schedules."""

import pytest

from pcjax.models import registry
from pcjax.training import presets
from pcjax.training.presets import PRESETS


@pytest.mark.parametrize(
  ("architecture", "epoch", "expected"),
  [
    ("pointnet2", 19, 1e-3),
    ("pointnet2", 45, 1e-3 * 0.7**2),
    ("point_transformer", 199, 1e-3 * 0.3**3),
    ("dgcnn", 0, 0.1),
    ("dgcnn", 125, (0.1 + 1e-3) / 2),
    ("pct", 250, 1e-4),
    ("pointmamba", 150, (3e-4 + 1e-6) / 2),
  ],
)
def test_published_schedules(architecture, epoch, expected):
  schedule = PRESETS[architecture]["published"].recipe.build_schedule(
    steps_per_epoch=10
  )
  assert schedule(10 * epoch) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("epochs", [1, 2, 7, 500])
def test_schedule_of_any_length_ends_on_full_clouds(epochs):
  for architecture in registry.ARCHITECTURES:
    recipe = presets.find_preset(architecture)[1].recipe.with_epochs(epochs)
    fractions = recipe.get_epoch_fractions()
    assert (len(fractions), fractions[-1], sorted(fractions)) == (epochs, 1, fractions)
