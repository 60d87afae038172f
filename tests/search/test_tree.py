"""KD-tree and ball tree traversal, by single queries and by packets."""

import numpy as np
import pytest
from support import oracle
from support.search_helpers import EUCLIDEAN, assert_kneighbors_equal, assert_matches_oracle

from knn_fast import NearestNeighbors
from knn_fast._search import Index, SearchParams, SearchStats
from knn_fast._search.planner.plan import TreePlan


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_fewer_than_k_candidates_after_many_ties_give_no_upper_bound(algorithm):
    """The ties on the sphere force refinement, which empties the buffer. Each cluster then adds fewer than k rows."""
    for seed in range(30):
        rng = np.random.default_rng(seed)
        sphere = rng.normal(size=(1500, 8))
        sphere /= np.linalg.norm(sphere, axis=1, keepdims=True)
        centers = sphere[:8] * rng.uniform(0.9, 1, (8, 1))
        clusters = np.repeat(centers, 90, axis=0) + 1e-4 * rng.normal(size=(720, 8))
        X, Q = np.vstack([sphere, clusters]), np.zeros((1, 8))
        result = NearestNeighbors(algorithm=algorithm).fit(X).kneighbors(Q, 100)
        assert_kneighbors_equal(result, oracle.kneighbors(X, Q, 100))


@pytest.mark.parametrize(
    "params", [SearchParams(1), SearchParams(5, include_ties=True), SearchParams(40), SearchParams(radius=7.0)]
)
def test_packet_and_single_query_traversal_match_oracle(params):
    X, Q = np.split(np.random.default_rng(0).integers(25, size=(1600, 3)).astype(np.float64), [1000])
    distances = oracle.compute_distance_matrix(X, Q)
    work_counts = set()
    for uses_packets in (True, False):

        def make_plan(planner, uses_packets=uses_packets):
            return TreePlan(planner.unprojected_space, uses_packets=uses_packets)

        stats = SearchStats()
        assert_matches_oracle(Index(X, EUCLIDEAN, plan=make_plan).search(Q, params, stats=stats), distances, params)
        work_counts.add((stats.scanned_count, stats.node_bound_count))
    assert len(work_counts) == 2, "uses_packets did not change the traversal"


@pytest.mark.parametrize("params", [SearchParams(3), SearchParams(30), SearchParams(radius=0.05)])
@pytest.mark.parametrize("query_count", [259, 263])
def test_packets_that_span_partitions_match_oracle(params, query_count):
    """Few queries make each packet cross several frames, and the last packet is not full."""
    rng = np.random.default_rng(0)
    X, Q = np.split(rng.random((9001 + query_count, 3)), [9001])
    result = Index(X, EUCLIDEAN, algorithm="kd_tree").search(Q, params)
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, Q), params)


def test_packet_whose_candidates_overflow_matches_oracle():
    """Every row is within rounding error of the k-th distance."""
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 6000)
    X = np.column_stack([np.cos(angles), np.sin(angles)])
    Q = np.linspace(0, 1e-9, 512).reshape(-1, 2)
    params = SearchParams(4)
    assert_matches_oracle(Index(X, EUCLIDEAN).search(Q, params), oracle.compute_distance_matrix(X, Q), params)
