"""Row filters on the backends that tests/differential.py does not draw, and the work that a filtered search does."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.sparse
from support import oracle, row_filters
from support.datasets import choose_option
from support.search_helpers import EUCLIDEAN

from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, RowFilter, RowKeys, RowMask, SearchParams, SearchStats
from knn_fast._search.backends.base import Backend


def compute_manhattan(first, second):
    return np.abs(first - second).sum()


def build_index(backend, X, Q, eligible):
    """Return an index, its form of the queries `Q`, and the oracle's distances."""
    metric = backend.removeprefix("sparse ") if backend.startswith("sparse") else "manhattan"
    distances = oracle.compute_distance_matrix(X, Q, metric)
    if backend.startswith("sparse"):
        rows, queries = scipy.sparse.csr_array(X), scipy.sparse.csr_array(Q)
    elif backend == "precomputed":
        rows, queries, metric = oracle.compute_distance_matrix(X, X, metric), distances, backend
    else:
        rows, queries, metric = X, Q, compute_manhattan
    return Index(rows, resolve_metric(metric), eligible=eligible), queries, distances


@pytest.mark.parametrize(
    ("backend", "row_count"),
    [("sparse cosine", 900), ("sparse euclidean", 900), ("sparse jaccard", 900), ("precomputed", 60), ("callable", 25)],
)
def test_random_filters_match_oracle(backend, row_count):
    rng = np.random.default_rng(row_count)
    for case in range(8):
        is_self_query = case % 4 == 0
        shape = min(row_count, 120) if is_self_query else row_count, choose_option(rng, [3, 30])  # 3 gives duplicates
        X = rng.integers(1, 3, shape) * (rng.random(shape) < 0.3).astype(float)
        Q = X if is_self_query else rng.permuted(X[:12], axis=1)
        eligible = rng.random(len(X)) < 0.8 if case % 2 else np.ones(len(X), bool)
        index, queries, distances = build_index(backend, X, Q, eligible)
        for _ in range(5):
            row_filter = row_filters.draw_row_filter(rng, distances, is_self_query)
            k, radius = choose_option(rng, [(1, None), (7, None), (7, np.median(distances)), (None, distances[0, 1])])
            params = SearchParams(k, radius, rng.random() < 0.3 and k is not None, row_filter)
            with row_filters.use_random_strategy(rng):
                result = index.search(None if is_self_query else queries, params, n_jobs=2)
            qualifies = row_filters.evaluate_row_filter(row_filter, distances.shape) & eligible
            expected = oracle.select_neighbors(distances, k, radius, params.include_ties, qualifies, is_self_query)
            oracle.assert_result_equal(result, expected, f"case {case}")


def measure_work(index, queries, row_filter):
    stats = SearchStats()
    index.search(queries, SearchParams(5, row_filter=row_filter), stats=stats)
    return stats


def make_key_filter(relation, keys, query_count):
    keys = keys.astype(np.int32)[:, None]
    return RowFilter(None, RowKeys((relation,), keys), keys[:query_count])


@pytest.mark.parametrize("kind", ["scan", "sparse"])
def test_a_scan_reads_about_the_qualifying_rows(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 40)) * (rng.random((40_000, 40)) < 0.2)
    rows = scipy.sparse.csr_array(X) if kind == "sparse" else X
    index, queries = Index(rows, EUCLIDEAN, algorithm="brute"), rows[:300]
    unfiltered = measure_work(index, queries, None)
    selective_filters = [
        RowFilter(RowMask(rng.random(len(X)) < 0.02)),
        make_key_filter("equal", rng.integers(20, size=len(X)), 300),
        make_key_filter("equal", np.arange(len(X)) // 3, 300),
        make_key_filter("earlier", np.arange(len(X)), 300),
        make_key_filter("different", np.arange(len(X)) > 39_000, 300),
    ]
    for row_filter in selective_filters:
        assert measure_work(index, queries, row_filter).scanned_count < 0.08 * unfiltered.scanned_count
    permissive = measure_work(index, queries, RowFilter(RowMask(rng.random(len(X)) < 0.9)))
    assert permissive.refined_count < 1.5 * unfiltered.refined_count


@pytest.mark.parametrize("algorithm", ["brute", "ball_tree"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_a_scan_that_gathers_allowed_rows_matches_oracle(metric, algorithm, monkeypatch):
    monkeypatch.setattr(Backend, "supports_subsets", False)
    rng = np.random.default_rng(1)
    X, queries = np.split(rng.normal(size=(5048, 43)).astype(np.float32), [5000])
    distances = oracle.compute_distance_matrix(X, queries, metric)
    index = Index(X, resolve_metric(metric), algorithm=algorithm)
    masks = [rng.random(len(X)) < fraction for fraction in (0, 0.001, 0.1, 0.4)] + [np.arange(len(X)) >= 4700]
    for is_allowed in masks:
        row_filter = RowFilter(RowMask(is_allowed))
        qualifies = np.broadcast_to(is_allowed, distances.shape)
        for k, radius in (1, None), (60, None), (None, np.median(distances)):
            result = index.search(queries, SearchParams(k, radius, row_filter=row_filter), n_jobs=2)
            oracle.assert_result_equal(result, oracle.select_neighbors(distances, k, radius, False, qualifies, False))
    if algorithm == "brute":
        scanned_count = measure_work(index, queries, RowFilter(RowMask(masks[2]))).scanned_count
        assert scanned_count == len(queries) * np.count_nonzero(masks[2])


def test_a_tree_search_within_groups_scans_no_more_than_an_unfiltered_one():
    rng = np.random.default_rng(0)
    X = rng.random((50_000, 3))
    index = Index(X, EUCLIDEAN)
    row_filter = make_key_filter("equal", rng.integers(200, size=len(X)), 200)
    assert measure_work(index, X[:200], row_filter).scanned_count < measure_work(index, X[:200], None).scanned_count


def test_a_reused_mask_is_indexed_once_single_queries_have_repaid_it():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 40))
    index, row_filter = Index(X, EUCLIDEAN, algorithm="brute"), RowFilter(RowMask(np.arange(len(X)) % 4 == 0))
    scanned_counts = [measure_work(index, X[:1], row_filter).scanned_count for _ in range(300)]
    assert (scanned_counts[0], scanned_counts[-1]) == (20_000, 5000)

    assert not pickle.loads(pickle.dumps(row_filter)).mask.cache
    backend = weakref.ref(index._backend)
    del index
    gc.collect()
    assert backend() is None
    assert not row_filter.mask.cache


def test_an_invalid_query_is_reported_by_its_index_in_the_batch():
    X = np.random.default_rng(0).random((300, 2))
    row_filter = make_key_filter("earlier", np.arange(300), 20)
    for invalid_index in (0, 13):  # no row qualifies for the first query
        queries = X[:20].copy()
        queries[invalid_index, 1] = np.inf
        with pytest.raises(ValueError, match=rf"infinity in column 1 of the queries \(row {invalid_index}\)"):
            Index(X, EUCLIDEAN).search(queries, SearchParams(2, row_filter=row_filter))


def test_arrays_of_the_wrong_shape_never_reach_the_kernels():
    index, queries = Index(np.eye(4), EUCLIDEAN), np.eye(4)
    for row_filter in [RowFilter(RowMask(np.ones(3, bool))), make_key_filter("equal", np.arange(4), 3)]:
        with pytest.raises(ValueError, match=r"row_filter\.\w+ must be a C-contiguous"):
            index.search(queries, SearchParams(1, row_filter=row_filter))
