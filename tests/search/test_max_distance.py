"""The k nearest rows within a radius, through every backend."""

import numpy as np
import pytest
import scipy.sparse
from support import oracle

from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, SearchParams


@pytest.mark.parametrize("backend", ["kd_tree", "ball_tree", "brute", "sparse", "precomputed"])
@pytest.mark.parametrize("is_self_query", [False, True])
@pytest.mark.parametrize("k", [1, 7, 400])
def test_k_nearest_within_a_radius(backend, is_self_query, k):
    rng = np.random.default_rng(k)
    X = rng.integers(0, 6, (300, 4)).astype(float)
    Q = X if is_self_query else rng.integers(0, 6, (40, 4)).astype(float)
    distances = oracle.compute_distance_matrix(X, Q)
    if backend == "precomputed":
        index, queries = Index(oracle.compute_distance_matrix(X, X), resolve_metric("precomputed")), distances
    elif backend == "sparse":
        index, queries = Index(scipy.sparse.csr_array(X), resolve_metric("euclidean")), scipy.sparse.csr_array(Q)
    else:
        index, queries = Index(X, resolve_metric("euclidean"), algorithm=backend), Q
    queries = None if is_self_query else queries

    for radius in [0.0, 2**0.5, np.inf, rng.uniform(0, 3, len(Q))]:
        within_radius = oracle.select_neighbors(distances, radius=radius, is_self_query=is_self_query)
        expected = [oracle.Neighbors(neighbors.distances[:k], neighbors.row_ids[:k]) for neighbors in within_radius]
        oracle.assert_result_equal(index.search(queries, SearchParams(k, radius)), expected)

        padded = index.search(queries, SearchParams(k, radius, pads_result=True))
        for neighbors, query_distances, row_ids in zip(expected, *padded, strict=True):
            padding_count = k - len(neighbors.row_ids)
            assert row_ids.tolist() == neighbors.row_ids.tolist() + [-1] * padding_count
            assert query_distances.tolist() == neighbors.distances.tolist() + [np.inf] * padding_count
