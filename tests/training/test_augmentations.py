"""The augmentations of the published recipes."""

import numpy as np
import pytest

from pcjax.training import augmentations
from pcjax.training.presets import PRESETS
from tests.support import toys


@pytest.mark.parametrize(
  ("architecture", "max_scale", "max_shift", "is_isotropic"),
  [
    ("pointconv", 1.5, 0.2, True),
    ("pointnet2", 1.25, 0.1, True),
    ("dgcnn", 1.5, 0.2, False),
  ],
)
def test_published_scale_and_shift(architecture, max_scale, max_shift, is_isotropic):
  names = PRESETS[architecture]["published"].recipe.objective.augmentations
  names = [name for name in names if name != "point_dropout"]
  clouds = np.tile(np.float32([[0, 0, 0], [1, 1, 1]]), (2000, 1, 1))
  augmented = np.asarray(augmentations.augment_clouds(clouds, names, toys.KEY))
  shifts, scales = augmented[:, 0], augmented[:, 1] - augmented[:, 0]
  assert (scales.min(), scales.max()) == pytest.approx(
    (1 / max_scale, max_scale), abs=0.01
  )
  assert (shifts.min(), shifts.max()) == pytest.approx(
    (-max_shift, max_shift), abs=0.01
  )
  assert np.allclose(scales, scales[:, :1], atol=1e-5) == is_isotropic
