"""Measures what a scanner's artifacts cost in accuracy, with and without preparation.

  python -m experiments.scan_artifacts --data=STANDARD --out=DIR

Each cloud is saved as a text file, in the units and position of an object 3 m from a
sensor, with one kind of artifact. The report also counts the clean clouds of the whole
split that the preparation changes, or in which it finds a ground plane.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

import pcjax
from experiments.common import harness
from pcjax.data import scan_preparation
from pcjax.evaluation import prediction
from pcjax.types import HostCloud

_RADIUS, _POSITION = 0.5, np.array([0.0, 0.0, 3.0])  # Of the object, in meters.

# Maps a cloud in the model's frame to the rows of a file.
Artifact = Callable[[HostCloud, np.random.Generator], np.ndarray]


def place_cloud(cloud: HostCloud, _: Any = None) -> np.ndarray:
  """Returns `cloud` in the sensor's coordinates."""
  return _RADIUS * cloud + _POSITION


def add_missing_returns(
  cloud: HostCloud, rng: np.random.Generator, fraction: float
) -> np.ndarray:
  """Makes `fraction` of the rows (0, 0, 0)."""
  count = round(len(cloud) * fraction / (1 - fraction))
  return np.insert(place_cloud(cloud), rng.integers(len(cloud), size=count), 0, axis=0)


def add_strays(
  cloud: HostCloud, rng: np.random.Generator, count: int, radii: tuple[float, float]
) -> np.ndarray:
  """Adds `count` points in random directions, at a distance within `radii`."""
  directions = Rotation.random(count, rng=rng).apply([1, 0, 0])
  strays = directions * rng.uniform(*radii, (count, 1))
  return place_cloud(np.insert(cloud, rng.integers(len(cloud), size=count), strays, 0))


def add_ground(
  cloud: HostCloud, rng: np.random.Generator, noise: float, degrees: float
) -> np.ndarray:
  """Adds as many points on a square, 3 radii wide, that touches the object."""
  ground = rng.uniform(-1.5, 1.5, cloud.shape)
  ground[:, 1] = rng.normal(0, noise, len(cloud))
  tilt = Rotation.from_euler("x", degrees, degrees=True)
  normal = tilt.apply([0, 1, 0])
  ground = tilt.apply(ground) + (cloud @ normal).min() * normal
  return place_cloud(rng.permutation(np.concatenate([cloud, ground])))


def add_index_column(cloud: HostCloud, _: Any) -> np.ndarray:
  """Puts the row number before the coordinates."""
  return np.column_stack([np.arange(len(cloud)), place_cloud(cloud)])


_ARTIFACTS: dict[str, Artifact] = {
  "none": place_cloud,
  "index column": add_index_column,
  "2% missing returns": functools.partial(add_missing_returns, fraction=0.02),
  "50% missing returns": functools.partial(add_missing_returns, fraction=0.5),
  "1 stray at 3 radii": functools.partial(add_strays, count=1, radii=(3, 3)),
  "1 stray at 2 radii": functools.partial(add_strays, count=1, radii=(2, 2)),
  "1 stray at 1.3 radii": functools.partial(add_strays, count=1, radii=(1.3, 1.3)),
  "20 strays at 1.5 to 5 radii": functools.partial(
    add_strays, count=20, radii=(1.5, 5)
  ),
  "ground": functools.partial(add_ground, noise=0, degrees=0),
  "noisy ground": functools.partial(add_ground, noise=0.005, degrees=0),
  "noisy, tilted ground": functools.partial(add_ground, noise=0.005, degrees=5),
}


def measure_artifact(
  name: str, data: pcjax.Dataset, models: dict[str, pcjax.Classifier]
) -> dict[str, Any]:
  """Returns each model's number of correct clouds, by the loader's setting."""
  rng, row = np.random.default_rng(0), dict[str, Any](artifact=name)
  settings = {"unprepared": {"prepare": False}, "default": {}}
  if "ground" in name:
    settings["remove_ground"] = {"remove_ground": True}
  with tempfile.TemporaryDirectory() as directory:
    for index, cloud in enumerate(data.clouds):
      np.savetxt(
        Path(directory, f"{index:05}.xyz"), _ARTIFACTS[name](cloud, rng), "%.6f"
      )
    for setting, options in settings.items():
      with warnings.catch_warnings(action="ignore"):
        scans = pcjax.load_clouds(directory, **options)  # type: ignore[arg-type]
      row[setting] = {"loaded": len(scans)}
      labels = data.require_labels()[[int(Path(file).stem) for file in scans.names]]
      for model_name, model in models.items():
        logits = prediction.predict_logits(model, scans.clouds, harness.create_key())
        row[setting][model_name] = int(np.sum(logits.argmax(-1) == labels))
    row["ground_found"] = sum(bool(p and p.ground) for p in scans.preparations)
  return row


def count_false_positives(data: pcjax.Dataset) -> dict[str, int]:
  """Counts the clean clouds that lose points, and those with a ground plane."""
  results = [
    scan_preparation.prepare_scan(cloud, "y", remove_ground=False)
    for cloud in data.clouds
  ]
  return {
    "clouds": len(data),
    "changed": sum(not kept.all() for kept, _ in results),
    "ground_found": sum(bool(found.ground) for _, found in results),
  }


def main(argv: Sequence[str]) -> None:
  parser = harness.create_report_parser(__doc__)
  harness.add_list_flag(parser, "models", ["pointnet", "dgcnn"])
  harness.add_count_flag(parser, "limit", 100, "clouds")
  parser.add_argument("--split", choices=("train", "test"), default="test")
  args = parser.parse_args(argv)
  with harness.open_report(f"scan_artifacts_{args.split}", args) as report:
    data = pcjax.load_dataset(args.data, args.split, limit=2 if args.smoke else None)
    models = {name: pcjax.load_model(name) for name in args.models}
    report["clean"] = count_false_positives(data)
    data = data.take(slice(args.limit))
    report |= {"clouds": len(data), "rows": []}
    for name in _ARTIFACTS:
      report["rows"].append(measure_artifact(name, data, models))
      print(report["rows"][-1], flush=True)


if __name__ == "__main__":
  harness.run_program(main, cache_compilation=True)
