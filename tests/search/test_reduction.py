"""Identical queries and large ties: equal to the plain search, with less work and bounded memory."""

import numpy as np
import pytest
import scipy.sparse as sp
from support.oracle import compute_distance_matrix, select_neighbors

from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, SearchParams, SearchStats, executor
from knn_fast._search.reduction import INITIAL_MAX_TIES

EUCLIDEAN = resolve_metric("euclidean", 2, None)
LAYOUTS = ["kd_tree", "ball_tree", "brute", "sparse"]


def make_index(X, layout, metric=EUCLIDEAN):
    return Index(sp.csr_array(X), metric) if layout == "sparse" else Index(X, metric, algorithm=layout)


def summarize_neighbors(distances, row_ids):
    return len(row_ids), row_ids @ np.arange(len(row_ids)), distances.max()


def summarize_result(result):
    distances, row_ids, offsets = result.to_ragged()
    ranges = map(slice, offsets[:-1], offsets[1:], strict=True)
    return np.reshape([summarize_neighbors(distances[entries], row_ids[entries]) for entries in ranges], (-1, 3))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("k", "n_jobs"), [(1, 1), (7, 2)])
@pytest.mark.parametrize("is_self_query", [False, True])
def test_reduction_with_ties_of_every_size_matches_oracle(layout, k, n_jobs, is_self_query, monkeypatch):
    monkeypatch.setattr(executor, "MIN_PARALLEL_COST_NS", 100)
    monkeypatch.setattr("knn_fast._search.reduction.MAX_COUNT_GROWTH", 2)
    rng = np.random.default_rng(0)
    X = rng.geometric(0.6, size=(900, 2)) - 1.0
    Q = np.vstack([rng.integers(8, size=(200, 2)) / 2, rng.random((100, 2))])
    distances = compute_distance_matrix(X, X if is_self_query else Q, "euclidean")
    expected = select_neighbors(distances, k, include_ties=True, is_self_query=is_self_query)
    progress_counts = []
    actual = make_index(X, layout).search_and_reduce(
        None if is_self_query else Q, SearchParams(k, None, True), summarize_result, n_jobs, progress_counts.append
    )
    np.testing.assert_array_equal(actual, [summarize_neighbors(*neighbors) for neighbors in expected])
    assert actual[:, 0].min() < 100
    assert actual[:, 0].max() > 2 * (k + INITIAL_MAX_TIES)  # needs a third pass
    assert sum(progress_counts) == len(actual)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_identical_queries_are_searched_once(layout):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 4))
    Q = rng.normal(size=(400, 4))
    Q[::4] = 0
    stats = SearchStats()
    result = make_index(X, layout, resolve_metric("cosine", 2, None)).search(Q, SearchParams(3), 1, stats=stats)
    expected = select_neighbors(compute_distance_matrix(X, Q, "cosine"), 3)
    np.testing.assert_array_equal(result.row_ids, [neighbors.row_ids for neighbors in expected])
    assert stats.refined_count < 5 * len(X)


def test_distinct_queries_that_tie_with_every_row_are_reduced_in_bounded_steps(monkeypatch):
    monkeypatch.setattr(executor, "MAX_STEP_NEIGHBORS", 5000)
    X = np.arange(2000.0).reshape(1000, 2)
    neighbor_counts = []

    def count_neighbors(result):
        neighbor_counts.append(result.row_ids.size)
        return np.diff(result.query_offsets)

    index = Index(X, resolve_metric("hamming", 2, None))
    index.search_and_reduce(-1 - X[:50], SearchParams(5, None, True), count_neighbors, 1)
    assert sum(neighbor_counts) == 50 * len(X)
    assert max(neighbor_counts) <= 5000


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nearer_rows_replace_a_large_tie_that_was_found_first(layout):
    rng = np.random.default_rng(0)
    X = np.zeros((3000, 40))
    X[:, 1:] = rng.integers(2, size=(3000, 39))
    X[-8:, 0] = np.arange(1, 9)
    Q = np.eye(2, 40) * [[1], [0]]
    params = SearchParams(5, None, True)
    result = make_index(X, layout, resolve_metric("cosine", 2, None)).search(Q, params)
    expected = select_neighbors(compute_distance_matrix(X, Q, "cosine"), 5, include_ties=True)
    assert [len(neighbors.row_ids) for neighbors in expected] == [5, 3000]
    np.testing.assert_array_equal(result.row_ids, np.concatenate([neighbors.row_ids for neighbors in expected]))
