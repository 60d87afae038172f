"""`find_neighbors`, and the direct scan behind it. tests/differential.py tests the scan's error bounds."""

import ctypes
import mmap
import sys
import tracemalloc
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import datasets, oracle

from knn_fast import NearestNeighbors, find_neighbors
from knn_fast._kernels import kernels
from knn_fast._search import direct, index

METRICS = sorted(kernels.DIRECT_METRIC_KINDS)


@pytest.fixture
def forbid_index(monkeypatch):
    monkeypatch.setattr(index.Index, "__init__", lambda *args, **kwargs: pytest.fail("an index was built"))


def assert_equals_oracle(result, X, queries, k, metric="euclidean", radius=None, row_mask=None):
    distances = oracle.compute_distance_matrix(X, X if queries is None else queries, metric)
    expected_distances, expected_row_ids = np.full((len(distances), k), np.inf), np.full((len(distances), k), -1)
    for i, neighbors in enumerate(oracle.select_neighbors(distances, k, radius, False, row_mask, queries is None)):
        expected_distances[i, : len(neighbors.row_ids)] = neighbors.distances
        expected_row_ids[i, : len(neighbors.row_ids)] = neighbors.row_ids
    np.testing.assert_array_equal(result[0], expected_distances, strict=True)
    np.testing.assert_array_equal(result[1], expected_row_ids, strict=True)


def count_refined_rows(X, queries, metric, k):
    request = kernels.KernelRequest(k)
    writer = kernels.RaggedWriter(len(queries))
    scan = kernels.DirectScan(X, direct.get_direct_metric(metric, X.shape[1]))
    scan.search(request, queries, writer, 0, len(queries))
    return request.refined_count / len(queries)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "int64"])
def test_few_queries_equal_oracle_without_index(forbid_index, metric, dtype):
    rng = np.random.default_rng(0)
    for row_count, column_count, query_count in [(3, 1, 2), (403, 3, 9), (403, 21, 1), (403, 21, 18), (333, 70, 5)]:
        X, queries = (rng.uniform(0, 9, (count, column_count)).astype(dtype) for count in (row_count, query_count))
        assert_equals_oracle(find_neighbors(X, queries, 3, metric=metric), X, queries, 3, metric)


@pytest.mark.parametrize("distribution", datasets.DISTRIBUTIONS)
@pytest.mark.parametrize("shape", [(2500, 33), (700, 140)])
def test_euclidean_codes_equal_oracle(forbid_index, distribution, shape):
    """These shapes have enough values for 16-bit codes, in each of the two layouts."""
    rows = datasets.DISTRIBUTIONS[distribution](np.random.default_rng(0), *shape)
    X, queries = rows[:-8], rows[-8:]
    assert_equals_oracle(find_neighbors(X, queries, 3), X, queries, 3)


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize(("row_count", "query_count"), [(2000, 7), (60, 40), (40, None), (20, 1)])
def test_filters_and_threads_equal_oracle(forbid_index, monkeypatch, n_jobs, row_count, query_count):
    monkeypatch.setattr(direct, "MIN_PARALLEL_COST_NS", 1)
    rng = np.random.default_rng(1)
    X = rng.integers(4, size=(row_count, 5)).astype(np.float32)
    queries = None if query_count is None else rng.integers(4, size=(query_count, 5)).astype(np.float64)
    radius, row_mask = rng.uniform(0, 4, query_count or row_count), rng.random(row_count) < 0.3
    assert_equals_oracle(find_neighbors(X, queries, 4, n_jobs=n_jobs), X, queries, 4)
    result = find_neighbors(X, queries, 4, max_distance=radius, row_mask=row_mask, n_jobs=n_jobs)
    assert_equals_oracle(result, X, queries, 4, radius=radius, row_mask=row_mask)


def make_frame(values):
    return pd.DataFrame({"a": values[:, 0], "b": values[:, 1], "c": np.where(values[:, 2] > 0.5, "x", "y")})


@pytest.mark.parametrize(
    ("convert", "params"),
    [
        (np.ndarray.tolist, {}),
        (lambda values: values.astype(">f8"), {}),
        (lambda values: values > 0.5, {}),
        (np.asfortranarray, {"p": 1}),
        (pd.DataFrame, {"metric": "cosine"}),
        (make_frame, {}),
        (sparse.csr_array, {"metric": "cosine"}),
        (np.asarray, {"p": 3}),
        (np.asarray, {"metric_params": {"w": [1, 2, 3]}}),
        (np.asarray, {"metric": "mahalanobis"}),
        (np.asarray, {"metric": lambda a, b: abs(a - b).max()}),
    ],
)
def test_any_input_equals_estimator(convert, params):
    values = np.random.default_rng(2).random((40, 3))
    X, filters = convert(values[:30]), {"max_distance": 0.4, "row_mask": np.arange(30) % 3 > 0}
    model = NearestNeighbors(n_neighbors="sqrt", **params).fit(X)
    for queries in (convert(values[30:]), None):
        result = find_neighbors(X, queries, "sqrt", **params, **filters)
        np.testing.assert_array_equal(result, model.kneighbors(queries, **filters))
        np.testing.assert_array_equal(find_neighbors(X, queries, 5, **params), model.kneighbors(queries))


def test_large_batch_builds_index(monkeypatch):
    monkeypatch.setattr(kernels, "DirectScan", None)
    X = np.random.default_rng(3).random((10_000, 2))
    np.testing.assert_array_equal(find_neighbors(X), NearestNeighbors().fit(X).kneighbors())


def test_duplicate_rows_are_indexed(monkeypatch):
    monkeypatch.setattr(kernels, "DirectScan", None)
    X, queries = np.zeros((200_000, 2)), np.random.default_rng(3).random((60, 2))
    assert (find_neighbors(X, queries, 2)[1] == [0, 1]).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fitted_model_scans_only_rows_of_selective_mask(metric):
    rng = np.random.default_rng(3)
    X, queries = rng.random((30_000, 64), np.float32), rng.random((9, 64))
    row_mask = rng.random(len(X)) < 0.01
    X[row_mask.argmax()] = np.finfo(np.float32).max
    model = NearestNeighbors(n_neighbors=4, metric=metric).fit(X)
    queries[8, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN in column 1 of the queries \(row 8\)"):
        model.kneighbors(queries, row_mask=row_mask)
    with patch.object(direct, "search_directly", wraps=direct.search_directly) as search_directly:
        distances, row_ids = model.kneighbors(queries[:8], row_mask=row_mask)
    search_directly.assert_called_once()
    assert_equals_oracle(
        (distances, np.flatnonzero(row_mask).searchsorted(row_ids)), X[row_mask], queries[:8], 4, metric
    )
    assert row_mask[row_ids].all()


def test_mask_without_rows_gives_padding():
    distances, row_ids = find_neighbors(np.eye(3), np.eye(3), 2, row_mask=[False] * 3)
    assert np.isinf(distances).all()
    assert (row_ids == -1).all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "1e.200")])
def test_invalid_value_is_located(metric, value, message):
    valid = np.random.default_rng(4).random((300, 20))
    for row in (0, 150, 299):
        invalid = valid.copy()
        invalid[row, 19] = value
        for row_mask in (None, np.arange(300) != row):
            with pytest.raises(ValueError, match=rf"{message} in column 19 of the training data \(row {row}\)"):
                find_neighbors(invalid, valid[:5], metric=metric, row_mask=row_mask)
        with pytest.raises(ValueError, match=rf"{message} in column 19 of the queries \(row {row}\)"):
            find_neighbors(valid[:9], invalid, metric=metric)
    with pytest.raises(ValueError, match=f"{message} in column 0 of the training data"):
        find_neighbors(np.full((9, 1), value), np.zeros((1, 1)), metric=metric)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_neighbors": 0}, "n_neighbors must be"),
        ({"n_neighbors": True}, "n_neighbors must be"),
        ({"n_neighbors": 7}, "too few training rows"),
        ({"n_neighbors": 6, "queries": None}, "excluded from its own"),
        ({"queries": np.zeros((1, 2))}, "has 2 features"),
        ({"metric": "euclid"}, "Unknown metric"),
        ({"p": 0}, "p must be"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"max_distance": -1}, "max_distance must be 0 or more"),
        ({"max_distance": [1, 2]}, "one for each of 6 queries"),
        ({"row_mask": [True]}, "row_mask has shape"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        find_neighbors(np.eye(6), **{"queries": np.eye(6)} | arguments)


def test_rows_are_not_copied():
    X = np.random.default_rng(5).random((20_000, 32), np.float32)
    find_neighbors(X, X[:10])
    tracemalloc.start()
    try:
        find_neighbors(X, X[:10])
        assert tracemalloc.get_traced_memory()[1] < len(X)
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_nothing_is_read_past_the_end(dtype):
    """The matrix ends at an unreadable page, as one that is mapped from a file may."""
    size = 8 * mmap.PAGESIZE
    buffer = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(buffer.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    values = buffer[:size].view(dtype)
    values[:] = np.random.default_rng(6).random(len(values))
    for row_count, column_count in [(2, 1), (64, 1), (64, 3), (64, 9), (64, 17)]:
        X = values[-row_count * column_count :].reshape(row_count, column_count)
        for metric in METRICS:
            assert_equals_oracle(find_neighbors(X, X[-5:], row_count, metric=metric), X, X[-5:], row_count, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("column_count", [3, 40])
def test_filter_prunes_most_rows(metric, column_count):
    values = np.random.default_rng(7).standard_normal((20_008, column_count))
    assert count_refined_rows(values[8:], values[:8], metric, 5) < 100


def test_filter_prunes_sorted_offset_and_clustered_rows():
    rng = np.random.default_rng(8)
    timestamps = 1.7e9 + np.arange(200_000.0)[:, None]
    assert count_refined_rows(timestamps, timestamps[-8:], "euclidean", 5) < 1500
    clusters = rng.integers(2, size=(20_008, 1)) + 1e-3 * rng.standard_normal((20_008, 32))
    assert count_refined_rows(clusters[8:], clusters[:8], "euclidean", 5) < 600
