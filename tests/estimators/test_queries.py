"""Searches through NearestNeighbors, the trees and the graphs, on rows full of ties."""

import pickle

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import DistanceMetric

import knn_fast
from knn_fast import BallTree, KDTree, NearestNeighbors

X = np.random.default_rng(0).integers(0, 5, (90, 3))
QUERIES = np.random.default_rng(1).integers(0, 5, (40, 3))
DISTANCES = np.abs(QUERIES[:, None] - X).sum(axis=2)
ORDER = np.argsort(DISTANCES, axis=1, kind="stable")
SORTED = np.sort(DISTANCES, axis=1)


def assert_radius_result(radius, distances, row_ids):
    assert distances.shape == row_ids.shape == (len(QUERIES),)
    for query, query_radius in enumerate(np.broadcast_to(radius, len(QUERIES))):
        is_within = SORTED[query] <= query_radius
        assert_array_equal(row_ids[query], ORDER[query, is_within], strict=True)
        assert_array_equal(distances[query], SORTED[query, is_within] * 1.0, strict=True)


@pytest.mark.parametrize("radius", [0, 2, np.inf, np.arange(40) % 4])
def test_radius_neighbors(radius):
    assert_radius_result(radius, *NearestNeighbors(p=1).fit(X).radius_neighbors(QUERIES, radius))


@pytest.mark.parametrize("radius", [-1, np.nan, [1, 2], None])
def test_invalid_radius_raises(radius):
    with pytest.raises(ValueError, match="radius"):
        KDTree(X).query_radius(QUERIES, radius)


@pytest.mark.parametrize(("k", "error"), [(0, ValueError), (-1, ValueError), (91, ValueError), (1.5, TypeError)])
def test_invalid_k_raises(k, error):
    with pytest.raises(error, match="n_neighbors"):
        NearestNeighbors().fit(X).kneighbors(QUERIES, k)


@pytest.mark.parametrize("tree_class", [KDTree, BallTree])
def test_tree_queries_match_oracle(tree_class):
    tree = pickle.loads(pickle.dumps(tree_class(X, 10, p=1)))
    assert_array_equal(tree.data, X)
    assert_array_equal(tree.query(QUERIES, 7), (SORTED[:, :7], ORDER[:, :7]))
    assert_array_equal(tree.query(QUERIES, return_distance=False), ORDER[:, :1])
    assert_radius_result(2, *tree.query_radius(QUERIES, 2, return_distance=True)[::-1])
    for count in (3, 40):
        radii = np.arange(count) % 4
        expected = (DISTANCES[:count] <= radii[:, None]).sum(axis=1)
        assert_array_equal(tree.query_radius(QUERIES[:count], radii, count_only=True), expected)
    assert_array_equal(tree.two_point_correlation(QUERIES, [3, 0, 1]), [np.sum(r >= DISTANCES) for r in (3, 0, 1)])


def test_fit_on_tree_reuses_its_rows_and_metric():
    model = NearestNeighbors().fit(BallTree(X, metric="manhattan"))
    assert (model.algorithm_, model.effective_metric_) == ("ball_tree", "manhattan")
    assert_array_equal(model.kneighbors(QUERIES, return_distance=False), ORDER[:, :5])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("manhattan", {}),
        ("minkowski", {"p": 3}),
        ("minkowski", {"p": 3, "w": np.array([1.0, 2.0, 3.0])}),
        ("seuclidean", {"V": np.array([1.0, 2.0, 3.0])}),
        ("mahalanobis", {"VI": np.eye(3) + 1}),
        ("pyfunc", {"func": lambda a, b: np.abs(a - b).max()}),
    ],
)
def test_distance_metric_objects_are_accepted(name, arguments):
    metric = DistanceMetric.get_metric(name, **arguments)
    for tree in (BallTree(X, metric=metric), BallTree(X, metric=name, **arguments)):
        assert_allclose(tree.query(QUERIES, 9)[0], np.sort(metric.pairwise(QUERIES, X))[:, :9])


def test_graphs_are_sorted_by_distance_and_keep_explicit_zeros():
    graph = knn_fast.KNeighborsTransformer(n_neighbors=3, p=1).fit(X).transform(QUERIES)
    assert graph.shape == (40, 90)
    assert_array_equal(graph.indices.reshape(40, 4), ORDER[:, :4])
    assert_array_equal(graph.data.reshape(40, 4), SORTED[:, :4])
    graph = knn_fast.RadiusNeighborsTransformer(radius=2, p=1, mode="connectivity").fit(X).transform(QUERIES)
    assert_array_equal(graph.toarray(), DISTANCES <= 2)


@pytest.mark.parametrize(("include_self", "diagonal"), [(False, 0), (True, 1), ("auto", 1)])
def test_graph_functions(include_self, diagonal):
    rows = [[0], [1], [3]]
    within = knn_fast.radius_neighbors_graph(rows, 1, include_self=include_self)
    assert_array_equal(within.toarray(), [[diagonal, 1, 0], [1, diagonal, 0], [0, 0, diagonal]])
    nearest = knn_fast.kneighbors_graph(NearestNeighbors().fit(rows), 1, include_self=include_self)
    assert nearest.indices.tolist() == ([0, 1, 2] if diagonal else [1, 0, 1])


@pytest.mark.parametrize("sparse_format", ["bsr", "dia", "dok"])
def test_graph_format_without_explicit_zeros_raises(sparse_format):
    graph = knn_fast.kneighbors_graph(X[:9], 5, mode="distance")
    model = NearestNeighbors(metric="precomputed").fit(graph)
    for method in (model.fit, model.kneighbors):
        with pytest.raises(TypeError, match="explicit zeros"):
            method(graph.asformat(sparse_format))


def test_graphs_follow_sparse_interface_config():
    assert isinstance(knn_fast.kneighbors_graph(X, 2), sparse.csr_matrix)
    with sklearn.config_context(sparse_interface="sparray"):
        assert isinstance(knn_fast.kneighbors_graph(X, 2), sparse.csr_array)


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_named_tree_accepts_p_below_one(algorithm):
    rows, queries = np.split(np.random.default_rng(0).random((520, 3)), [500])
    expected = (np.abs(queries[:, None] - rows) ** 0.5).sum(axis=2).argsort(axis=1)[:, :5]
    model = NearestNeighbors(algorithm=algorithm, p=0.5).fit(rows)
    assert model.algorithm_ == algorithm
    assert_array_equal(model.kneighbors(queries, return_distance=False), expected)
