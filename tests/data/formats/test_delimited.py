"""Delimited text as scanners, spreadsheets and people write it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pcjax.data import discovery
from tests.support.file_builders import (
  POINTS,
  assert_rejected,
  format_table,
  write_file,
)

CSV = format_table("{},{},{}")
SURVEY = 1000 * POINTS + [512_345, 5_412_345, 1_200]
LINES = format_table().splitlines(keepends=True)


def use_decimal_commas(text):
  return text.translate(str.maketrans(".,", ",."))


EQUIVALENT_FILES = {
  "plain.xyz": format_table(),
  "aligned.xyz": format_table("{:12.4f}{:12.4f}\t{:12.4f} "),
  "fortran.xyz": format_table("{:+.4E} {:.4E} {:.4E}").replace("E", "D"),
  "commas.csv": format_table("{}, {},{}"),
  "trailing.csv": "x,y,z,\n" + format_table("{},{},{},") + ",,,\n\n",
  "pipes.txt": format_table("{}|{}|{}"),
  "tabs and accénts.TXT": format_table("{}\t{}\t{}\t255\t0\t0"),
  "windows.csv": "\ufeffX,Y,Z\r\n" + format_table("{},{},{}\r"),
  "no header.csv": "\ufeff" + CSV,
  "old mac.xyz": format_table().replace("\n", "\r"),
  "unicode.txt": ("x\ty\tz\n" + format_table("{}\t{}\t{}")).encode("utf-16"),
  "latin.csv": ("Höhe über NN\nx,y,z\n" + CSV).encode("cp1252"),
  "minus.xyz": format_table().replace("-", "\N{MINUS SIGN}"),
  "german.csv": "sep=;\nMessung 3\nx;y;z\n"
  + use_decimal_commas(format_table("{};{};{}"))
  + ";;\n",
  "german.txt": use_decimal_commas(format_table()),
  "libre.csv": format_table('"{}"|"{}"|"{}"').replace(".", ",").replace("|", ","),
  "titled.csv": "Scan 12, room 3, 2024,,\n,,\nx,y,z\nmm,mm,mm\n"
  + CSV
  + "End of file\n",
  "comments.xyz": "# 1 2 3\n"
  + "".join(LINES[:9])
  + "\n// 4 5 6\n"
  + "".join(LINES[9:]),
  "joined.xyz": "x y z\n" + "".join(LINES[:9]) + "x y z\n" + "".join(LINES[9:]),
  "reordered.csv": "id,z,y,x\n" + format_table("7,{2},{1},{0}"),
  "units.txt": "# I  X (m)  Z (m)  Y (m)\n" + format_table("0.5 {0} {2} {1}"),
  "normals first.csv": "nx,ny,nz,pos_x,pos_y,pos_z\n"
  + format_table("0.1,0.2,0.3,{},{},{}"),
  "paraview.csv": '"T","Points:0","Points:1","Points:2"\n'
  + format_table("0.5,{},{},{}"),
  "cloudcompare.asc": "//X Y Z R G B\n64\n" + format_table("{} {} {} 1 2 3"),
  "short header.xyz": "x y z\n" + format_table("{} {} {} 1 2 3"),
  "surveyed.csv": "Point,Northing,Easting,Elevation,Code\n"
  + format_table("{i},{1},{0},{2},EP"),
  "named.csv": format_table('P{i},{},{},{},"wall, north"'),
  "total.csv": format_table("{i},{},{},{}") + "Total,1.5,2.5,3.5\n",
  "numbered.txt": format_table("{i} {} {} {}"),
  "shuffled.txt": "".join(f"{i * 7 % 64} {line}" for i, line in enumerate(LINES)),
  "indented.csv": ",x,y,z\n" + format_table(",{},{},{}"),
  "pandas.csv": ",x,y,z\n" + format_table("{i},{},{},{}"),
  "pandas.tsv": "\tz\ty\tx\n" + format_table("{i}\t{2}\t{1}\t{0}"),
  "pandas unnamed.csv": ",0,1,2\n" + format_table("{i},{},{},{}"),
  "pandas bare.csv": "0,1,2\n" + CSV,
  "r.txt": '"z" "y" "x"\n' + format_table('"{i}" {2} {1} {0}'),
  "quoted.csv": '"x","y","z"\n' + format_table('"{}","{}","{}"'),
  "counted.pts": "64\n" + format_table("{} {} {} -1200"),
  "two scans.pts": "9\n" + "".join(LINES[:9]) + "55\n" + "".join(LINES[9:]),
  "transposed.txt": "".join(" ".join(map(str, axis)) + "\n" for axis in POINTS.T),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_dialect_gives_the_same_points(tmp_path, name):
  [shape] = discovery.read_shapes(write_file(tmp_path, name, EQUIVALENT_FILES[name]))
  np.testing.assert_allclose(shape.vertices, POINTS, atol=1e-12)


@pytest.mark.parametrize(
  "text",
  [
    format_table("{:.1f} {:.1f} {:.1f}", SURVEY),
    format_table('"{:,.1f}","{:,.1f}","{:,.1f}"', SURVEY),
    use_decimal_commas(format_table("{:,.1f};{:,.1f};{:,.1f}", SURVEY)),
    use_decimal_commas(format_table("{:_.1f};{:_.1f};{:_.1f}", SURVEY)).replace(
      "_", "\xa0"
    ),
    format_table("{:_.1f};{:_.1f};{:_.1f}", SURVEY).replace("_", "'"),
  ],
  ids=["plain", "english", "german", "french", "swiss"],
)
def test_survey_coordinates_keep_every_digit(tmp_path, text):
  [shape] = discovery.read_shapes(write_file(tmp_path, "a.csv", text))
  np.testing.assert_allclose(shape.vertices, SURVEY, rtol=0, atol=1e-8)


def test_integer_voxels_are_not_parsed_as_row_numbers_or_decimals(tmp_path):
  voxels = np.argwhere(np.ones((4, 4, 4)))
  [shape] = discovery.read_shapes(
    write_file(tmp_path, "a.csv", format_table("{},{},{},9,0,250", voxels))
  )
  np.testing.assert_array_equal(shape.vertices, voxels)


@pytest.mark.parametrize(
  "missing", ["", "NA", "#N/A", "#DIV/0!", "null", "-nan(ind)", "1.#QNAN"]
)
def test_a_missing_cell_is_a_non_finite_row(tmp_path, missing):
  text = f"1,{missing},2\n{CSV}{missing},1,2\n"
  [shape] = discovery.read_shapes(write_file(tmp_path, "a.csv", text))
  np.testing.assert_array_equal(
    shape.vertices, [[1, np.nan, 2], *POINTS, [np.nan, 1, 2]]
  )


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    ("a b c\n", "three numbers"),
    (format_table("{},{}"), "three numbers"),
    (format_table() + "1 2\n", "line 65 has 2 numbers, not 3"),
    (format_table() * 80 + "1 2 3 4\n", "line 5,121 has 4 numbers"),
    (CSV + "1,5,2.0,3.0\n", "line 65 has 4 numbers"),
    (format_table() + "1 2,5 3\n", "line 65 has '2,5'"),
    (format_table() + "1 (2.5) 3\n", r"line 65 has '\(2.5\)'"),
    (format_table("{}m {}m {}m 1 2 3"), "column 1 should be a coordinate"),
    ("x,y,z,i\n" + format_table("{},,{},{}"), "column 2 should be a coordinate"),
    (format_table("{i},{},{},"), "z column seems to be missing"),
    ("t\tx\ty\tz\n" + format_table("{}\t{}\t{}\t"), "z column seems to be missing"),
    ("t,x_a,y_a\n" + CSV, "z column seems to be missing"),
    (CSV.replace(".", ","), "both the delimiter and the decimal separator"),
    ("1,234;567;8\n567;1,234;9\n", "'1,234' is ambiguous"),
    (b"PK" + bytes(range(256)), "binary data"),
  ],
  ids=lambda value: value if len(value) < 60 and isinstance(value, str) else "",
)
def test_ambiguous_or_corrupt_table_is_rejected(tmp_path, text, cause):
  assert_rejected(write_file(tmp_path, "a.txt", text), cause)


@settings(max_examples=60)
@given(
  delimiter=st.sampled_from([" ", "   ", "\t", ";", "; ", ",", ", "]),
  decimal=st.sampled_from(".,"),
  number_format=st.sampled_from(["{:.3f}", "{:g}", "{:.18e}", '"{:.2f}"']),
  extra_columns=st.integers(0, 7),
  has_header=st.booleans(),
  has_index=st.booleans(),
  scale=st.sampled_from([1, 30, 1e4]),
  encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
  seed=st.integers(0, 99),
)
def test_random_dialects_round_trip(
  tmp_path_factory,
  delimiter,
  decimal,
  number_format,
  extra_columns,
  has_header,
  has_index,
  scale,
  encoding,
  seed,
):
  values = scale * np.random.default_rng(seed).normal(size=(40, 3 + extra_columns))
  rows = [[number_format.format(value) for value in row] for row in values]
  expected = [[float(cell.strip('"')) for cell in row[:3]] for row in rows]
  decimal = "." if "," in delimiter and '"' not in number_format else decimal
  lines = [
    ["id"] * has_index + list("xyzabcdefg"[: 3 + extra_columns])
  ] * has_header + [
    [str(index)] * has_index + [cell.replace(".", decimal) for cell in row]
    for index, row in enumerate(rows)
  ]
  text = "\r\n".join(map(delimiter.join, lines)).encode(encoding)
  [shape] = discovery.read_shapes(
    write_file(tmp_path_factory.mktemp("table"), "a.txt", text)
  )
  np.testing.assert_array_equal(shape.vertices, expected)
