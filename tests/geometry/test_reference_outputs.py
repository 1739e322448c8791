"""Outliers, spectra and normals, against the outputs of public code."""

import jax
import numpy as np
import pytest

from pcjax.attacks import losses
from pcjax.geometry import (
  graph_laplacian,
  local_surface,
)


@pytest.fixture(scope="module")
def reference(shared):
  return dict(np.load(shared / "golden/geometry.npz"))


@pytest.mark.parametrize("row", range(4))
@pytest.mark.parametrize("kind", ["clean", "perturbed"])
def test_outliers_and_low_frequencies_match_the_public_code(reference, row, kind):
  cloud = reference[kind][row]
  is_outlier = jax.jit(local_surface.find_outliers, static_argnums=1)(cloud, 2, 1.1)[0]
  np.testing.assert_array_equal(~is_outlier, reference[f"sor_keep_{kind}"][row])
  spacing = jax.jit(losses.outlier_spacing)(cloud)
  assert spacing == pytest.approx(reference[f"knn_outlier_loss_{kind}"][row], rel=2e-4)
  low = graph_laplacian.apply_low_pass(
    cloud, graph_laplacian.compute_laplacian_eigenvectors(reference["clean"][row], 100)
  )
  np.testing.assert_allclose(low, reference[f"low_frequency_{kind}"][row], atol=2e-4)


def test_normals_match_the_public_code_up_to_sign(reference):
  actual = jax.vmap(local_surface.normals)(reference["clean"])
  np.testing.assert_allclose(
    np.abs((actual * reference["normals"]).sum(-1)), 1, atol=1e-4
  )
