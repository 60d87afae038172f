"""Helpers that the tests of the dense search share."""

import numpy as np
from support import oracle

from knn_fast._metrics import resolve_metric
from knn_fast._search.planner.plan import ScanPlan
from knn_fast._search.planner.sample_statistics import fit_centroid_partitioner

EUCLIDEAN = resolve_metric("euclidean")


def assert_kneighbors_equal(result, expected):
    """Assert that two (distances, row ids) pairs are equal in shape, dtype and every value."""
    for array, expected_array in zip(result, expected, strict=True):
        np.testing.assert_array_equal(array, expected_array, strict=True)


def assert_matches_oracle(result, distance_matrix, params, is_self_query=False):
    """Assert that a SearchResult holds the neighbors that `params` selects from `distance_matrix`."""
    expected = oracle.select_neighbors(
        distance_matrix, params.k, params.radius, params.include_ties, is_self_query=is_self_query
    )
    oracle.assert_result_equal(result, expected)


def make_cell_plan(planner, space, cell_count, uses_cascade):
    """Return a scan of Voronoi cells. It is a cascade only if `space` has a projection."""
    points = planner.sample_points(space, 8 * cell_count)
    return ScanPlan(
        space,
        "ball_tree",
        fit_centroid_partitioner(points, cell_count, cell_count),
        query_cost_ns=1000,
        needs_rotation=space.has_projection,
        uses_inverted_lists=True,
        uses_cell_bounds=True,
        uses_cascade=uses_cascade and space.has_projection,
    )


def force_parallel_execution(monkeypatch):
    """Make small searches and builds use threads. They normally run inline, whatever `n_jobs` is."""
    monkeypatch.setattr("knn_fast._search.executor.MIN_PARALLEL_COST_NS", 1)
    monkeypatch.setattr("knn_fast._utils.threads.MIN_RANGE_BYTES", 4096)
