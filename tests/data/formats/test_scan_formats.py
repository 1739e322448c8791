"""LAS, LAZ, E57, glTF and raw binary files that other libraries write."""

import json
import struct
import sys

import laspy
import numpy as np
import pygltflib
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import pcjax
from pcjax import InputError
from pcjax.data import discovery
from pcjax.data.formats import point_stream
from tests.support.file_builders import POINTS, assert_rejected, write_file

SEEDS = st.integers(0, 2**32 - 1)
SURVEY_ORIGIN = np.array([512_345.0, 5_412_345.0, 1_200.0])


def read_shape(path, columns=None):
  [shape] = discovery.read_shapes(path, columns)
  return shape


def write_las(path, points, point_format=3, withheld=False, **options):
  header = laspy.LasHeader(point_format=point_format)
  header.offsets, header.scales = SURVEY_ORIGIN, np.array([1e-3, 1e-3, 1e-4])
  las = laspy.LasData(header)
  las.x, las.y, las.z = points.T
  las.withheld = np.broadcast_to(withheld, len(points))
  las.write(path, **options)
  return path


@given(seed=SEEDS, point_format=st.sampled_from([0, 3, 6, 8]), compress=st.booleans())
def test_las_round_trips(tmp_path_factory, seed, point_format, compress):
  rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("las")
  points = np.round(rng.normal(SURVEY_ORIGIN, 50, (rng.integers(1, 500), 3)), 3)
  withheld = rng.random(len(points)) < 0.1
  # LASzip is the reference encoder, and shares no code with lazrs.
  backend = laspy.LazBackend.detect_available()[-1]
  path = directory / ("a.laz" if compress else "a.las")
  write_las(path, points, point_format, withheld, laz_backend=backend)
  points[withheld] = np.nan
  np.testing.assert_allclose(read_shape(path).vertices, points, rtol=0, atol=1e-8)


def test_las_records_follow_the_specification(tmp_path):
  header = struct.pack(
    "<4s20x2B68xHIIBHI20x6d48x",
    b"LASF",
    1,
    2,
    227,
    227,
    0,
    0,
    20,
    64,
    *[1e-4] * 3,
    1,
    2,
    3,
  )
  rows = np.round(POINTS * 1e4).astype(int)
  contents = header + b"".join(struct.pack("<3i8x", *row) for row in rows)
  path = write_file(tmp_path, "a.LAS", contents)
  cloud = pcjax.load_cloud(path, num_points=64, normalization="none")
  np.testing.assert_allclose(
    cloud, (np.add(POINTS, [1, 2, 3]))[:, [0, 2, 1]], atol=1e-6
  )
  assert_rejected(write_file(tmp_path, "b.las", contents[:-40]), "64 points, but .* 62")
  oversized = contents[:107] + struct.pack("<I", 4 * 10**9) + contents[111:]
  assert_rejected(write_file(tmp_path, "c.las", oversized), "limit is 100,000,000")


def test_large_scan_is_thinned_uniformly_while_reading(tmp_path, monkeypatch):
  monkeypatch.setattr(point_stream, "POINTS_PER_BLOCK", 700)
  monkeypatch.setattr(point_stream, "MAX_KEPT_POINTS", 2000)
  points = np.sort(np.random.default_rng(0).uniform(0, 9, (20_000, 3)), axis=0)
  path = write_las(tmp_path / "a.laz", points + SURVEY_ORIGIN)
  kept = read_shape(path).vertices - SURVEY_ORIGIN
  assert len(kept) == 2000
  np.testing.assert_allclose(np.quantile(kept, [0.1, 0.5, 0.9]), [0.9, 4.5, 8.1], 0.05)
  assert pcjax.load_clouds(path).reduced_from == 20_000


@given(seed=SEEDS, scan_count=st.integers(1, 3))
def test_e57_scans_are_merged_in_their_poses(tmp_path_factory, seed, scan_count):
  pye57 = pytest.importorskip("pye57")
  rng, expected = np.random.default_rng(seed), []
  path = tmp_path_factory.mktemp("e57") / "a.e57"
  with pye57.E57(str(path), "w") as file:
    for _ in range(scan_count):
      points, is_invalid = rng.normal(size=(90, 3)), rng.random(90) < 0.1
      fields = {f"cartesian{a}": points[:, i].copy() for i, a in enumerate("XYZ")}
      fields["cartesianInvalidState"] = 2 * is_invalid.astype("b")
      rotation = Rotation.random(rng=rng)
      quaternion = rotation.as_quat(scalar_first=True)
      file.write_scan_raw(fields, rotation=quaternion, translation=SURVEY_ORIGIN)
      points[is_invalid] = np.nan
      expected += list(points @ rotation.as_matrix().T + SURVEY_ORIGIN)
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(point_stream, "POINTS_PER_BLOCK", 64)
    np.testing.assert_allclose(read_shape(path).vertices, expected, rtol=0, atol=1e-6)


def write_gltf(path, vertices, faces, nodes):
  """Writes one mesh, or without `faces` points, with an instance for each node."""
  buffers = [np.float32(vertices).tobytes(), np.uint32(faces).tobytes()]
  primitive = pygltflib.Primitive(attributes=pygltflib.Attributes(POSITION=0), mode=0)
  document = pygltflib.GLTF2(
    scene=0,
    scenes=[pygltflib.Scene(nodes=list(range(len(nodes))))],
    nodes=[pygltflib.Node(mesh=0, **node) for node in nodes],
    meshes=[pygltflib.Mesh(primitives=[primitive])],
    buffers=[pygltflib.Buffer(byteLength=sum(map(len, buffers)))],
  )
  layouts = [(pygltflib.FLOAT, "VEC3", len(vertices))]
  if len(faces):
    layouts.append((pygltflib.UNSIGNED_INT, "SCALAR", np.size(faces)))
    primitive.indices, primitive.mode = 1, pygltflib.TRIANGLES
  for index, (component, kind, count) in enumerate(layouts):
    offset, length = index * len(buffers[0]), len(buffers[index])
    document.bufferViews.append(
      pygltflib.BufferView(buffer=0, byteOffset=offset, byteLength=length)
    )
    document.accessors.append(
      pygltflib.Accessor(
        bufferView=index, componentType=component, type=kind, count=count
      )
    )
  document.set_binary_blob(b"".join(buffers))
  document.save(path)
  return path


@given(seed=SEEDS, suffix=st.sampled_from(["glb", "gltf"]), is_mesh=st.booleans())
def test_gltf_instances_are_transformed(tmp_path_factory, seed, suffix, is_mesh):
  rng, box = np.random.default_rng(seed), trimesh.creation.box()
  rotation, scale = Rotation.random(rng=rng), rng.choice([-2, -1, 1, 3], 3)
  node = {"rotation": rotation.as_quat().tolist(), "scale": scale.tolist()}
  nodes = [{}, node | {"translation": [9, 0, 0]}]
  path = tmp_path_factory.mktemp("gltf") / f"a.{suffix}"
  shape = read_shape(
    write_gltf(path, box.vertices, box.faces if is_mesh else [], nodes)
  )
  expected = [*box.vertices, *np.add(rotation.apply(box.vertices * scale), [9, 0, 0])]
  np.testing.assert_allclose(
    np.sort(shape.vertices, 0), np.sort(expected, 0), atol=1e-9
  )
  assert discovery.list_shape_files(path.parent) == [path]
  if is_mesh:  # The signed volume shows the winding.
    volume = trimesh.Trimesh(shape.vertices, shape.faces).volume
    assert volume == pytest.approx(1 + abs(scale.prod()))
  else:
    assert shape.faces is None


def test_gltf_is_y_up_and_compressed_geometry_is_rejected(tmp_path):
  path = write_gltf(tmp_path / "a.gltf", POINTS, [], [{}])
  cloud = pcjax.load_cloud(path, num_points=64, normalization="none")
  np.testing.assert_array_equal(cloud, np.float32(POINTS))
  extensions = {"extensionsRequired": ["KHR_draco_mesh_compression"]}
  path.write_text(json.dumps(json.loads(path.read_text()) | extensions))
  assert_rejected(path, "requires KHR_draco")


@given(
  seed=SEEDS,
  count=st.sampled_from([60, 77, 220]),  # The first and last fit several widths.
  layout=st.sampled_from(["kitti", "nuscenes", "scanobjectnn"]),
)
def test_raw_binary_layout_and_up_axis_are_recognized(
  tmp_path_factory, seed, count, layout
):
  rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("bin") / "a.bin"
  points = np.float32(rng.uniform(-1, 1, (count, 3)) + rng.choice([-5, 0, 5], 3))
  values = {
    "kitti": np.c_[points, rng.random(count)],
    "nuscenes": np.c_[points, rng.integers(256, size=count), np.arange(count) % 32],
    "scanobjectnn": np.r_[count, np.c_[points, rng.random((count, 8))].ravel()],
  }
  np.float32(values[layout]).tofile(path)
  data = pcjax.load_clouds(path, num_points=count, normalization="none", prepare=False)
  assert data.frames[0].up == ("y" if layout == "scanobjectnn" else "z")
  np.testing.assert_array_equal(data.frames[0].to_file(data.clouds[0]), points)


@pytest.mark.parametrize("width", [3, 6])
@pytest.mark.parametrize("offset", [0, 5])
def test_other_raw_binary_layouts_need_columns(tmp_path, width, offset):
  points = np.float32(POINTS[:60] + offset)
  path = write_file(tmp_path, "a.bin", np.tile(points, width // 3).tobytes())
  assert_rejected(path, "--columns=x,y,z")
  np.testing.assert_array_equal(read_shape(path, (*"xyzrgb"[:width],)).vertices, points)


@pytest.mark.parametrize(
  ("name", "module", "extra"),
  [("a.las", "laspy", "las"), ("a.laz", "lazrs", "las"), ("a.e57", "pye57", "e57")],
)
def test_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
  path = write_las(tmp_path / name, POINTS + SURVEY_ORIGIN)
  monkeypatch.setitem(sys.modules, module, None)
  assert_rejected(path, rf"pip install 'pcjax\[{extra}\]'")


@pytest.mark.parametrize("suffix", ["laz", "e57", "glb", "gltf", "bin"])
def test_corrupt_file_is_rejected_and_kept(tmp_path, suffix):
  path = write_file(tmp_path, f"a.{suffix}", bytes(range(256)))
  with pytest.raises(InputError, match="Cannot read"):
    pcjax.load_cloud(path)
  assert path.exists()
