"""The transform between a file's coordinates and the model's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pcjax.data.coordinate_frame import Frame
from tests.support.file_builders import POINTS


@given(
  scale=st.sampled_from([1e-3, 1, 1e3]),
  offset=st.floats(-5e6, 5e6),
  up=st.sampled_from("xyz"),
)
def test_units_offset_and_up_axis_do_not_change_the_cloud(scale, offset, up):
  stored = Frame((offset, 0, -offset), scale, up).to_file(POINTS)
  frame = Frame.fit(stored, up, "cloud")
  centered = POINTS - POINTS.mean(0)
  expected = centered / np.linalg.norm(centered, axis=1).max()
  np.testing.assert_allclose(frame.to_model(stored), expected, atol=1e-4)
  np.testing.assert_allclose(
    frame.to_file(frame.to_model(stored)), stored, rtol=0, atol=1e-5 * scale
  )
