"""The self-query that compares most pairs of rows only once."""

import numpy as np
import pytest
from support import oracle
from support.search_helpers import EUCLIDEAN, assert_matches_oracle, force_parallel_execution

from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, SearchParams, SearchStats, symmetric_search
from knn_fast._search.planner.plan import ScanPlan


@pytest.fixture(autouse=True)
def force_symmetric_search(monkeypatch):
    monkeypatch.setattr(symmetric_search, "MIN_BATCH_ROWS_PER_THREAD", 10)
    monkeypatch.setattr(symmetric_search, "MIN_SCAN_COST_RATIO", 0)
    monkeypatch.setattr(symmetric_search, "MIN_THREAD_COST_NS_PER_EDGE", 0)
    force_parallel_execution(monkeypatch)


def build_scan_index(rows, metric=EUCLIDEAN, **arguments):
    return Index(rows, metric, plan=lambda planner: ScanPlan(planner.unprojected_space), **arguments)


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("metric_name", sorted(symmetric_search.SYMMETRIC_METRICS))
def test_graph_matches_oracle(metric_name, has_ties):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(300, 12)) * 0.7 if has_ties else rng.normal(size=(300, 12)) * rng.random((300, 1))
    X[7], X[200] = 0, X[100]
    index = build_scan_index(X, resolve_metric(metric_name))
    distances = oracle.compute_distance_matrix(X, X, metric_name)
    for k, n_jobs in [(1, 1), (15, 3), (299, 1)]:  # for the last, the sample is too small and radii are infinite
        assert symmetric_search.is_symmetric_search_faster(index._backend, SearchParams(k), n_jobs)
        assert_matches_oracle(index.search(None, SearchParams(k), n_jobs), distances, SearchParams(k), True)


def test_rows_whose_radius_is_too_small_are_searched_again(monkeypatch):
    monkeypatch.setattr(symmetric_search, "RADIUS_MARGIN_DEVIATIONS", -1)
    X = np.random.default_rng(1).normal(size=(300, 12))
    result = build_scan_index(X).search(None, SearchParams(15), n_jobs=1)
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, X, "euclidean"), SearchParams(15), True)


def test_most_pairs_are_scanned_once_and_progress_counts_each_row_once():
    X = np.random.default_rng(2).normal(size=(4000, 32))
    stats, completed_counts = SearchStats(), []
    build_scan_index(X).search(None, SearchParams(5), 1, completed_counts.append, stats)
    assert stats.scanned_count < 0.7 * len(X) ** 2
    assert sum(completed_counts) == len(X)


def test_ineligible_rows_radii_and_ties_take_the_ordinary_search():
    X = np.random.default_rng(3).normal(size=(300, 12))
    partial_backend = build_scan_index(X, eligible=np.arange(300) > 0)._backend
    assert not symmetric_search.is_symmetric_search_faster(partial_backend, SearchParams(5), 1)
    backend = build_scan_index(X)._backend
    for params in (SearchParams(5, radius=1.0), SearchParams(5, include_ties=True), SearchParams(radius=1.0)):
        assert not symmetric_search.is_symmetric_search_faster(backend, params, 1)
