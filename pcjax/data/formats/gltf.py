"""glTF 2.0 and its binary form GLB, through trimesh: the default scene as one shape."""

import json
import struct
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np

from pcjax.data.formats import base, triangulation
from pcjax.data.formats.base import FileFormat, Shape

# trimesh would read zeros, compressed bytes or a single instance.
_UNSUPPORTED_EXTENSIONS = ("draco_mesh_compression", "meshopt", "gpu_instancing")


def read_gltf(path: Path) -> list[Shape]:
  import trimesh  # It is slow to import.

  _validate_header(_read_header(path))
  scene = trimesh.load_scene(path, process=False, skip_materials=True)
  nodes = map(scene.graph.get, scene.graph.nodes_geometry)
  instances = [(scene.geometry[name], transform) for transform, name in nodes]
  meshes = [pair for pair in instances if isinstance(pair[0], trimesh.Trimesh)]
  clouds = [pair for pair in instances if isinstance(pair[0], trimesh.PointCloud)]
  if not (instances := meshes or clouds):
    raise ValueError("its scene has neither triangles nor points.")
  base.validate_row_count(sum(len(mesh.faces) for mesh, _ in meshes), "faces")
  offsets = np.cumsum([0, *(len(part.vertices) for part, _ in instances)])
  base.validate_row_count(offsets[-1], "vertices")
  vertices = np.concatenate([p.vertices @ t[:3, :3].T + t[:3, 3] for p, t in instances])
  if not meshes:
    return [Shape(vertices)]
  faces = [  # A mirroring transform reverses the winding.
    mesh.faces[:, :: -1 if np.linalg.det(transform) < 0 else 1] + offset
    for (mesh, transform), offset in zip(meshes, offsets, strict=False)
  ]
  triangles = triangulation.pack_triangles(np.concatenate(faces))
  return [triangulation.build_mesh(vertices, triangles)]


def list_buffer_names(path: Path) -> list[str]:
  """Returns the names of the files that hold the data of the glTF file `path`."""
  uris = (buffer.get("uri", "") for buffer in _read_header(path).get("buffers", ()))
  return [urllib.parse.unquote(uri) for uri in uris if not uri.startswith("data:")]


def _read_header(path: Path) -> dict[str, Any]:
  with path.open("rb") as file:
    prefix = file.read(20)
    if prefix.startswith(b"glTF"):
      return json.loads(file.read(struct.unpack_from("<I", prefix, 12)[0]))
    return json.loads(prefix + file.read())


def _validate_header(header: dict[str, Any]) -> None:
  for name in header.get("extensionsRequired", ()):
    if any(part in name for part in _UNSUPPORTED_EXTENSIONS):
      raise ValueError(f"it requires {name}. Export it without that extension.")
  accessors = header.get("accessors", [])
  for accessor in accessors:
    base.validate_row_count(accessor["count"], "elements")
  for mesh in header.get("meshes", ()):
    for primitive in mesh["primitives"]:
      if "sparse" in accessors[primitive["attributes"]["POSITION"]]:
        raise ValueError(
          "its positions are sparse. Export it without sparse accessors."
        )


FORMAT = FileFormat((".glb", ".gltf"), read_gltf, up_axis="y")
