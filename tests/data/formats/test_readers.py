"""Every reader, on files built from its format's specification."""

import io
import struct
import zipfile

import h5py
import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

import pcjax
from pcjax import InputError
from pcjax.data import discovery
from tests.support.file_builders import (
  POINTS,
  assert_rejected,
  format_ply,
  format_ply_header,
  format_table,
  write_file,
)

PCD = "VERSION 0.7\nFIELDS i x y z\nSIZE 8 8 8 8\nTYPE F F F F\nPOINTS {}\nDATA {}\n"
PADDED_PCD = (
  "# .PCD v.7\nFIELDS rgb _ h x y z\nSIZE 4 1 4 8 8 8\nTYPE U U F F F F\n"
  "COUNT 1 3 2 1 1 1\nWIDTH 8\nHEIGHT 8\nDATA {}\n"
)
FACES = "element face {}\nproperty list uchar int vertex_indices\n"


def compress_lzf(raw):
  """Encodes by LibLZF's specification: literals, and zeros by back-reference."""
  compressed = b""
  for start in range(0, len(raw), 32):
    chunk = raw[start : start + 32]
    is_zeros = chunk == bytes(32)
    compressed += b"\0\0\xe0\x16\0" if is_zeros else bytes([len(chunk) - 1]) + chunk
  return struct.pack("<II", len(compressed), len(raw)) + compressed


def pack_rows(layout, rows):
  return b"".join(struct.pack(layout, *row) for row in rows)


CLOUDS = {
  "colors first.ply": format_ply_header(64, before="property uchar red\n")
  + format_table("9 {} {} {}"),
  "crlf.PLY": "\ufeff" + format_ply(POINTS).replace("\n", "\r\n"),
  "unicode.ply": format_ply(POINTS).encode("utf-16"),
  "german.ply": format_ply_header(64) + format_table().replace(".", ","),
  "float.ply": format_ply_header(64, kind="float", after=FACES.format(0))
  + format_table(),
  "list.ply": format_ply_header(64, before="property list uchar float view\n")
  + format_table("2 0.5 0.5 {} {} {}"),
  "big.ply": format_ply_header(64, "binary_big_endian").encode()
  + pack_rows(">3d", POINTS),
  "binary crlf.ply": format_ply_header(64, "binary_little_endian", "float64")
  .replace("element", "comment Größe, element 3\nelement")
  .replace("\n", "\r\n")
  .encode("latin-1")
  + pack_rows("<3d", POINTS),
  "camera first.ply": format_ply_header(
    64, "binary_little_endian", before="property short s\n"
  )
  .replace("element", "element camera 1\nproperty list uchar float view\nelement")
  .encode()
  + struct.pack("<B2f", 2, 0, 0)
  + pack_rows("<2x3d", POINTS),
  "backslash.ply": format_ply(POINTS).replace("end_h", "comment D:\\scans\\\nend_h"),
  "comment last.ply": format_ply(POINTS) + "comment scale in metres\n",
  "keyword in comment.ply": format_ply_header(
    64, "binary_big_endian", before="comment before end_header\n"
  ).encode()
  + pack_rows(">3d", POINTS),
  "backslash.obj": "# D:\\scans\\\n" + format_table("v {} {} {}\ng a\\"),
  "vertices.obj": format_table("v {} {} {} 1 0 0\nvn 0 0 1"),
  "vertices.off": "OFF\n64 0 0\n" + format_table(),
  "text.pcd": PCD.format(64, "ascii") + format_table("5 {} {} {}"),
  "binary.pcd": PCD.format(64, "binary").encode()
  + pack_rows("<8x3d", POINTS)
  + bytes(99),
  "padded text.pcd": PADDED_PCD.format("ascii") + format_table("7 0.5 0.5 {} {} {}"),
  "written padding.pcd": PADDED_PCD.format("ascii")
  + format_table("7 0 0 0 0.5 0.5 {} {} {}"),
  "padded.pcd": PADDED_PCD.format("binary").encode() + pack_rows("<15x3d", POINTS),
  "compressed.pcd": PADDED_PCD.format("binary_compressed").encode()
  + compress_lzf(bytes(12 * 64) + POINTS.T.tobytes()),
}


@pytest.mark.parametrize("name", CLOUDS)
def test_every_encoding_gives_the_same_points(tmp_path, name):
  [shape] = discovery.read_shapes(write_file(tmp_path, name, CLOUDS[name]))
  assert shape.faces is None
  np.testing.assert_array_equal(shape.vertices, POINTS)


# A concave polygon of area 3, which a fan from its first vertex does not cover.
L_SHAPE = np.array(
  [[2, 1, 7], [1, 1, 7], [1, 2, 7], [0, 2, 7], [0, 0, 7], [2, 0, 7]], float
)
TRIANGLES = [[1, 2, 3], [1, 3, 4], [1, 4, 5], [1, 5, 0]]
VERTEX_ROWS, QUADS = format_table(points=L_SHAPE), "4 1 2 3 4\n4 1 4 5 0\n"
OBJ = format_table("v {} {} {}", L_SHAPE)
STL = trimesh.Trimesh(L_SHAPE, TRIANGLES).export(file_type="stl")
TEXT_STL = trimesh.Trimesh(L_SHAPE, TRIANGLES).export(file_type="stl_ascii")
MESHES = {
  "concave.off": f"OFF\n6 1 0\n{VERTEX_ROWS}6 0 1 2 3 4 5\n",
  "no space.off": f"OFF6 2 0\n{VERTEX_ROWS}{QUADS}",
  "comments.off": f"# by hand\nOFF\n# counts\n\n6 2\n{VERTEX_ROWS}\n# faces\n{QUADS}",
  "no keyword.off": f"6 2 0\n{VERTEX_ROWS}{QUADS}",
  "colors.off": "STCNOFF\n6 3 0\n"
  + format_table("{} {} {} 0 0 1 9 9 9 9 0 0", L_SHAPE)
  + "4 1 2 3 4 0.5 0.5 0.5\n2 0 1\n4 1 4 5 0\n",
  "homogeneous.off": "4nOFF\n3\n6 2 0\n"
  + format_table("{} {} {} 2", 2 * L_SHAPE)
  + QUADS,
  "binary.off": b"# A binary file.\nNOFF BINARY\n"
  + struct.pack(">3i", 6, 2, 0)
  + pack_rows(">3f12x", L_SHAPE)
  + struct.pack(">6i3f6i", 4, 1, 2, 3, 4, 3, 1, 0, 0, 4, 1, 4, 5, 0, 0),
  "concave.ply": format_ply_header(6, after=FACES.format(1))
  + f"{VERTEX_ROWS}6 0 1 2 3 4 5\n",
  "textured.ply": format_ply_header(
    6,
    after="element face 2\nproperty uchar flags\nproperty list uint8 uint32 "
    "vertex_index\nproperty list uchar float uv\nelement edge 1\nproperty int a\n",
  )
  + f"{VERTEX_ROWS}0 4 1 2 3 4 2 0.5 0.5\n1 4 1 4 5 0 0\n3\n",
  "mixed.ply": format_ply_header(6, "binary_big_endian", after=FACES.format(3)).encode()
  + pack_rows(">3d", L_SHAPE)
  + struct.pack(">B3iB4iB3i", 3, 1, 2, 3, 4, 1, 4, 5, 0, 3, 1, 3, 4),
  "strips.ply": format_ply_header(
    6, after="element tristrips 1\nproperty list int int vertex_indices\n"
  )
  + f"{VERTEX_ROWS}9 2 3 1 4 -1 4 5 1 0\n",
  "concave.obj": f"mtllib absent.mtl\n{OBJ}vt 0 0\nf 1/1 2/1 3/1 4/1 5/1 6/1\n",
  "relative.obj": "".join(
    "o part\n"
    + format_table("v {} {} {}", L_SHAPE[quad])
    + "f -4//1 -3//1 -2//1 -1//1\n"
    for quad in ([1, 2, 3, 4], [1, 4, 5, 0])
  ),
  "continued.obj": "\ufeff"
  + OBJ.replace(" ", "\t")
  + "  f 2 3 \\\n4 5 # a\nl 1 2\nf 2 5 6 1",
  "binary.STL": STL,
  "solid.stl": b"solid part\n" + STL[11:] + b"\r\n",
  "uncounted.stl": STL[:80] + bytes(4) + STL[84:],
  "text.stl": "\ufeff" + TEXT_STL.upper().replace("\n", "\r\n"),
  "color.stl": TEXT_STL.replace("\n", "\ncolor 0.5 0.5 0.5\n", 1),
  "two.stl": "".join(
    trimesh.Trimesh(L_SHAPE, half).export(file_type="stl_ascii")
    for half in (TRIANGLES[:2], TRIANGLES[2:])
  ),
}


@pytest.mark.parametrize("name", MESHES)
def test_every_encoding_gives_the_same_surface(tmp_path, name):
  [shape] = discovery.read_shapes(write_file(tmp_path, name, MESHES[name]))
  mesh = trimesh.Trimesh(shape.vertices, shape.faces)
  assert mesh.area == pytest.approx(3)
  np.testing.assert_allclose(mesh.centroid, [5 / 6, 5 / 6, 7])


def test_real_files_match_trimesh(shared):
  paths = [p for s in ("off", "obj", "stl", "ply") for p in shared.glob(f"files/*.{s}")]
  assert len(paths) == 8
  for path in paths:
    [shape], expected = discovery.read_shapes(path), trimesh.load(path, process=False)
    if shape.faces is None:
      np.testing.assert_allclose(shape.vertices, expected.vertices, atol=1e-7)
    else:
      np.testing.assert_allclose(shape.vertices[shape.faces], expected.triangles)
  equivalent_files = (
    shared / f"files/ashj9_flower_pot.{suffix}" for suffix in ("pcd", "ply")
  )
  np.testing.assert_array_equal(
    *(discovery.read_shapes(path)[0].vertices for path in equivalent_files)
  )


def save_to_bytes(save, *arrays, **named):
  save(file := io.BytesIO(), *arrays, **named)
  return file.getvalue()


def build_npy_header(count):
  header = {"descr": "<f8", "fortran_order": False, "shape": (count, 3)}
  return save_to_bytes(np.lib.format.write_array_header_1_0, header) + bytes(48)


def write_npz(file, member):
  with zipfile.ZipFile(file, "w") as archive:
    archive.writestr("points.npy", member)


def write_unallocated_hdf5(file, count):
  with h5py.File(file, "w") as hdf5_file:
    hdf5_file.create_dataset("data", (1, count, 3), "f4", chunks=(1, 64, 3))


INVALID_FILES = {
  "empty.ply": ("", "is empty"),
  "cloud.fbx": ("x", "known type"),
  "page.ply": ("<html>", "no PLY header"),
  "short.ply": (
    format_ply_header(10) + format_table(points=POINTS[:3]),
    "10 vertex rows, but contains 3",
  ),
  "truncated.ply": (CLOUDS["big.ply"][:-30], "64 vertex rows, but contains 62"),
  "truncated faces.ply": (MESHES["mixed.ply"][:-5], "3 face rows, but contains 2"),
  "long.ply": (
    format_ply_header(40) + format_table(),
    "more rows than its header declares",
  ),
  "flat.ply": (format_ply(POINTS).replace("double z", "double w"), "no x, y and z"),
  "short.pcd": (
    PCD.format(99, "binary").encode() + bytes(64),
    "99 points, but contains 2",
  ),
  "truncated.pcd": (CLOUDS["compressed.pcd"][:-9], "does not decode to 64 points"),
  "early.pcd": (
    PCD.format(2, "binary_compressed").encode() + struct.pack("<II", 3, 64) + b"\1ab",
    "does not decode to 2 points",
  ),
  "short.pts": ("99\n" + format_table(), "99 points, but contains 64"),
  "short.off": (f"OFF\n6 9 0\n{VERTEX_ROWS}{QUADS}", "9 faces, but contains 2"),
  "truncated.off": (MESHES["no space.off"][:-3], "fewer numbers than are declared"),
  "bad index.off": (
    f"OFF\n6 1 0\n{VERTEX_ROWS}3 0 1 7\n",
    "out of range for 6 vertices",
  ),
  "bad index.obj": (OBJ + "f 0 1 2", "out of range for 6 vertices"),
  "nurbs.obj": (OBJ + "cstype bspline\nsurf 0 1 0 1 1 2 3 4", "Export it as polygons"),
  "truncated.stl": (STL[:-20], "4 facets, but contains 3"),
  "truncated text.stl": (TEXT_STL[:400], "truncated"),
  "noise.npy": (bytes(range(256)), "Cannot read"),
  "noise.h5": (bytes(range(256)), "Cannot read"),
  "pickle.npy": (save_to_bytes(np.save, {"points": POINTS}), "pickled objects"),
  "complex.npy": (save_to_bytes(np.save, 1j * POINTS), "not real numbers"),
  "two.npz": (save_to_bytes(np.savez, a=POINTS, b=POINTS), "`points` among: a, b"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_is_one_line_with_the_path(tmp_path, name):
  assert_rejected(
    write_file(tmp_path, name, INVALID_FILES[name][0]), INVALID_FILES[name][1]
  )


OVERSIZED_COUNT = 4 * 10**9
OVERSIZED_HEADERS = {
  "a.ply": format_ply_header(OVERSIZED_COUNT) + format_table(),
  "b.ply": format_ply_header(
    6, "binary_big_endian", after=FACES.format(OVERSIZED_COUNT)
  ),
  "a.off": f"OFF\n{OVERSIZED_COUNT} 1 0\n{VERTEX_ROWS}",
  "b.off": f"OFF\n6 {OVERSIZED_COUNT} 0\n{VERTEX_ROWS}",
  "a.pcd": PCD.format(OVERSIZED_COUNT, "binary_compressed"),
  "b.pcd": PADDED_PCD.format("ascii").replace(
    "WIDTH 8", f"WIDTH {OVERSIZED_COUNT // 8}"
  ),
  "a.stl": STL[:80] + struct.pack("<I", OVERSIZED_COUNT) + STL[84:],
  "a.pts": f"{OVERSIZED_COUNT}\n{format_table()}",
  "a.npy": build_npy_header(OVERSIZED_COUNT),
  "a.npz": save_to_bytes(write_npz, build_npy_header(OVERSIZED_COUNT)),
  "a.h5": save_to_bytes(write_unallocated_hdf5, OVERSIZED_COUNT),
}


@pytest.mark.parametrize("name", OVERSIZED_HEADERS)
def test_oversized_header_count_is_rejected(tmp_path, name):
  assert_rejected(
    write_file(tmp_path, name, OVERSIZED_HEADERS[name]), "4,000,000,000 .* 100,000,000"
  )


def test_oversized_file_is_rejected_before_reading(tmp_path):
  with (tmp_path / "a.xyz").open("wb") as file:
    file.truncate(4 * 2**30 + 1)
  assert_rejected(tmp_path / "a.xyz", "the limit is 4,294,967,296")


@pytest.mark.filterwarnings("ignore:.*(they repeat|dropped|ground)")
@settings(max_examples=300)
@given(st.sampled_from(sorted(CLOUDS | MESHES)), st.data())
def test_corrupt_file_loads_or_raises_input_error(tmp_path_factory, name, data):
  path = write_file(tmp_path_factory.mktemp("corrupt"), name, (CLOUDS | MESHES)[name])
  original = path.read_bytes()
  start, deleted_count = (
    data.draw(st.integers(0, len(original))),
    data.draw(st.integers(0, 40)),
  )
  path.write_bytes(
    original[:start]
    + data.draw(st.binary(max_size=3))
    + original[start + deleted_count :]
  )
  try:
    cloud = pcjax.load_cloud(path, num_points=64)
  except InputError as error:
    assert name in str(error)
  else:
    assert np.linalg.norm(cloud, axis=1).max() == pytest.approx(1, abs=1e-5)
