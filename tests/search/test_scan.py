"""The quantized scan: binary rows, inverted lists, and packets over norm buckets.

The norm bucket tests use few columns, where the bounds are tightest, and many queries, to reach those bounds.
"""

import numpy as np
import pytest
from support import oracle
from support.datasets import DISTRIBUTIONS
from support.search_helpers import EUCLIDEAN, assert_kneighbors_equal, assert_matches_oracle

from knn_fast import NearestNeighbors
from knn_fast._estimators.access import get_fitted_state
from knn_fast._kernels import kernels
from knn_fast._search import Index, SearchParams, SearchStats
from knn_fast._search.planner.plan import ScanPlan


def build_norm_sorted_index(rows, needs_rotation=False):
    def make_plan(planner):
        return ScanPlan(planner.unprojected_space, needs_rotation=needs_rotation, is_norm_sorted=True)

    return Index(rows, EUCLIDEAN, plan=make_plan)


@pytest.mark.parametrize("column_count", [254, 255, 256, 1100])
@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize("algorithm", ["brute", "ball_tree"])
def test_binary_rows_of_any_density_do_not_overflow_counters(algorithm, metric, column_count):
    rng = np.random.default_rng(6)
    uniforms = rng.random((1620, column_count))
    rows = uniforms < rng.choice([0, 0.01, 0.5, 0.97, 1], (1620, 1), p=[0.02, 0.3, 0.36, 0.3, 0.02])
    rows[-2], rows[-1] = False, True
    X, Q = np.split(rows, [1600])
    model = NearestNeighbors(n_neighbors=50, metric=metric, algorithm=algorithm).fit(X)
    assert_kneighbors_equal(model.kneighbors(Q), oracle.kneighbors(X, Q, 50, metric))


def test_query_nearest_to_empty_centroid_is_assigned_to_existing_list():
    X, Q = np.split(np.random.default_rng(0).normal(size=(2040, 40)), [2000])
    Q += 1000
    partitioner = kernels.CentroidPartitioner(np.float32([[0] * 40, [50] * 40]), np.arange(40), 40)

    def make_plan(planner):
        return ScanPlan(planner.unprojected_space, "ball_tree", partitioner, uses_inverted_lists=True)

    index = Index(X, EUCLIDEAN, plan=make_plan)
    assert (index._backend.assign_queries(Q, 1).partitions == 1).all()  # the first centroid's rows fill lists 0 and 1
    params = SearchParams(5)
    result = index.search(Q, params, stats=SearchStats())  # `stats` bypasses the small-batch path
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, Q), params)


@pytest.mark.parametrize(("column_count", "needs_rotation"), [(1, False), (2, False), (3, False), (12, True)])
@pytest.mark.parametrize("distribution", ["uniform", "heavy tails", "outliers", "shell", "grid"])
def test_norm_buckets_match_oracle(distribution, column_count, needs_rotation):
    X, Q = np.split(DISTRIBUTIONS[distribution](np.random.default_rng(column_count), 1500, column_count), [701])
    index = build_norm_sorted_index(X, needs_rotation)
    distances = oracle.compute_distance_matrix(X, Q)
    for params in SearchParams(1), SearchParams(3, include_ties=True), SearchParams(9):
        assert_matches_oracle(index.search(Q, params), distances, params)


def test_norm_buckets_allow_for_worst_case_quantization_error():
    """In both rows and queries, the codes favor the first prototype, and the quantization errors favor the second."""
    prototypes = 126 * np.array([[1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 1, 1, 1]]) + [[-0.49], [0.49]]
    prototypes[:, 0] = 127
    X = np.r_[1e-4 * np.random.default_rng(0).normal(size=(2048, 8)), prototypes.repeat(32, axis=0)]
    X[-64:, 1] += 1e-6 * np.arange(64)  # otherwise they would be indexed as duplicates
    Q = np.tile([127, 100, 99.51, 99.51, 99.51, 100.49, 100.49, 100.49], (32, 1))
    Q[:, 2] += np.arange(-8, 24)  # crosses the bisector of the prototypes
    params = SearchParams(1)
    assert_matches_oracle(build_norm_sorted_index(X).search(Q, params), oracle.compute_distance_matrix(X, Q), params)


def test_norm_buckets_in_several_lists_and_blocks_match_oracle():
    X, Q = np.split(np.random.default_rng(0).standard_t(2, (40_050, 5)), [40_001])
    index = build_norm_sorted_index(X)
    distances = oracle.compute_distance_matrix(X, Q)
    for params in SearchParams(1), SearchParams(128):
        assert_matches_oracle(index.search(Q, params, n_jobs=1), distances, params)


@pytest.mark.parametrize("k", [1, 4])
def test_norm_bucket_self_query_excludes_own_row(k):
    X = np.random.default_rng(0).integers(9, size=(600, 4)).astype(np.float32)
    params = SearchParams(k)
    result = build_norm_sorted_index(X).search(None, params)
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, X), params, is_self_query=True)


def test_norm_buckets_prune_with_zero_vectors_under_cosine(measure_search_stats):
    """The embedding does not preserve order for zero vectors, so every threshold must come from exact distances."""
    rows = np.random.default_rng(0).normal(size=(6100, 10))
    rows[777], rows[-100::32] = 0, 0
    X, Q = np.split(rows, [6000])
    model = NearestNeighbors(n_neighbors=3, metric="cosine", algorithm="brute").fit(X)
    assert get_fitted_state(model).index.plan.is_norm_sorted
    assert_kneighbors_equal(model.kneighbors(Q), oracle.kneighbors(X, Q, 3, "cosine"))
    assert measure_search_stats(model, Q[1:32]).refined_count < 20


def test_planner_uses_norm_buckets_unless_rows_are_clustered():
    rng = np.random.default_rng(0)
    gaussian_rows = rng.normal(size=(2000, 10))
    clustered_rows = gaussian_rows / 10 + rng.normal(size=(6, 10))[np.arange(2000) % 6]
    assert Index(gaussian_rows, EUCLIDEAN, expected_k=1).plan.is_norm_sorted
    plan = Index(clustered_rows, EUCLIDEAN, expected_k=1).plan
    assert not (isinstance(plan, ScanPlan) and plan.is_norm_sorted)
