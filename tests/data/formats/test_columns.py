"""Which columns of a table or an array are the coordinates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcjax
from pcjax import InputError
from tests.support.file_builders import POINTS, format_table, write_file

INDEX = np.arange(64)
INTENSITY = np.random.default_rng(0).random(64)
LEADING_COLUMNS = {
  "restarting index": INDEX % 20,
  "sparse identifier": INDEX**2,
  "time": 1.7e9 + INDEX / 30,
  "constant": np.full(64, 0.5),
}


def load_points(path, **options):
  return pcjax.load_cloud(path, num_points=64, normalization="none", **options)


def save_table(path, values):
  (np.save if path.suffix == ".npy" else np.savetxt)(path, values)
  return path


@pytest.mark.parametrize("suffix", ["txt", "npy"])
def test_row_numbers_are_skipped(tmp_path, suffix):
  for numbers in (INDEX, INDEX + 1, INDEX * 7 % 64):
    path = save_table(tmp_path / f"a.{suffix}", np.c_[numbers, POINTS, INTENSITY])
    np.testing.assert_array_equal(load_points(path), np.float32(POINTS))


@pytest.mark.parametrize("suffix", ["txt", "npy"])
@pytest.mark.parametrize("name", LEADING_COLUMNS)
def test_ambiguous_first_column_needs_columns(tmp_path, name, suffix):
  values = np.c_[LEADING_COLUMNS[name], POINTS]
  path = save_table(tmp_path / f"a.{suffix}", values)
  with pytest.raises(
    InputError, match=r"ambiguous.*--columns=0,1,2 or --columns=1,2,3"
  ):
    load_points(path)
  for columns in ("1,2,3", [1, 2, 3], "t, X, Y, Z"):
    np.testing.assert_array_equal(
      load_points(path, columns=columns), np.float32(POINTS)
    )


@pytest.mark.parametrize("x", [INDEX, 3 * INDEX])
@pytest.mark.parametrize("intensity", [INTENSITY / 10, np.round(255 * INTENSITY)])
def test_increasing_integer_x_is_not_taken_for_a_row_number(tmp_path, x, intensity):
  points = np.c_[x, 60 * POINTS[:, 1:]]
  path = save_table(tmp_path / "a.txt", np.c_[points, intensity])
  with pytest.raises(InputError, match="--columns"):
    load_points(path)
  np.testing.assert_array_equal(load_points(path, columns="0,1,2"), np.float32(points))


def test_raster_that_begins_like_row_numbers_is_ambiguous(tmp_path):
  values = np.c_[np.arange(600) % 300, np.random.default_rng(0).random((600, 3))]
  with pytest.raises(InputError, match="--columns"):
    load_points(save_table(tmp_path / "a.txt", values))


def test_sorted_points_with_colors_are_not_ambiguous(tmp_path):
  points = np.unique(POINTS, axis=0)
  path = write_file(tmp_path, "a.txt", format_table("{} {} {} 255 9 {i}", points))
  np.testing.assert_array_equal(load_points(path), np.float32(points))


@pytest.mark.parametrize(
  "header",
  ["time,x_world,y_world,z_world", "%time,field.x,field.y,field.z", "t,mapX,mapY,mapZ"],
)
def test_header_may_name_the_axes_with_any_affix(tmp_path, header):
  path = write_file(tmp_path, "a.csv", f"{header}\n" + format_table("{i}.5,{},{},{}"))
  np.testing.assert_array_equal(load_points(path), np.float32(POINTS))


@pytest.mark.parametrize(
  ("header", "row", "columns"),
  [
    ("gain,u,v,w", "{2},{0},{1},{2}", "U,v,w"),
    ("x_a,y_a,z_a,x_b,y_b,z_b", "{2},{0},{1},{0},{1},{2}", ["x_b", "y_b", "z_b"]),
    ('"x","y","z"', "{i}0,{},{},{}", "1,2,3"),
  ],
)
def test_header_without_evident_axes_needs_columns(tmp_path, header, row, columns):
  path = write_file(tmp_path, "a.csv", f"{header}\n{format_table(row)}")
  with pytest.raises(InputError, match="--columns"):
    load_points(path)
  np.testing.assert_array_equal(load_points(path, columns=columns), np.float32(POINTS))


@given(order=st.permutations(range(8)), suffix=st.sampled_from(["txt", "npy"]))
def test_columns_select_coordinates_and_normals(tmp_path_factory, order, suffix):
  values = np.c_[POINTS, -POINTS, INDEX, INTENSITY][:, order]
  path = save_table(tmp_path_factory.mktemp("table") / f"a.{suffix}", values)
  columns = np.argsort(order)[:6]
  data = pcjax.load_clouds(path, num_points=64, normalization="none", columns=columns)
  np.testing.assert_array_equal(data.clouds[0], np.float32(POINTS))
  expected = -POINTS / np.linalg.norm(POINTS, axis=1, keepdims=True)
  np.testing.assert_allclose(data.normals[0], expected, atol=1e-4)


@pytest.mark.parametrize(
  ("columns", "cause"),
  [
    ("1,2", "three distinct"),
    ("1,1,2", "three distinct"),
    ("2,3,4", "columns 0 to 3: t, u, v, w"),
    ("-3,-2,-1", "columns 0 to 3"),
    ("x,y,z", "columns 0 to 3"),
  ],
)
def test_invalid_columns_are_rejected(tmp_path, columns, cause):
  path = write_file(tmp_path, "a.csv", "t,u,v,w\n" + format_table("{i},{},{},{}"))
  with pytest.raises(InputError, match=cause):
    load_points(path, columns=columns)
