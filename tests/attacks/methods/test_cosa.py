"""The attack `cosa`, against independent references."""

import dataclasses
import itertools

import numpy as np
import pytest
from scipy.spatial import distance

import pcjax
from pcjax import InputError
from pcjax.attacks import cosa
from pcjax.attacks.methods.cosa_subspace import (
  solve_lasso,
)
from pcjax.training.prototypes import cluster_latents
from tests.support import toys
from tests.support.toys import KEY

MODEL, CLOUD = toys.make_smooth_model(), toys.make_clouds(1)[0]
LABEL = int(toys.compute_reference_logits(*MODEL.args, CLOUD).argmax())


def test_prototypes_match_clusters_and_pad_small_classes():
  centers = np.float32([[0, 9], [9, 0], [-9, -9]])
  latents = np.repeat(centers, 30, 0) + np.random.default_rng(0).normal(0, 0.1, (90, 2))
  assert distance.cdist(centers, cluster_latents(latents, 3, 0)).min(1).max() < 0.1
  assert sorted(cluster_latents(centers[:2], 3, 0).tolist()) == [[0, 0], [0, 9], [9, 0]]


@pytest.mark.parametrize("base_subspace", [True, False])
def test_starts_from_the_decoded_code(base_subspace):
  prior = toys.make_prior()
  latent, centers = prior.autoencoder.encode(CLOUD)
  if base_subspace:
    dictionary = prior.prototypes[LABEL].T
    latent = dictionary @ solve_lasso(dictionary, latent, 0.1)
  options = {
    "steps": 0,
    "epsilon": None,
    "residual": False,
    "bounded_latent": False,
    "base_subspace": base_subspace,
  }
  result = cosa(MODEL, CLOUD, LABEL, KEY, prior=prior, **options)
  decoded = prior.autoencoder.decode(latent, centers)
  np.testing.assert_allclose(
    result.points, decoded[pcjax.geometry.match(CLOUD, decoded)], atol=1e-5
  )


@pytest.mark.parametrize("count", [40, 64, 100])
def test_residual_decoding_starts_from_the_clean_cloud_of_any_size(count):
  cloud = toys.make_clouds(1, points=count)[0]
  result = cosa(MODEL, cloud, 0, KEY, prior=toys.make_prior(), steps=0, residual=True)
  np.testing.assert_allclose(result.points, cloud, atol=1e-6)


@pytest.mark.usefixtures("quick_compile")
@pytest.mark.slow
def test_every_option_changes_the_result_and_lowers_the_margin():
  def compute_margin(points):
    return pcjax.attacks.Goal(LABEL).margin(MODEL(points))

  settings = [
    {},
    {"base_subspace": False},
    {"perturbation_subspace": False},
    {"base_subspace": False, "perturbation_subspace": False},
    # On normalized logits the toy is so confident that this loss has no gradient.
    {"loss": "cross_entropy", "raw_logits": True},
    {"loss": "margin", "confidence": 1e3},
    {"bounded_latent": False},
    {"rank_weight": 0.01},  # At 1, the optimal update is zero.
    {"orthogonality_weight": 100.0},
    {"perceptual_weight": 30.0},
  ]
  base_options = {
    "prior": toys.make_prior(),
    "steps": 40,
    "learning_rate": 0.05,
    "residual": True,
    "perceptual_weight": 1.0,
  }
  clouds = [
    cosa(MODEL, CLOUD, LABEL, KEY, **base_options | change).points
    for change in settings
  ]
  assert all(compute_margin(points) < compute_margin(CLOUD) for points in clouds)
  assert all(np.abs(a - b).max() > 1e-5 for a, b in itertools.combinations(clouds, 2))


def test_classes_are_matched_to_the_prior_by_name_or_rejected():
  prior = dataclasses.replace(toys.make_prior(), class_names=("a", "b", "c", "d"))
  np.testing.assert_array_equal(
    prior.get_dictionary(0, ("c", "a"), 2), prior.prototypes[2].T
  )
  with pytest.raises(InputError, match="the prior lacks: 'z'"):
    prior.get_dictionary(0, ("a", "z"), 2)
  with pytest.raises(InputError, match="model has 4 classes and the prior 40"):
    cosa(MODEL, CLOUD, 0, KEY, prior=pcjax.load_prior("modelnet40"))
  with pytest.raises(InputError, match="needs the option 'prior'"):
    cosa(MODEL, CLOUD, 0, KEY)
  with pytest.raises(InputError, match="load_prior"):
    cosa(MODEL, CLOUD, 0, KEY, prior="modelnet40")


@pytest.mark.slow
def test_succeeds_on_the_bundled_pointnet_within_the_default_budget(pointnet, shapes):
  cloud, label = shapes.clouds[0], shapes.labels[0]
  result = cosa(
    pointnet, cloud, label, KEY, prior=pcjax.load_prior("modelnet40"), steps=300
  )
  assert pointnet(result.points).argmax() != label
  assert np.linalg.norm(result.points - cloud, axis=-1).max() <= 0.18 + 1e-6
