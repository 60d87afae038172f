"""Indexes prune most rows. The tests count the work, and never time it."""

import numpy as np
import pytest

from knn_fast import NearestNeighbors
from knn_fast._estimators.access import get_fitted_state

ROW_COUNT = 30_000
QUERY_COUNT = 100
TOTAL_COUNT = ROW_COUNT + QUERY_COUNT


def make_gaussian_rows(column_count, row_count=TOTAL_COUNT):
    return np.random.default_rng(column_count).normal(size=(row_count, column_count))


def make_clustered_rows(column_count):
    centers = make_gaussian_rows(column_count, 40) * 20
    return centers[np.arange(TOTAL_COUNT) % 40] + make_gaussian_rows(column_count)


def make_heavy_tailed_rows(column_count, row_count=TOTAL_COUNT):
    return np.random.default_rng(0).standard_t(2, (row_count, column_count))


def make_outlier_rows(column_count, period):
    rows = make_gaussian_rows(column_count)
    rows[:ROW_COUNT:period] *= 1e9
    return rows


def split_and_fit(rows, **params):
    """Return a model of the first ROW_COUNT rows, and the other rows as queries."""
    return NearestNeighbors(**params).fit(rows[:ROW_COUNT]), rows[ROW_COUNT:]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_trees_prune_low_dimensional_rows(algorithm, metric, measure_search_stats):
    model, queries = split_and_fit(make_gaussian_rows(3), algorithm=algorithm, metric=metric)
    assert 0 < measure_search_stats(model, queries).scanned_count < ROW_COUNT / 15


@pytest.mark.parametrize(("algorithm", "max_fraction"), [("kd_tree", 1 / 2), ("ball_tree", 1 / 10)])
def test_trees_prune_high_dimensional_clusters(algorithm, max_fraction, measure_search_stats):
    model, queries = split_and_fit(make_clustered_rows(300).astype(np.float32), algorithm=algorithm)
    assert 0 < measure_search_stats(model, queries).scanned_count < ROW_COUNT * max_fraction


@pytest.mark.parametrize("algorithm", ["kd_tree", "ball_tree"])
def test_trees_prune_binary_clusters(algorithm, measure_search_stats):
    model, queries = split_and_fit(make_clustered_rows(200) > 0, algorithm=algorithm, metric="hamming")
    assert 0 < measure_search_stats(model, queries).scanned_count < ROW_COUNT / 4


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_sparse_binary_refines_few_candidates(metric, measure_search_stats):
    model, queries = split_and_fit(make_gaussian_rows(300) > 1.5, metric=metric)
    assert 0 < measure_search_stats(model, queries).refined_count < ROW_COUNT / 100


def test_brute_force_scans_every_row(measure_search_stats):
    model, queries = split_and_fit(make_gaussian_rows(3), algorithm="brute")
    assert measure_search_stats(model, queries).scanned_count == ROW_COUNT


PATHOLOGICAL_GENERATORS = {
    "gaussian": make_gaussian_rows,
    "offset": lambda dims: make_gaussian_rows(dims) + 1.7e9,
    "outliers": lambda dims: make_outlier_rows(dims, period=1500),
    "many outliers": lambda dims: make_outlier_rows(dims, period=30),
    "heavy tails": make_heavy_tailed_rows,
    "unequal scales": lambda dims: make_gaussian_rows(dims) * np.geomspace(1e-3, 1e3, dims),
    "grid": lambda dims: np.round(make_gaussian_rows(dims) * 2),
    "duplicates": lambda dims: make_gaussian_rows(dims, 6)[np.arange(TOTAL_COUNT) % 6],
    "sorted": lambda dims: np.roll(np.sort(make_gaussian_rows(dims), axis=0), 5000, axis=0),
    "distant queries": lambda dims: make_gaussian_rows(dims) * np.repeat([1, 30], [ROW_COUNT, QUERY_COUNT])[:, None],
    "tiny": lambda dims: make_gaussian_rows(dims) * 1e-170,
}


@pytest.mark.parametrize("column_count", [3, 48])
@pytest.mark.parametrize("distribution", PATHOLOGICAL_GENERATORS)
def test_pathological_rows_refine_few_candidates(distribution, column_count, measure_search_stats):
    model, queries = split_and_fit(PATHOLOGICAL_GENERATORS[distribution](column_count))
    assert 0 < measure_search_stats(model, queries).refined_count < ROW_COUNT / 100


@pytest.mark.parametrize(("row_count", "column_count"), [(ROW_COUNT, 200), (ROW_COUNT, 530), (800, 530)])
def test_heavy_tails_refine_fewer_candidates_than_gaussian_rows(row_count, column_count, measure_search_stats):
    def count_refined(make_rows):
        X, Q = np.split(make_rows(column_count, row_count + QUERY_COUNT), [row_count])
        return measure_search_stats(NearestNeighbors(n_neighbors=50).fit(X), Q).refined_count

    assert 50 <= count_refined(make_heavy_tailed_rows) < count_refined(make_gaussian_rows)


def test_small_clusters_get_their_own_inverted_lists(measure_search_stats):
    rows = make_clustered_rows(300)
    stats = measure_search_stats(NearestNeighbors().fit(rows[:4000]), rows[ROW_COUNT:])
    assert 0 < stats.scanned_count < 4000 / 10
    assert stats.refined_count < 30


def test_projection_with_small_residual_refines_few_candidates(measure_search_stats):
    rows = make_gaussian_rows(12) @ make_gaussian_rows(200, 12) + 0.01 * make_gaussian_rows(200)
    model, queries = split_and_fit(rows, n_neighbors=100, algorithm="brute")
    assert get_fitted_state(model).index.plan.space.has_projection
    assert 100 <= measure_search_stats(model, queries).refined_count < 200


def test_manhattan_projection_sums_correlated_columns(measure_search_stats):
    rows = np.repeat(make_gaussian_rows(20), 20, axis=1) + 0.1 * make_gaussian_rows(400)
    model, queries = split_and_fit(rows, metric="manhattan")
    assert get_fitted_state(model).index.plan.space.dims < 100
    assert measure_search_stats(model, queries).refined_count < ROW_COUNT / 100
    distances = np.abs(rows[:ROW_COUNT] - queries[0]).sum(axis=1)
    assert np.array_equal(model.kneighbors(queries[:1], return_distance=False)[0], distances.argsort()[:5])
