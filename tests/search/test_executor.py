"""Results do not depend on how a batch is divided into windows, chunks and row stripes, or on concurrent searches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from differential import ALGORITHMS
from support import oracle
from support.search_helpers import EUCLIDEAN, assert_kneighbors_equal, assert_matches_oracle, force_parallel_execution

from knn_fast import NearestNeighbors
from knn_fast._kernels import kernels
from knn_fast._search import Index, SearchParams, executor
from knn_fast._search.backends.base import QueryChunk, QueryWindow


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("column_count", [2, 6, 30])
def test_batch_size_and_k_do_not_change_results(algorithm, column_count, monkeypatch):
    X, Q = np.split(np.random.default_rng(0).normal(1000, 1, (9000, column_count)).astype(np.float32), [6000])
    model = NearestNeighbors(algorithm=algorithm).fit(X)
    expected = model.kneighbors(Q, 10)
    assert_kneighbors_equal(model.kneighbors(Q, 5), [array[:, :5] for array in expected])
    for batch_size in (1, 9, 100):
        assert_kneighbors_equal(model.kneighbors(Q[:batch_size], 10), [array[:batch_size] for array in expected])
    monkeypatch.setattr(executor, "WINDOW_BYTES_PER_THREAD", 10_000)  # many windows
    assert_kneighbors_equal(model.kneighbors(np.asfortranarray(Q), 10), expected)


@pytest.mark.parametrize(
    "params", [SearchParams(3), SearchParams(3, include_ties=True), SearchParams(radius=np.linspace(0, 2, 3001))]
)
def test_one_window_per_thread_matches_oracle_and_locates_invalid_query(params):
    X, Q = np.split(np.random.default_rng(0).integers(40, size=(8001, 3)).astype(np.float64), [5000])
    index = Index(X, EUCLIDEAN)
    index._backend.min_window_size = 300
    assert_matches_oracle(index.search(Q, params, n_jobs=3), oracle.compute_distance_matrix(X, Q), params)
    Q[2777, 1] = np.inf
    with pytest.raises(ValueError, match=r"infinity .*\(row 2777\)"):
        index.search(Q, params, n_jobs=3)


@pytest.mark.parametrize("params", [SearchParams(6), SearchParams(6, include_ties=True), SearchParams(radius=9.0)])
def test_parallelizing_over_rows_matches_oracle(params, monkeypatch):
    force_parallel_execution(monkeypatch)
    X, Q = np.split(np.random.default_rng(1).integers(0, 6, (9005, 24)), [9000])
    result = Index(X, EUCLIDEAN, algorithm="brute").search(Q, params, n_jobs=4)
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, Q), params)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_concurrent_searches_of_one_model_agree(algorithm):
    X, Q = np.split(np.random.default_rng(5).random((8000, 6)), [5000])
    model = NearestNeighbors(algorithm=algorithm).fit(X)
    expected = model.kneighbors(Q)
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(model.kneighbors, [Q] * 12):
            assert_kneighbors_equal(result, expected)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("column_count", [3, 40])
def test_kernel_search_of_empty_chunk_writes_nothing(algorithm, column_count):
    X = np.random.default_rng(0).normal(size=(500, column_count))
    backend = Index(X, EUCLIDEAN, algorithm=algorithm)._backend
    writer = kernels.RaggedWriter(0)
    backend.search_chunk(QueryWindow(kernels.KernelRequest(3), X), QueryChunk(0, 0), writer)
    assert [array.tolist() for array in writer.get_arrays()] == [[], [], [0]]
