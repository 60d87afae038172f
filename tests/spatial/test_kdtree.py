"""knn_fast.spatial.KDTree against a dense matrix of minimum image distances.

Coordinates are multiples of 1/8, so that distances tie often, and shifting by a period is exact.
"""

import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.spatial
from numpy.testing import assert_allclose, assert_array_equal

from knn_fast.spatial import KDTree, _counts, cKDTree

BOXSIZES = [None, 4, (4, 0, 6)]
POWERS = [1, 2, np.inf]
parametrize_geometry = pytest.mark.parametrize(("boxsize", "p"), [(b, p) for b in BOXSIZES for p in POWERS], ids=str)


def make_grid_points(count, seed, low=0, high=4):
    return np.random.default_rng(seed).integers(8 * low, 8 * high, (count, 3)) / 8


def compute_distances(queries, data, boxsize=None, p=2):
    differences = np.abs(queries[:, None] - data)
    for axis, period in enumerate(np.broadcast_to(boxsize or 0, data.shape[1])):
        if period:
            remainders = differences[..., axis] % period
            differences[..., axis] = np.minimum(remainders, period - remainders)
    return np.linalg.norm(differences, p, axis=2)


def list_neighbors(is_neighbor):
    return [np.flatnonzero(row).tolist() for row in is_neighbor]


@parametrize_geometry
@pytest.mark.parametrize("point_count", [1, 7, 400])
def test_query_orders_by_distance_then_index_and_excludes_the_upper_bound(boxsize, p, point_count):
    data, queries = make_grid_points(point_count, 0), make_grid_points(300, 1, -5, 9)
    tree = KDTree(data, boxsize=boxsize)
    all_distances = np.pad(compute_distances(queries, data, boxsize, p), [(0, 0), (0, 20)], constant_values=np.inf)
    for k, bound in [(2, np.inf), (20, np.inf), (5, 0.5), (20, 2.5), (3, 0)]:
        expected_indices = all_distances.argsort(axis=1, kind="stable")[:, :k]
        expected_distances = np.take_along_axis(all_distances, expected_indices, axis=1)
        is_missing = expected_distances >= bound
        distances, indices = tree.query(queries, k, p=p, distance_upper_bound=bound)
        assert_array_equal(distances, np.where(is_missing, np.inf, expected_distances))
        assert_array_equal(indices, np.where(is_missing, point_count, expected_indices))


@parametrize_geometry
@pytest.mark.parametrize("radius", [0, 0.5, 2, 3.5, np.inf])
def test_radius_methods_return_each_pair_once(boxsize, p, radius):
    data, other_data = make_grid_points(150, 2), make_grid_points(90, 3)
    other_data[:5] = data[:5] = data[5:10]
    tree, other = KDTree(data, boxsize=boxsize), KDTree(other_data, boxsize=boxsize)
    distances = compute_distances(data, other_data, boxsize, p)
    is_neighbor = distances <= radius

    assert tree.query_ball_tree(other, radius, p) == list_neighbors(is_neighbor)
    assert other.query_ball_point(data, radius, p).tolist() == list_neighbors(is_neighbor)
    assert_array_equal(other.query_ball_point(data, radius, p, return_length=True), is_neighbor.sum(axis=1))
    assert tree.count_neighbors(other, radius, p) == is_neighbor.sum()
    entries = tree.sparse_distance_matrix(other, radius, p, "ndarray")
    assert_array_equal([entries["i"], entries["j"]], np.nonzero(is_neighbor))
    assert_array_equal(entries["v"], distances[is_neighbor])
    expected_pairs = np.argwhere(np.triu(compute_distances(data, data, boxsize, p) <= radius, 1))
    assert_array_equal(tree.query_pairs(radius, p, output_type="ndarray"), expected_pairs)


@pytest.mark.parametrize("boxsize", BOXSIZES, ids=str)
def test_each_query_may_have_its_own_radius(boxsize):
    data, queries = make_grid_points(200, 4), make_grid_points(60, 5, -2, 6)
    radii = np.arange(20) / 6
    actual = KDTree(data, boxsize=boxsize).query_ball_point(queries.reshape(3, 20, 3), radii)
    assert actual.shape == (3, 20)
    expected = compute_distances(queries, data, boxsize) <= np.tile(radii, 3)[:, None]
    assert actual.ravel().tolist() == list_neighbors(expected)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
@pytest.mark.parametrize("column_count", [1, 2, 5])
def test_rows_half_a_period_away_are_returned_once_despite_rounding(p, column_count):
    data = np.random.default_rng(6).integers(0, 6, (40, column_count)) * 0.1
    tree = KDTree(data, boxsize=0.6)
    distances, indices = tree.query(data, 40, p=p)
    assert_array_equal(np.sort(indices), np.tile(np.arange(40), (40, 1)))
    assert_allclose(distances, np.sort(compute_distances(data, data, 0.6, p)), atol=1e-13)
    for k in [1, 7, 25]:
        assert_array_equal(tree.query(data, range(1, k + 1), p=p), (distances[:, :k], indices[:, :k]))
        counts = tree.query_ball_point(data, distances[:, k], p, return_length=True)
        assert_array_equal(counts, (distances <= distances[:, [k]]).sum(axis=1))


def test_query_just_below_zero_wraps_into_the_box():
    assert KDTree([[0.0], [0.5]], boxsize=1).query([-1e-20]) == (0, 0)


@pytest.mark.parametrize("boxsize", BOXSIZES, ids=str)
@pytest.mark.parametrize("edge_count", [5, 60])
def test_counts_match_a_histogram(boxsize, edge_count, monkeypatch):
    monkeypatch.setattr(_counts, "MAX_HISTOGRAM_CELLS", 400)
    rng = np.random.default_rng(7)
    data, other_data = make_grid_points(120, 8), make_grid_points(80, 9)
    tree, other = KDTree(data, boxsize=boxsize), KDTree(other_data, boxsize=boxsize)
    radii = rng.integers(-2, 24, edge_count) / 8
    is_within = compute_distances(data, other_data, boxsize) <= radii[:, None, None]
    weights, other_weights = rng.normal(size=120), rng.normal(size=80)
    order = radii.argsort()
    for weight_pair, expected in [
        (None, is_within.sum(axis=(1, 2))),
        ((weights, other_weights), is_within @ other_weights @ weights),
        ((None, other_weights), (is_within @ other_weights).sum(axis=1)),
    ]:
        counts = tree.count_neighbors(other, radii, weights=weight_pair)
        assert counts.dtype == expected.dtype
        assert_allclose(counts, expected, atol=1e-10)
        bin_counts = tree.count_neighbors(other, radii[order], weights=weight_pair, cumulative=False)
        assert_allclose(bin_counts, np.diff(expected[order], prepend=0), atol=1e-10)


def test_results_do_not_depend_on_workers():
    rng = np.random.default_rng(10)
    data, weights = rng.random((6000, 3)), rng.normal(size=6000)
    results = []
    for workers in [1, 3]:
        tree = KDTree(data, boxsize=1)
        counts = tree.count_neighbors(tree, [0.03, 0.1], weights=weights, workers=workers)
        pairs = tree.query_pairs(0.1, output_type="ndarray", workers=workers)
        results.append([counts, pairs, *tree.query(data, 4, workers=workers)])
    np.testing.assert_equal(*results)


def test_counting_does_not_hold_the_pairs():
    tree = KDTree(np.random.default_rng(11).random((3000, 2)))
    tracemalloc.start()
    try:
        count = tree.count_neighbors(tree, 2, workers=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 3000**2
    assert peak_bytes < count


def test_first_tree_decides_the_box():
    data, other_data = make_grid_points(50, 12), make_grid_points(50, 13, -4, 8)
    periodic, plain = KDTree(data, boxsize=4), KDTree(other_data)
    assert periodic.query_ball_tree(plain, 1) == list_neighbors(compute_distances(data, other_data, 4) <= 1)
    assert plain.query_ball_tree(periodic, 1) == list_neighbors(compute_distances(other_data, data) <= 1)


@pytest.mark.parametrize("class_name", ["KDTree", "cKDTree"])
@pytest.mark.parametrize("shape", [(3,), (1, 3), (0, 3), (2, 4, 3)], ids=str)
def test_result_types_and_shapes_match_scipy(class_name, shape):
    rng = np.random.default_rng(14)
    data, x = rng.random((30, 3)), rng.random(shape)
    tree, reference = globals()[class_name](data), getattr(scipy.spatial, class_name)(data)
    for call in [
        lambda t: t.query(x),
        lambda t: t.query(x, np.int8(2)),
        lambda t: t.query(x, [1]),
        lambda t: t.query(x, [40, 2]),
        lambda t: [t.query_ball_point(x, 0.4, return_sorted=True)],
        lambda t: [t.query_ball_point(x, 0.4, return_length=True)],
        lambda t: [t.count_neighbors(t, 0.4), t.count_neighbors(t, [0.4]), t.query_pairs(0.4)],
        lambda t: [t.count_neighbors(t, 0.4, weights=np.ones(30))],
        lambda t: [t.data, t.n, t.m, t.mins, t.maxes, t.leafsize, t.boxsize, t.size, t.indices],
    ]:
        for actual, expected in zip(call(tree), call(reference), strict=True):
            assert type(actual) is type(expected)
            assert np.asarray(actual).dtype == np.asarray(expected).dtype
            assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("output_type", ["dok_array", "coo_array", "dok_matrix", "coo_matrix"])
def test_sparse_matrix_stores_zero_distances(output_type):
    tree = KDTree([[0], [1], [5]])
    matrix = tree.sparse_distance_matrix(tree, 1, output_type=output_type)
    assert type(matrix).__name__ == output_type
    assert matrix.nnz == 5
    assert_array_equal(matrix.toarray(), [[0, 1, 0], [1, 0, 0], [0, 0, 0]])


def test_tree_owns_its_data():
    data = np.array([[0.0], [1.0]])
    tree = KDTree(data)
    data[:] = 5
    assert tree.query([1]) == (0, 1)


class LabeledTree(KDTree):
    def __init__(self, data, labels):
        super().__init__(data, leafsize=3, boxsize=4)
        self.labels = labels


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_pickle_keeps_parameters_and_subclass_attributes(clone):
    data = make_grid_points(20, 15)
    tree = LabeledTree(data, "abc")
    expected = tree.query(data, 3)
    restored = clone(tree)
    assert (type(restored), restored.labels, restored.leafsize) == (LabeledTree, "abc", 3)
    assert_array_equal(restored.query(data, 3), expected)


def test_pickle_names_only_the_public_module():
    tree = cKDTree([[0.0]])
    tree.query([0])
    assert tree.size == len(tree.mins) == 1
    assert b"knn_fast.spatial." not in pickle.dumps(tree)
    assert b"scipy" not in pickle.dumps(tree)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: KDTree([1, 2]), ValueError, r"shape \(n, m\)"),
        (lambda t: KDTree([[1, np.inf]]), ValueError, r"data\[0, 1\] is inf"),
        (lambda t: KDTree([[1, 2]], leafsize=0), ValueError, "leafsize"),
        (lambda t: KDTree([[1, 2]], boxsize=2), ValueError, r"Column 1 .* \[0, 2.0\)"),
        (lambda t: KDTree([[1, 2]], boxsize=[3, 3, 3]), ValueError, "one for each of 2 columns"),
        (lambda t: t.query([0, 0, 0]), ValueError, "vectors of length 2"),
        (lambda t: t.query([0, 0], k=0), ValueError, "k must be"),
        (lambda t: t.query([0, 0], k=[1, 1.5]), ValueError, "k must be"),
        (lambda t: t.query([0, 0], p=0), ValueError, "p must be"),
        (lambda t: t.query([0, 0], workers=0), ValueError, "workers must be"),
        (lambda t: t.query([0, 0], distance_upper_bound=np.nan), ValueError, "distance_upper_bound"),
        (lambda t: t.query_ball_point([0, 0], -1), ValueError, "r must be 0 or more"),
        (lambda t: t.query_pairs([1, 2]), ValueError, "r must be one number"),
        (lambda t: t.query_pairs(1, output_type="list"), ValueError, "output_type"),
        (lambda t: t.sparse_distance_matrix(t, 1, output_type="csr"), ValueError, "output_type"),
        (lambda t: t.count_neighbors(t, [[1]]), ValueError, "one-dimensional"),
        (lambda t: t.count_neighbors(t, 1, weights=[1]), ValueError, "each of 2 points"),
        (lambda t: t.count_neighbors(KDTree(t.data), 1, weights=[1, 1]), ValueError, "must be a tuple"),
        (lambda t: t.query_ball_tree(KDTree([[0]]), 1), ValueError, "different dimensionality"),
        (lambda t: t.query_ball_tree(t.data, 1), TypeError, "other must be"),
    ],
)
def test_invalid_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(KDTree([[0, 0], [1, 1]]))


def test_searches_do_not_import_scipy():
    script = """
import sys
from knn_fast.spatial import KDTree
tree = KDTree([[0, 0], [1, 1]], boxsize=3)
tree.query([0, 1]), tree.query_pairs(2), tree.sparse_distance_matrix(tree, 2, output_type="dict")
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("boxsize", BOXSIZES, ids=str)
def test_single_query_matches_its_row_of_a_batch(boxsize):
    data, queries = make_grid_points(300, 16), make_grid_points(100, 17, -1, 5)
    tree = KDTree(data, boxsize=boxsize)
    assert_array_equal(np.stack([tree.query(query, 4) for query in queries], axis=1), tree.query(queries, 4))
    for radius in [0.5, 2.5]:
        expected = list_neighbors(compute_distances(queries, data, boxsize) <= radius)
        assert [tree.query_ball_point(query, radius) for query in queries] == expected
        assert [tree.query_ball_point(query, radius, return_length=True) for query in queries] == [*map(len, expected)]


@pytest.mark.parametrize("boxsize", [None, 4])
def test_counts_at_a_few_large_radii(boxsize):
    data = np.unique(make_grid_points(900, 18, high=2), axis=0)
    tree, radii = KDTree(data, boxsize=boxsize), np.array([-1, 1, 1.875])
    expected = (compute_distances(data, data, boxsize) <= radii[:, None, None]).sum(axis=(1, 2))
    assert_array_equal(tree.count_neighbors(tree, radii), expected)


def test_many_pairs_are_sorted():
    pairs = KDTree(np.random.default_rng(19).random((800, 2))).query_pairs(2, output_type="ndarray", workers=5)
    assert_array_equal(pairs.T, np.triu_indices(800, 1))
