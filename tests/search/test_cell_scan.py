"""The scan of Voronoi cells, and its cascade through full codes."""

import numpy as np
import pytest
from differential import make_coarse_line_rows, make_distant_tie_rows
from support import oracle
from support.search_helpers import EUCLIDEAN, assert_matches_oracle, make_cell_plan

from knn_fast._kernels import kernels
from knn_fast._metrics import resolve_metric
from knn_fast._search import Index, SearchParams, SearchStats, create_planner
from knn_fast._search.row_filter import RowFilter, RowMask


def make_power_law_rows(row_count, column_count, exponent=0.8):
    values = np.random.default_rng(0).standard_normal((row_count, column_count), np.float32)
    return values * np.arange(1, column_count + 1, dtype=np.float32) ** -exponent


def build_cell_index(rows, metric=EUCLIDEAN, cell_count=16, uses_cascade=True):
    def make_plan(planner):
        space = planner.fit_projected_space() if uses_cascade else planner.unprojected_space
        return make_cell_plan(planner, space, cell_count, uses_cascade)

    return Index(rows, metric, plan=make_plan)


def measure_mean_counts(index, Q, k):
    stats = SearchStats()
    index.search(Q, SearchParams(k), stats=stats)
    return stats.scanned_count / len(Q), stats.refined_count / len(Q)


@pytest.mark.parametrize("uses_cascade", [False, True])
@pytest.mark.parametrize("metric_name", ["euclidean", "cosine"])
def test_self_query_of_several_groups_matches_oracle(metric_name, uses_cascade):
    X = make_power_law_rows(540, 24)
    index = build_cell_index(X, resolve_metric(metric_name), uses_cascade=uses_cascade)
    distances = oracle.compute_distance_matrix(X, X, metric_name)
    for params in (SearchParams(1), SearchParams(15), SearchParams(300), SearchParams(3, include_ties=True)):
        assert_matches_oracle(index.search(None, params, n_jobs=1), distances, params, is_self_query=True)


@pytest.mark.parametrize(
    ("make_rows", "column_count", "uses_cascade"),
    [(make_distant_tie_rows, 1, False), (make_coarse_line_rows, 24, True)],
)
def test_rows_that_need_the_whole_error_margin_match_oracle(make_rows, column_count, uses_cascade):
    for seed in range(2):
        X = make_rows(np.random.default_rng(seed), 300, column_count)
        index = build_cell_index(X, uses_cascade=uses_cascade)
        distances = oracle.compute_distance_matrix(X, X, "euclidean")
        for params in (SearchParams(2), SearchParams(40)):
            assert_matches_oracle(index.search(None, params), distances, params, is_self_query=True)


def test_cascade_under_a_selective_mask_matches_oracle():
    X, Q = np.split(make_power_law_rows(2300, 48), [2000])
    is_allowed = np.random.default_rng(1).random(len(X)) < 0.3
    backend = build_cell_index(X, cell_count=2)._backend
    result = kernels.RaggedWriter(len(Q))
    request = kernels.KernelRequest(5)
    RowFilter(RowMask(is_allowed)).apply_to_request(request)
    backend._compiled.search(request, Q, result, 0, len(Q))  # the executor would build an index of the allowed rows
    expected = oracle.kneighbors(X[is_allowed], Q, 5, "euclidean")
    distances, row_ids, _ = result.get_arrays()
    np.testing.assert_array_equal(distances, expected[0].ravel())
    np.testing.assert_array_equal(row_ids, np.flatnonzero(is_allowed)[expected[1]].ravel())


def test_query_in_a_cell_without_rows_matches_oracle():
    X, Q = np.split(make_power_law_rows(520, 8), [500])
    Q[:10] += 1000
    centroids = np.float32([[0] * 8, [0] * 8, [1] + [0] * 7, [500] * 8])

    def make_plan(planner):
        plan = make_cell_plan(planner, planner.unprojected_space, 1, False)
        return plan._replace(partitioner=kernels.CentroidPartitioner(centroids, np.arange(8), 8))

    result = Index(X, EUCLIDEAN, plan=make_plan).search(Q, SearchParams(5))
    assert_matches_oracle(result, oracle.compute_distance_matrix(X, Q, "euclidean"), SearchParams(5))


def test_hyperplanes_prune_cells_and_full_codes_prune_candidates():
    X, Q = np.split(make_power_law_rows(6100, 48, exponent=1.2), [6000])
    scanned_count, refined_count = measure_mean_counts(build_cell_index(X, cell_count=64), Q, 10)
    assert scanned_count < 0.4 * len(X)
    assert refined_count < 20


def test_planner_chooses_a_cascade_for_a_decaying_spectrum_but_not_for_a_flat_one():
    assert create_planner(make_power_law_rows(40_000, 192), EUCLIDEAN).choose_plan().uses_cascade
    assert not create_planner(make_power_law_rows(10_000, 192, exponent=0), EUCLIDEAN).choose_plan().uses_cell_bounds
