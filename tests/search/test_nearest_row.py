"""The nearest-row scan, which takes large batches with k = 1 among few rows, and the scan's 16-bit codes."""

import numpy as np
import pytest
from support import datasets, oracle
from support.search_helpers import EUCLIDEAN, assert_matches_oracle

from knn_fast import NearestNeighbors
from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search import Index, SearchParams, SearchStats
from knn_fast._search.planner.plan import ScanPlan, TreePlan

ROW_COUNT = 101
QUERY_COUNT = 517  # not a whole number of packets
NEAREST_PARAMS = [SearchParams(1), SearchParams(1, include_ties=True)]


def make_rows(column_count, distribution="gaussian"):
    rng = np.random.default_rng(column_count)
    return np.split(datasets.DISTRIBUTIONS[distribution](rng, ROW_COUNT + QUERY_COUNT, column_count), [ROW_COUNT])


def make_tree_plan(planner):
    return TreePlan(planner.unprojected_space)


def search_and_check(index, Q, distances, params):
    stats = SearchStats()
    assert_matches_oracle(index.search(Q, params, n_jobs=1, stats=stats), distances, params)
    return stats


@pytest.mark.parametrize("column_count", [1, 2, 3, 4, 5, 16, 17, 70])
def test_nearest_row_scan_replaces_the_tree_and_refines_about_one_row(column_count):
    X, Q = make_rows(column_count)
    index, distances = Index(X, EUCLIDEAN, plan=make_tree_plan), oracle.compute_distance_matrix(X, Q)
    stats = search_and_check(index, Q, distances, SearchParams(1))
    assert (stats.node_bound_count, stats.scanned_count) == (0, len(X) * len(Q))
    assert stats.refined_count < 1.1 * len(Q)
    search_and_check(index, Q, distances, SearchParams(1, include_ties=True))


@pytest.mark.parametrize("distribution", ["grid", "duplicates", "heavy tails", "clusters"])
@pytest.mark.parametrize(("column_count", "dtype"), [(2, np.float32), (7, np.float64)])
def test_nearest_row_scan_matches_oracle_with_several_candidates(distribution, column_count, dtype):
    X, Q = (rows.astype(dtype) for rows in make_rows(column_count, distribution))
    Q[:, 0] += np.arange(len(Q)) % 2 / 2
    factor = np.linspace(1, 2, column_count)
    index = Index(X, resolve_metric("sqeuclidean"), ColumnScaling(factor=factor))
    distances = oracle.compute_distance_matrix(X, Q, "sqeuclidean", factor=factor)
    for params in NEAREST_PARAMS:
        search_and_check(index, Q, distances, params)


@pytest.mark.parametrize("value", [np.nan, 1e6, 1e30])
@pytest.mark.parametrize("column_count", [3, 9])
def test_index_takes_the_queries_that_the_nearest_row_scan_cannot(column_count, value):
    X, Q = make_rows(column_count)
    Q[200:, 1] = value
    index = Index(X, resolve_metric("nan_euclidean" if np.isnan(value) else "euclidean"), plan=make_tree_plan)
    distances = oracle.compute_distance_matrix(X, Q, "nan_euclidean" if np.isnan(value) else "euclidean")
    for params in NEAREST_PARAMS:
        search_and_check(index, Q, distances, params)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_nearest_row_scan_reports_an_invalid_query(value):
    X, Q = make_rows(3)
    Q[300, 1] = value
    with pytest.raises(ValueError, match="row 300"):
        NearestNeighbors(n_neighbors=1).fit(X).kneighbors(Q)


@pytest.mark.parametrize(("row_count", "is_expected"), [(500, True), (2000, False)])
def test_larger_tree_of_few_columns_keeps_its_queries(row_count, is_expected):
    X = np.random.default_rng(0).random((row_count, 3))
    assert Index(X, EUCLIDEAN, expected_k=1).plan.uses_nearest_row_scan == is_expected


def test_nearest_row_scan_can_be_disabled():
    X, Q = make_rows(2)
    index = Index(X, EUCLIDEAN, plan=lambda planner: make_tree_plan(planner)._replace(uses_nearest_row_scan=False))
    assert search_and_check(index, Q, oracle.compute_distance_matrix(X, Q), SearchParams(1)).node_bound_count > 0


@pytest.mark.parametrize("column_count", [201, 256])
def test_large_k_gets_int16_codes_and_refines_few_extra_rows(column_count):
    X, Q = np.split(np.random.default_rng(0).normal(size=(1020, column_count)), [1000])
    index, params = Index(X, EUCLIDEAN, expected_k=100), SearchParams(100)
    assert isinstance(index.plan, ScanPlan)
    assert index.plan.uses_int16_codes
    assert search_and_check(index, Q, oracle.compute_distance_matrix(X, Q), params).refined_count < 1.25 * 100 * len(Q)


def test_int16_codes_are_not_used_if_they_would_exceed_the_input_size():
    X = np.random.default_rng(0).integers(256, size=(500, 64), dtype=np.uint8)
    assert not Index(X, EUCLIDEAN, expected_k=100).plan.uses_int16_codes
