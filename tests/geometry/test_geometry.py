import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, spatial
from scipy.spatial import distance

from pcjax import InputError, geometry
from pcjax.geometry import auction, graph_laplacian, hilbert, linalg, neighbors
from pcjax.kernels import argmax
from tests.support import toys

SEEDS = st.integers(0, 2**16)
knn = jax.jit(geometry.knn, static_argnames=("k", "approximate"))


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize(
  ("count", "width", "k"),
  [(17, 3, 17), (333, 3, 20), (1024, 64, 20), (333, 8, 20), (2050, 3, 5)],
)
def test_knn_matches_a_full_sort(count, width, k, approximate):
  points = np.float32(np.random.default_rng(count).normal(size=(count, width)) + 50)
  actual = np.asarray(knn(points, points, k, approximate=approximate))
  expected_distances = distance.cdist(points, points, "sqeuclidean")
  assert (actual[:, 0] == np.arange(count)).all()
  assert all(len(set(row)) == k for row in actual.tolist())
  np.testing.assert_allclose(
    np.take_along_axis(expected_distances, actual, 1),
    np.sort(expected_distances)[:, :k],
    rtol=1e-3 if approximate else 1e-5,
  )


@pytest.mark.parametrize("approximate", [False, True])
def test_knn_lists_repeated_points_once_each(approximate):
  points = np.tile(toys.make_clouds(1)[0], (8, 1))
  actual = np.sort(knn(points, points, 8, approximate=approximate), axis=1)
  np.testing.assert_array_equal(actual[5], 5 + toys.POINTS * np.arange(8))


def test_too_few_points_names_both_numbers():
  with pytest.raises(InputError, match=r"20 neighbours.*10 points"):
    geometry.knn(jnp.ones((10, 3)), jnp.ones((10, 3)), 20)
  with pytest.raises(InputError, match=r"64 centres from 10"):
    geometry.farthest_points(jnp.ones((10, 3)), 64)


@pytest.mark.parametrize("approximate", [False, True])
@given(seed=SEEDS, shift=st.sampled_from([-9, -3, 0, 3]))
def test_argmax_rows_finds_a_maximum_of_either_sign(approximate, seed, shift):
  values = np.float32(np.random.default_rng(seed).integers(-3, 4, (37, 11)) + shift)
  rows = argmax.argmax_rows(jnp.asarray(values), approximate=approximate)
  np.testing.assert_array_equal(values[rows, np.arange(11)], values.max(0))


@given(seed=SEEDS)
def test_farthest_points_are_each_the_farthest(seed):
  points = toys.make_clouds(1, seed)[0]
  selected = np.asarray(jax.jit(geometry.farthest_points, static_argnums=1)(points, 12))
  assert selected[0] == 0
  for index in range(1, 12):
    assert (
      selected[index]
      == distance.cdist(points, points[selected[:index]]).min(1).argmax()
    )


def test_distances_are_squared_and_take_the_worse_direction():
  a, b = jnp.zeros((1, 3)), jnp.array([[1.0, 0, 0], [2, 0, 0]])
  assert geometry.chamfer(a, b) == geometry.chamfer(b, a) == 2.5
  assert geometry.hausdorff(a, b) == geometry.hausdorff(b, a) == 4


@pytest.mark.parametrize("approximate", [False, True])
def test_distances_match_the_reference(shared, approximate):
  golden = np.load(shared / "golden/geometry.npz")
  measure = jax.vmap(
    lambda a, b: geometry.chamfer_and_hausdorff(a, b, approximate=approximate)
  )
  both = measure(golden["clean"], golden["perturbed"])
  for name, actual in zip(("chamfer", "hausdorff"), both, strict=True):
    directed = (
      golden[f"{name}_perturbed_to_clean"],
      golden[f"{name}_clean_to_perturbed"],
    )
    np.testing.assert_allclose(actual, np.maximum(*directed), rtol=2e-4)


_compute_cd_and_hd = jax.jit(
  geometry.chamfer_and_hausdorff, static_argnames="expected_count"
)


@pytest.mark.parametrize("expected_count", [None, 3])
@given(seed=SEEDS)
def test_searching_only_the_moved_rows_changes_nothing(expected_count, seed):
  clean, other = map(jnp.asarray, toys.make_clouds(2, seed))
  rows = jnp.asarray(np.random.default_rng(seed).choice(toys.POINTS, 5, replace=False))
  moved_rows = rows[: 1 + seed % 5]
  moved = clean.at[moved_rows].set(other[moved_rows])
  matrix = distance.cdist(moved, clean, "sqeuclidean")
  lengths = np.stack([matrix.min(0), matrix.min(1)])
  actual = _compute_cd_and_hd(moved, clean, rows=rows, expected_count=expected_count)
  np.testing.assert_allclose(actual, (lengths.mean(1).max(), lengths.max()), rtol=1e-5)


def test_chamfer_gradient_equals_the_plain_one():
  a, b = map(jnp.asarray, toys.make_clouds(2))

  def compute_plain_chamfer(a):
    matrix = ((a[:, None] - b) ** 2).sum(-1)
    return jnp.maximum(matrix.min(0).mean(), matrix.min(1).mean())

  np.testing.assert_allclose(
    jax.grad(geometry.chamfer)(a, b), jax.grad(compute_plain_chamfer)(a), atol=1e-7
  )


@pytest.mark.parametrize(
  "measure",
  [geometry.chamfer, geometry.hausdorff, lambda a, b: linalg.safe_norm(a - b)],
)
def test_gradients_are_zero_at_zero_distance(measure):
  cloud = jnp.asarray(toys.make_clouds(1)[0])
  value, gradient = jax.value_and_grad(measure)(cloud, cloud)
  assert value == 0
  assert (gradient == 0).all()


@given(seed=SEEDS)
def test_match_equals_exhaustive_search(seed):
  a, b = toys.make_clouds(1, seed, 5)[0], toys.make_clouds(1, seed + 1, 6)[0]
  rows = np.asarray(jax.jit(geometry.match)(a, b))
  min_cost = min(
    ((a - b[list(p)]) ** 2).sum() for p in itertools.permutations(range(6), 5)
  )
  assert len(set(rows)) == 5
  assert ((a - b[rows]) ** 2).sum() == pytest.approx(min_cost)


@given(SEEDS, st.sampled_from([(40, 4), (100, 16)]))
def test_ball_returns_lowest_indices_padded_with_the_first(seed, sizes):
  points, k = toys.make_clouds(1, seed, sizes[0])[0], sizes[1]
  actual = jax.jit(neighbors.ball, static_argnums=3)(points[:9], points, 0.4, k)
  for members, lengths in zip(actual, distance.cdist(points[:9], points), strict=True):
    inside = np.flatnonzero(lengths <= 0.4).tolist()
    assert members.tolist() == (inside + inside[:1] * k)[:k]


@pytest.mark.parametrize(
  ("depth", "expected"),
  [(5, [3, 1, 7, 7865]), (6, [1, 7, 3, 30249]), (7, [7, 3, 1, 16061])],
)
def test_hilbert_indices_are_the_public_codes(depth, expected):
  cells = jnp.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [5, 10, 20]])
  assert hilbert.compute_hilbert_index(cells, jnp.int32(depth))[1].tolist() == expected


@pytest.mark.parametrize("side", [2, 8])
def test_the_hilbert_curve_steps_from_each_cell_to_an_adjacent_one(side):
  cells = np.array(list(itertools.product(range(side), repeat=3))) - 3
  path = cells[hilbert.compute_hilbert_order(jnp.asarray(cells))]
  assert (np.abs(np.diff(path, axis=0)).sum(1) == 1).all()


@pytest.mark.parametrize("approximate", [False, True])
def test_searches_of_a_large_cloud_in_blocks_agree_with_a_tree(approximate):
  points, queries = toys.make_clouds(2, points=4099)
  tree = spatial.KDTree(points)
  for k, search in ((1, neighbors.nearest), (5, functools.partial(neighbors.knn, k=5))):
    rows = jax.jit(functools.partial(search, approximate=approximate))(
      queries[:777], points
    )
    lengths = np.linalg.norm(
      points[rows.reshape(777, k)] - queries[:777, None], axis=-1
    )
    expected = tree.query(queries[:777], k)[0].reshape(777, k)
    np.testing.assert_allclose(lengths, expected, rtol=2e-3 if approximate else 1e-6)


@given(
  seed=st.integers(0, 99),
  extra_count=st.sampled_from([0, 30]),
  distinct=st.sampled_from([1, 5, 70]),
  scale=st.sampled_from([1e-3, 1, 1e3]),
)
def test_the_auction_matches_one_to_one_at_nearly_the_least_cost(
  seed, extra_count, distinct, scale
):
  rng = np.random.default_rng(seed)
  a = np.resize(scale * rng.normal(size=(distinct, 3)), (70, 3)).astype(np.float32)
  b = scale * rng.normal(size=(70 + extra_count, 3)).astype(np.float32)
  rows, costs = np.asarray(_auction(a, b)), spatial.distance.cdist(a, b, "sqeuclidean")
  assert len(set(rows)) == 70
  min_cost = costs[optimize.linear_sum_assignment(costs)].sum()
  assert costs[np.arange(70), rows].sum() <= 1.005 * min_cost


_auction = jax.jit(auction.match_by_auction)


def test_auction_terminates_on_non_finite_input():
  a, b = toys.make_clouds(2, points=70)
  assert sorted(_auction(a * np.nan, b).tolist()) == list(range(70))


def test_the_sparse_spectrum_of_a_large_cloud_is_the_dense_one(monkeypatch):
  points = jnp.asarray(toys.make_clouds(1, points=300)[0])
  dense = graph_laplacian.apply_low_pass(
    points, graph_laplacian.compute_laplacian_eigenvectors(points, 20)
  )
  monkeypatch.setattr(graph_laplacian, "_MAX_DENSE_SIZE", 100)
  sparse = graph_laplacian.apply_low_pass(
    points, graph_laplacian.compute_laplacian_eigenvectors(points, 20)
  )
  np.testing.assert_allclose(sparse, dense, atol=1e-4)
