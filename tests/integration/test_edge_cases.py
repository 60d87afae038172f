"""Inputs that cause wrong results or crashes in other nearest-neighbor libraries, each with its expected outcome."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from support import oracle

from knn_fast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors, RadiusNeighborsRegressor


def assert_matches_oracle(X, queries, algorithm, k=3, metric="euclidean"):
    result = NearestNeighbors(n_neighbors=k, algorithm=algorithm, metric=metric).fit(X).kneighbors(queries)
    for array, expected in zip(result, oracle.kneighbors(X, queries, k, metric), strict=True):
        assert_array_equal(array, expected)
    return result


def test_large_column_offset_is_exact(algorithm, rng):
    rows = rng.random((700, 16))
    rows[:, 0] = 1.7e9 + 3600 * rows[:, 0]
    assert_matches_oracle(rows[:500], rows[500:], algorithm)


def test_result_is_independent_of_batch_size(algorithm, rng):
    X, queries = (rng.normal(1000, 1, (count, 20)).astype(np.float32) for count in (2000, 2500))
    model = NearestNeighbors(algorithm=algorithm).fit(X)
    batch_results = zip(*(model.kneighbors(batch) for batch in np.split(queries, 25)), strict=True)
    for array, batches in zip(model.kneighbors(queries), batch_results, strict=True):
        assert_array_equal(array, np.concatenate(batches))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_distance_to_self_is_zero(algorithm, metric, rng):
    X = rng.normal(50, 9, (600, 33))
    distances, rows = NearestNeighbors(n_neighbors=1, metric=metric, algorithm=algorithm).fit(X).kneighbors(X)
    assert not distances.any()
    assert_array_equal(rows.ravel(), np.arange(600))


def test_tied_distances_are_ordered_by_row_id(algorithm, rng):
    X, queries, y = rng.integers(0, 4, (2000, 4)), rng.integers(0, 4, (300, 4)), rng.integers(0, 5, 2000)
    expected = [np.bincount(y[rows]).argmax() for rows in assert_matches_oracle(X, queries, algorithm, k=5)[1]]
    assert_array_equal(
        KNeighborsClassifier(algorithm=algorithm, include_ties=False).fit(X, y).predict(queries), expected
    )


def test_self_query_excludes_only_own_row(algorithm, rng):
    X, y = rng.integers(0, 3, (120, 2)), rng.integers(0, 4, 120)
    model = KNeighborsClassifier(3, algorithm=algorithm)
    refitted = [model.fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0] for i in range(120)]
    assert_array_equal(model.fit(X, y).predict(None), refitted)


def test_inverse_square_weights_do_not_overflow(algorithm):
    X, y = [[0.0], [1e-200], [1], [1.1]], [7.0, 9, 20, 30]
    model = KNeighborsRegressor(4, weights="inverse_square", algorithm=algorithm).fit(X, y)
    assert model.predict([[1], [5e-201]]).tolist() == [20, 8]
    with pytest.raises(ValueError, match="zero"):
        model.set_params(weights=np.zeros_like).predict([[1]])


def test_radius_includes_boundary(algorithm, rng):
    model, queries = NearestNeighbors(algorithm=algorithm).fit(rng.random((3000, 5))), rng.random((300, 5))
    distances, rows = model.kneighbors(queries)
    assert_array_equal(np.stack(model.radius_neighbors(queries, distances[:, -1])[1]), rows)


def test_empty_radius_predicts_nan(algorithm):
    model = RadiusNeighborsRegressor(1.0, algorithm=algorithm).fit([[0], [1]], [3, 5])
    with pytest.warns(UserWarning, match="no neighbors"):
        assert_array_equal(model.predict([[0], [9]]), [4, np.nan])


def test_extreme_magnitudes_are_exact_or_raise(algorithm, rng):
    rows = rng.normal(size=(330, 3))
    assert assert_matches_oracle(rows[:300] * 1e-170, rows[300:] * 1e-170, algorithm)[0].all()
    assert_matches_oracle(rows[:300] * 1e149, rows[300:] * 1e149, algorithm)
    with pytest.raises(ValueError, match=r"column \d of the training data.*too large"):
        NearestNeighbors(algorithm=algorithm).fit(rows * 1e160)
    with pytest.raises(ValueError, match=r"column \d of the queries.*too large"):
        NearestNeighbors(algorithm=algorithm).fit(rows).kneighbors(rows * 1e160)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "hamming", "jaccard", "canberra"])
@pytest.mark.parametrize("shape", [(40, 3), (9000, 3), (9000, 40)])
def test_non_finite_value_is_located(algorithm, metric, shape, value, name, rng):
    X = rng.random(shape)
    model = NearestNeighbors(algorithm=algorithm, metric=metric).fit(X)
    before, invalid_rows = model.kneighbors(X[:3]), X.copy()
    invalid_rows[37, 2] = value
    with pytest.raises(ValueError, match=rf"{name} in column 2.*row 37"):
        model.fit(invalid_rows)
    with pytest.raises(ValueError, match=rf"{name} in column 2.*row 37"):
        model.kneighbors(invalid_rows[:40])
    assert_array_equal(model.kneighbors(X[:3]), before)


def test_nan_is_located_in_every_row(algorithm, rng):
    X = rng.random((130, 6))
    for row in range(len(X)):
        invalid_rows = X.copy()
        invalid_rows[row, 4] = np.nan
        with pytest.raises(ValueError, match=rf"NaN in column 4 of the training data \(row {row}\)"):
            NearestNeighbors(algorithm=algorithm).fit(invalid_rows)


def test_wrong_column_count_and_too_large_k_raise(algorithm):
    model = NearestNeighbors(n_neighbors=2, algorithm=algorithm).fit(np.eye(3))
    with pytest.raises(ValueError, match=r"4 features.*3 features"):
        model.kneighbors(np.eye(4))
    with pytest.raises(ValueError, match=r"n_neighbors = 4, n_samples_fit = 3"):
        model.kneighbors(np.eye(3), 4)


def test_zero_vector_has_cosine_distance_one(algorithm, rng):
    X = rng.normal(size=(5000, 12))
    X[::170] = 0
    distances, rows = assert_matches_oracle(X, X[:20], algorithm, metric="cosine")
    assert distances[0].tolist() == [1, 1, 1]
    assert (rows[1:] % 170).all()


def test_model_does_not_alias_input(algorithm, rng):
    X, y, queries = rng.random((500, 4)), rng.random(500), rng.random((50, 4))
    model = KNeighborsRegressor(algorithm=algorithm).fit(X, y)
    before = model.predict(queries)
    X[:], y[:] = 0, 0
    assert_array_equal(model.predict(queries), before)


def test_missing_categories_never_match(algorithm):
    table = pd.DataFrame({"count": [1, 2, 3], "debt": [-4.0, 0, -2], "town": pd.array(["a", pd.NA, "b"], "string")})
    incomplete_query = pd.DataFrame({"count": [1], "debt": [0.0], "town": [np.nan]})
    model = NearestNeighbors(n_neighbors=3, metric="manhattan", algorithm=algorithm, missing="max_distance").fit(table)
    distances, rows = model.kneighbors(incomplete_query)
    assert (distances.tolist(), rows.tolist()) == ([[1.5, 2, 2.5]], [[1, 0, 2]])


def test_haversine_rejects_degrees(algorithm):
    degrees = [[48.85, 2.35], [51.5, -0.13]]
    model = NearestNeighbors(n_neighbors=1, metric="haversine", algorithm=algorithm)
    with pytest.raises(ValueError, match="radians"):
        model.fit(degrees)
    with pytest.raises(ValueError, match="radians"):
        model.fit(np.radians(degrees)).kneighbors(degrees)


def test_callable_is_not_assumed_to_be_a_metric(algorithm, rng):
    X, queries = rng.random((200, 2)), rng.random((40, 2))

    def non_metric(a, b):
        return np.sin(40 * np.abs(a - b).sum()) ** 2

    model = NearestNeighbors(n_neighbors=1, metric=non_metric, algorithm=algorithm).fit(X)
    assert model.algorithm_ == "brute"
    assert_array_equal(
        model.kneighbors(queries)[1].ravel(), [np.argmin([non_metric(q, x) for x in X]) for q in queries]
    )


def test_input_beyond_limits_raises_immediately():
    for shape in [(2**31, 1), (2, 10**8)]:
        with pytest.raises(ValueError, match="limit"):
            NearestNeighbors().fit(np.broadcast_to(np.uint8(1), shape))


def test_overflowing_mahalanobis_matrix_raises(rng):
    model = NearestNeighbors(metric="mahalanobis", metric_params={"VI": np.array([[2, 1], [1, 2]]) * 1e300})
    with pytest.raises(ValueError, match="too large"):
        model.fit(1e5 * rng.normal(size=(20, 2)))
    assert np.isfinite(model.fit(1e-150 * rng.normal(size=(20, 2))).kneighbors()[0]).all()
