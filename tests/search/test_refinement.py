"""Refinement and collection: shared and blocked refinement, small k, duplicates, and k together with a radius."""

import numpy as np
import pytest
from support import oracle
from support.datasets import DISTRIBUTIONS
from support.search_helpers import EUCLIDEAN, assert_kneighbors_equal, assert_matches_oracle

from knn_fast import NearestNeighbors
from knn_fast._kernels import kernels
from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing.scaling import ColumnScaling
from knn_fast._search import Index, RaggedResult, SearchParams
from knn_fast._search.backends.base import QueryChunk, QueryWindow
from knn_fast._search.planner.plan import ScanPlan, TreePlan

PLAN_FACTORIES = {
    "kd_tree": lambda planner: TreePlan(planner.unprojected_space),
    "ball_tree": lambda planner: TreePlan(planner.unprojected_space, "ball_tree"),
    "scan": lambda planner: ScanPlan(planner.unprojected_space),
    "norm buckets": lambda planner: ScanPlan(planner.unprojected_space, is_norm_sorted=True),
}


@pytest.mark.parametrize("params", [SearchParams(150), SearchParams(150, include_ties=True), SearchParams(radius=63.5)])
@pytest.mark.parametrize("repeat_count", [1, 8])
def test_refinement_by_row_range_matches_oracle(repeat_count, params):
    rng = np.random.default_rng(5)
    X, Q = np.split(rng.integers(12, size=(2560, 200)).astype(np.float64), [2400])
    X = rng.permutation(np.repeat(X[::repeat_count], repeat_count, axis=0))
    result = Index(X, EUCLIDEAN, algorithm="brute").search(Q, params, n_jobs=1)
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, Q), params)


@pytest.mark.parametrize(("column_count", "dtype"), [(256, np.float32), (259, np.float64), (317, np.float32)])
@pytest.mark.parametrize(
    ("metric", "is_scaled"),
    [("euclidean", False), ("manhattan", False), ("cosine", False), ("euclidean", True), ("manhattan", True)],
)
def test_blocked_refinement_of_long_rows_matches_oracle(metric, is_scaled, column_count, dtype):
    rng = np.random.default_rng(column_count)
    rows = rng.normal(size=(790, column_count)).astype(dtype)
    rows[::97] = 0  # zero vectors
    rows[-2:] = rows[1:3]  # queries at distance 0
    rows[5:200:3] = rows[3]  # duplicates
    X, Q = np.split(rows, [700])
    factor = rng.uniform(0.5, 1, column_count) if is_scaled else None
    distances = oracle.compute_distance_matrix(X, Q, metric, factor=factor)
    index = Index(X, resolve_metric(metric), ColumnScaling(factor=factor), algorithm="brute")
    radii = np.sort(distances)[:, 200]
    for params in SearchParams(120), SearchParams(120, include_ties=True), SearchParams(radius=radii):
        assert_matches_oracle(index.search(Q, params, n_jobs=1), distances, params)


def test_blocked_refinement_of_large_float32_rows_matches_oracle():
    """With fewer than 16 lanes, float32 rows are refined in blocks only above 16 MiB."""
    X, Q = np.split(np.random.default_rng(0).random((4224, 1001), np.float32), [4200])
    params = SearchParams(1500)
    result = Index(X, EUCLIDEAN, algorithm="brute").search(Q, params, n_jobs=1)
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, Q), params)


@pytest.mark.parametrize("distribution", ["clusters", "heavy tails"])
def test_blocked_refinement_with_huge_page_buffers_matches_oracle(distribution):
    """The stored rows, the results and a chunk's scratch memory are each large enough for huge pages."""
    X, Q = np.split(DISTRIBUTIONS[distribution](np.random.default_rng(0), 2100, 264), [1400])
    model = NearestNeighbors(n_neighbors=400, algorithm="brute", n_jobs=1).fit(X)
    assert_kneighbors_equal(model.kneighbors(Q), oracle.kneighbors(X, Q, 400))


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("plan_name", ["kd_tree", "scan"])
def test_small_k_refinement_switch_does_not_change_results(plan_name, is_enabled):
    X, Q = np.split(np.random.default_rng(0).normal(size=(900, 4)), [800])

    def make_plan(planner):
        return PLAN_FACTORIES[plan_name](planner)._replace(uses_small_k_refinement=is_enabled)

    index = Index(X, EUCLIDEAN, plan=make_plan)
    distances = oracle.compute_distance_matrix(X, Q)
    for params in SearchParams(1), SearchParams(1, include_ties=True), SearchParams(4):
        assert_matches_oracle(index.search(Q, params), distances, params)


def test_radius_search_over_many_duplicates_sorts_once():
    """Sorting the result again for each group of duplicates would take many minutes."""
    X = np.repeat(np.random.default_rng(6).random((50_000, 2)), 8, axis=0)
    params = SearchParams(radius=2.0)
    assert_matches_oracle(Index(X, EUCLIDEAN).search(X[:1], params), oracle.compute_distance_matrix(X, X[:1]), params)


@pytest.mark.parametrize("k", [1, 3, 20])
@pytest.mark.parametrize("plan_name", PLAN_FACTORIES)
def test_k_with_radius_returns_nearest_within_radius_and_pads(plan_name, k):
    rng = np.random.default_rng(k)
    X, Q = np.split(rng.normal(size=(1300, 3)), [1000])
    distances = oracle.compute_distance_matrix(X, Q)
    # Each radius is an exact distance, for up to 2 * k neighbors. Every fifth is too small for any.
    radii = np.sort(distances)[np.arange(len(Q)), rng.integers(2 * k, size=len(Q))]
    radii[::5] = 0
    expected_distances, expected_row_ids = oracle.kneighbors(X, Q, k)
    is_beyond_radius = expected_distances > radii[:, None]
    expected_distances[is_beyond_radius], expected_row_ids[is_beyond_radius] = np.inf, -1

    backend = Index(X, EUCLIDEAN, plan=PLAN_FACTORIES[plan_name])._backend
    assignment = backend.assign_queries(Q, 1)  # sorted and assigned queries let a tree use packets
    partitions = None if assignment is None else assignment.partitions
    query_order = None if assignment is None else np.argsort(partitions).astype(np.int32)
    window = QueryWindow(kernels.KernelRequest(k, radii), Q, query_order=query_order, assigned_partitions=partitions)
    result = np.empty((len(Q), k)), np.empty((len(Q), k), np.int64)
    backend.search_chunk(window, QueryChunk(0, len(Q)), kernels.RectangularWriter(*result, is_indexed_by_query=True))
    assert_kneighbors_equal(result, (expected_distances, expected_row_ids))


def test_select_neighbors_appends_blocks_to_one_writer():
    distances = np.random.default_rng(0).integers(6, size=(8, 8)).astype(np.float64)
    row_ids = np.arange(8)
    request = kernels.KernelRequest(2, include_ties=True, query_row_ids=row_ids.astype(np.int32))
    writer = kernels.RaggedWriter(8)
    min_counts = []
    for start in (0, 4):
        block = distances[start : start + 4].ravel()
        min_counts.append(kernels.select_neighbors(request, block, row_ids, 8 * np.arange(5), writer, start))
    result = RaggedResult(*writer.get_arrays())
    assert min_counts == np.diff(result.query_offsets).reshape(2, 4).min(axis=1).tolist()
    assert_matches_oracle(result, distances, SearchParams(2, include_ties=True), is_self_query=True)


def test_writers_reject_results_that_do_not_fit():
    candidates = np.zeros(3), np.arange(3), np.array([0, 3])
    writer = kernels.RectangularWriter(np.empty((1, 1)), np.empty((1, 1), np.int64))
    with pytest.raises(ValueError, match="include_ties=True"):
        kernels.select_neighbors(kernels.KernelRequest(1, include_ties=True), *candidates, writer)
    with pytest.raises(ValueError, match="query_count=0"):
        kernels.select_neighbors(kernels.KernelRequest(1), *candidates, kernels.RaggedWriter(0))


def test_request_rejects_k_below_one():
    with pytest.raises(ValueError, match="got k=0"):
        kernels.KernelRequest(0)
