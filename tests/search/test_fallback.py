"""Queries for which an embedding's bound is loose still refine few rows. The tests count work, and never time it."""

import numpy as np
import pytest
from support import oracle
from support.search_helpers import assert_matches_oracle, force_parallel_execution

from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search import Index, SearchParams, SearchStats
from knn_fast._search.planner.plan import ScanPlan, TreePlan

ROW_COUNT = 12_000
QUERY_COUNT = 32
K = 5


def make_tree_plan(planner):
    return planner.add_partitioner(TreePlan(planner.unprojected_space))


def make_scan_plan(planner):
    return ScanPlan(planner.unprojected_space)


def make_norm_sorted_plan(planner):
    return ScanPlan(planner.unprojected_space, is_norm_sorted=planner.unprojected_space.embedding_spec.is_l2)


def make_projected_tree_plan(planner):
    return planner.add_partitioner(TreePlan(planner.fit_projected_space()))


def make_projected_scan_plan(planner):
    return ScanPlan(planner.fit_projected_space())


def make_uniform_rows(column_count):
    return np.split(np.random.default_rng(0).random((ROW_COUNT + QUERY_COUNT, column_count)), [ROW_COUNT])


def make_off_subspace_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 4)) @ rng.normal(size=(4, 32)) + 0.01 * rng.normal(size=(ROW_COUNT, 32))
    return X, 3 * rng.normal(size=(QUERY_COUNT, 32))


def measure_refined_fraction(X, Q, metric, plan, scaling=None):
    """Check each kind of search against the oracle. Return the largest fraction of the rows that one refines."""
    scaling = scaling or ColumnScaling()
    index = Index(X, resolve_metric(metric), scaling, plan=plan)
    distances = oracle.compute_distance_matrix(
        X, Q, metric, factor=scaling.factor, categorical=scaling.categorical_mask, missing=scaling.missing_distance
    )
    radius = np.sort(distances, axis=1)[:, K - 1]
    refined_counts = []
    for params in SearchParams(1), SearchParams(K), SearchParams(K, include_ties=True), SearchParams(radius=radius):
        stats = SearchStats()
        assert_matches_oracle(index.search(Q, params, n_jobs=1, stats=stats), distances, params)
        refined_counts.append(stats.refined_count)
    return max(refined_counts) / (len(Q) * len(X))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("sentinel", [99_999, -1e9])
@pytest.mark.parametrize(
    ("plan", "max_fraction"), [(make_tree_plan, 0.1), (make_scan_plan, 0.25), (make_norm_sorted_plan, 0.25)]
)
def test_far_queries_refine_few_rows(metric, sentinel, plan, max_fraction):
    X, Q = make_uniform_rows(3)
    Q[1:, 0] = sentinel
    assert measure_refined_fraction(X, Q, metric, plan) < max_fraction


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
@pytest.mark.parametrize("far_columns", [slice(1), slice(None)])
def test_substitutes_of_far_queries_prune_without_a_fallback(metric, far_columns):
    X, Q = make_uniform_rows(12)
    Q[:, far_columns] = 99_999
    assert measure_refined_fraction(X, Q, metric, make_scan_plan) < 0.02


@pytest.mark.parametrize("plan", [make_projected_tree_plan, make_projected_scan_plan])
def test_substitutes_of_far_queries_prune_after_a_projection(plan):
    X, Q = make_off_subspace_rows()
    Q[:, 0] = 99_999
    assert measure_refined_fraction(X, Q, "euclidean", plan) < 0.02


@pytest.mark.parametrize("plan", [make_tree_plan, make_scan_plan])
def test_far_queries_refine_few_rows_of_a_table_with_categories_and_nan(plan):
    X, Q = make_uniform_rows(3)
    X[:, 1], Q[:, 1] = np.floor(3 * X[:, 1]), np.floor(3 * Q[:, 1])
    X[::50, 2] = np.nan
    Q[:, 0] = 1e7
    scaling = ColumnScaling(factor=np.ones(3), categorical_mask=np.arange(3) == 1, missing_distance=np.ones(3))
    assert measure_refined_fraction(X, Q, "euclidean", plan, scaling) < 0.7


@pytest.mark.parametrize("sentinel_row_count", [0, 20])
def test_far_queries_that_start_in_the_masked_scan_refine_few_rows(sentinel_row_count):
    X, Q = make_uniform_rows(4)
    X[:, 0], Q[:, 0] = np.floor(3000 * X[:, 0]), np.floor(3000 * Q[:, 0])
    Q[:, 1] = X[len(X) - sentinel_row_count :, 1] = 1e7
    scaling = ColumnScaling(factor=np.ones(4), categorical_mask=np.arange(4) == 0, missing_distance=np.ones(4))
    assert measure_refined_fraction(X, Q, "euclidean", make_scan_plan, scaling) < 0.05


def test_abandoned_queries_search_only_their_row_stripe(monkeypatch):
    force_parallel_execution(monkeypatch)
    X, Q = make_uniform_rows(3)
    Q[:, 0] = 1e7
    X[0, 0] = -1e7  # with this norm among the rows, the queries get no substitute
    index = Index(X, resolve_metric("euclidean"), plan=make_scan_plan)
    params, stats = SearchParams(K), SearchStats()
    assert_matches_oracle(index.search(Q, params, n_jobs=2, stats=stats), oracle.compute_distance_matrix(X, Q), params)
    assert stats.scanned_count == 2 * len(Q) * len(X)


@pytest.mark.parametrize("plan", [make_projected_tree_plan, make_projected_scan_plan])
def test_residual_norm_prunes_for_queries_outside_the_subspace(plan):
    assert measure_refined_fraction(*make_off_subspace_rows(), "euclidean", plan) < 0.02


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("plan", [make_projected_tree_plan, make_projected_scan_plan])
def test_queries_outside_the_subspace_fall_back_if_residual_norms_give_no_bound(metric, plan):
    X, Q = make_off_subspace_rows()
    X[-1] = 2 * Q[0]
    assert measure_refined_fraction(X, Q, metric, plan) < 0.25


def test_chebyshev_on_many_columns_refines_few_rows():
    assert measure_refined_fraction(*make_uniform_rows(32), "chebyshev", None) < 0.01


def test_category_with_thousands_of_values_refines_few_rows():
    X, Q = make_uniform_rows(4)
    X[:, 0], Q[:, 0] = np.floor(3000 * X[:, 0]), np.floor(3000 * Q[:, 0])
    scaling = ColumnScaling(factor=np.ones(4), categorical_mask=np.arange(4) == 0, missing_distance=np.ones(4))
    assert measure_refined_fraction(X, Q, "euclidean", None, scaling) < 0.01
