"""`score` refuses mispaired clouds, and accepts every kind of genuine attack."""

import json

import h5py
import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import spatial
from scipy.spatial.transform import Rotation

import pcjax
from pcjax import InputError
from pcjax.evaluation.pairing import check_pairs
from tests.support import toys


def add_noise(rng, cloud, scale):
  return cloud + scale * rng.normal(size=cloud.shape)


def resample_surface(rng, cloud):
  """Imitates an autoencoder: new points near the surface, in another order."""
  neighbors = spatial.KDTree(cloud).query(cloud, 3)[1]
  points = (rng.dirichlet([2] * 3, len(cloud))[..., None] * cloud[neighbors]).sum(1)
  warped = points + 0.02 * np.sin(2 * points @ rng.normal(size=(3, 3)))
  return rng.permutation(add_noise(rng, warped, 0.01))


PERTURBATIONS = {
  "weak": lambda rng, c: add_noise(rng, c, 1e-4),
  "strong": lambda rng, c: c + 0.3 * rng.choice([-1, 1], c.shape),
  "outliers": lambda rng, c: c + 5.0 * (rng.random((len(c), 1)) < 0.02),
  "permuted": lambda rng, c: rng.permutation(add_noise(rng, c, 0.01)),
  "resampled": resample_surface,
  "occluded": lambda rng, c: c[np.argsort(c @ rng.normal(size=3))[: len(c) // 3]],
  "added": lambda rng, c: rng.permutation(np.r_[c, rng.uniform(-1, 1, (200, 3))]),
  "renormalized": lambda rng, c: rng.permutation(c - c.min(0)) / np.ptp(c, 0).max(),
  "rotated": lambda rng, c: add_noise(rng, Rotation.random(rng=rng).apply(c), 0.02),
}


def perturb_clouds(name, clouds):
  rng = np.random.default_rng(0)
  return [PERTURBATIONS[name](rng, cloud) for cloud in clouds]


@pytest.fixture(scope="module")
def modelnet(shared):
  with h5py.File(shared / "data/modelnet40_uniform/ply_data_test0.h5") as file:
    return file["data"][:400], file["label"][:400].ravel()


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_modelnet_clouds_are_refused_only_if_mispaired(modelnet, name):
  clouds, labels = modelnet
  clean, one_class = clouds[:20], clouds[labels == np.bincount(labels).argmax()][:10]
  for genuine in (clean, one_class, clean[[0, 0, 0, 1, 1]], clean[:1]):
    assert check_pairs(genuine, perturb_clouds(name, genuine)).error is None
  adversarial = perturb_clouds(name, clean)
  partly_shifted = adversarial[:13] + adversarial[14:] + adversarial[13:14]
  assert "matches clean cloud" in check_pairs(clean, partly_shifted).error
  assert check_pairs(clean, adversarial[::-1]).error


@given(
  strategies.permutations(range(5)),
  strategies.sampled_from(["weak", "permuted", "occluded", "renormalized"]),
)
def test_only_the_identity_permutation_is_accepted(order, name):
  clean = toys.make_clouds(5, points=128)
  report = check_pairs(clean, perturb_clouds(name, clean[order]))
  assert (report.error is None) == (order == sorted(order))


@pytest.mark.parametrize("name", PERTURBATIONS)
def test_near_duplicate_shapes_are_accepted(name):
  rng = np.random.default_rng(1)
  clean = add_noise(rng, toys.make_clouds(1, points=256).repeat(8, 0), 1e-3)
  assert check_pairs(clean, perturb_clouds(name, clean)).error is None


def test_a_repeated_cloud_is_refused_and_a_non_finite_one_is_ignored():
  clean = toys.make_clouds(4)
  assert "3 matches clean cloud 2" in check_pairs(clean, clean[[0, 1, 2, 2]]).error
  degenerate = [clean[0] * np.nan, clean[1] * 0, clean[2][:1], clean[3]]
  assert check_pairs(clean, degenerate).error is None


@pytest.mark.parametrize("name", ["weak", "permuted", "resampled", "renormalized"])
def test_adversarial_clouds_of_other_shapes_are_refused(modelnet, name):
  clouds, _ = modelnet
  assert check_pairs(clouds[20:40], perturb_clouds(name, clouds[:20])).error


@pytest.mark.parametrize("class_name", ["chair", "table", "bench", "dresser"])
@pytest.mark.slow
def test_one_class_with_maximal_noise_and_permuted_rows_is_accepted(shared, class_name):
  directory = shared / "data/modelnet40_uniform"
  label = (directory / "shape_names.txt").read_text().split().index(class_name)
  with h5py.File(directory / "ply_data_test0.h5") as file:
    clean = file["data"][:][file["label"][:].ravel() == label][:60]
  rng = np.random.default_rng(0)
  noisy = clean + 0.18 * rng.choice([-1, 1], clean.shape)
  assert check_pairs(clean, list(map(rng.permutation, noisy))).error is None
  assert check_pairs(clean, perturb_clouds("resampled", clean[::-1])).error


def test_score_checks_pairs_by_default():
  clean = toys.make_clouds(3)
  arguments = lambda points: points.mean(0), clean, clean[[0, 2, 1]], [0] * 3
  with pytest.raises(InputError, match="cloud 1 matches clean cloud 2 much"):
    pcjax.score(*arguments)
  assert pcjax.score(*arguments, check_pairs=False)["clouds"] == 3


@pytest.mark.parametrize("data", ["shards/0.h5", "shards"])
def test_limit_on_sorted_data_pairs_each_cloud_with_its_source(run_cli, tmp_path, data):
  (tmp_path / "toy.py").write_text(
    "import pcjax\nmodel = pcjax.as_classifier(lambda p: p.std(0), num_points=64)\n"
  )
  labels = np.repeat(np.arange(3), 4)
  clean = toys.make_clouds(12) * (0.15 + np.eye(3)[labels])[:, None]
  (tmp_path / "shards").mkdir()
  with h5py.File(tmp_path / "shards/0.h5", "w") as file:
    file["data"], file["label"] = clean, labels
  command = f"score --model=toy:model --data={data} --limit=3 --json"
  for indices in (np.arange(12), [0, 4, 8], [0, 1, 2]):
    np.save(tmp_path / "external.npy", clean[indices] + 1e-4)
    summary = json.loads(run_cli(f"{command} --adversarial=external.npy"))
    assert summary["success_rate_counts"] == [0, 3]
  np.save(tmp_path / "external.npy", clean[[0, 8, 4]] + 1e-4)
  assert "mispaired" in run_cli(f"{command} --adversarial=external.npy", 2)
