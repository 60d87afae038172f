"""The inner product at the level of an index. tests/differential.py draws it too, with cases aimed at its bound."""

import numpy as np
import pytest
from differential import ALGORITHMS
from support import oracle

from knn_fast import NearestNeighbors
from knn_fast._metrics import resolve_metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search import Index, SearchParams


def build_index(X, **options):
    return Index(X, resolve_metric("inner_product"), ColumnScaling(), **options)


def check_search(index, X, Q, params):
    distances = oracle.compute_distance_matrix(X, Q, "inner_product")
    expected = oracle.select_neighbors(distances, params.k, params.radius, params.include_ties)
    oracle.assert_result_equal(index.search(Q, params), expected, str(params))


@pytest.mark.parametrize("row_count", [50, 3000, 70_000])
def test_distances_of_both_signs_and_any_magnitude_are_sorted(row_count):
    rng = np.random.default_rng(0)
    X = rng.choice([-1, 0, 1, 1.5], (row_count, 1)) * 10.0 ** rng.integers(-300, 150, (row_count, 1))
    check_search(build_index(X), X, np.array([[1e150], [-1.0]]), SearchParams(row_count))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_zero_vectors_are_at_positive_zero(algorithm):
    X = np.random.default_rng(0).normal(size=(300, 3))
    X[::7] = 0
    index, Q = build_index(X, algorithm=algorithm), np.array([[0.0, 0, 0], [-1, -1, -1]])
    for params in (SearchParams(5), SearchParams(5, include_ties=True), SearchParams(radius=0.0)):
        check_search(index, X, Q, params)
    distances = index.search(Q, SearchParams(300)).distances
    assert not np.signbit(distances[distances == 0]).any()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_shared_refinement_of_long_rows_matches_oracle(dtype):
    rows = (10 * np.random.default_rng(0).normal(size=(470, 300))).astype(dtype)
    check_search(build_index(rows[:400]), rows[:400], rows[400:], SearchParams(100))


@pytest.mark.parametrize("norm_spread", [0, 0.1, 0.5])
def test_bound_prunes_most_rows(norm_spread, measure_search_stats):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(5020, 96)) * rng.lognormal(0, norm_spread, (5020, 1))
    model = NearestNeighbors(n_neighbors=10, metric="inner_product").fit(rows[:5000])
    assert measure_search_stats(model, rows[5000:]).refined_count < 100


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e200, r"1e\+200")])
def test_invalid_value_is_located(value, message):
    X = np.random.default_rng(0).normal(size=(2000, 3))
    invalid = X.copy()
    invalid[1234, 1] = value
    with pytest.raises(ValueError, match=f"{message} in column 1 of the training data .row 1234"):
        build_index(invalid)
    with pytest.raises(ValueError, match=f"{message} in column 1 of the queries .row 1234"):
        build_index(X).search(invalid, SearchParams(3))
