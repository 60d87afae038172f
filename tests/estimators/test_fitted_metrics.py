"""Haversine's units and coordinate order, and the metric parameters that are derived from the training rows."""

import math
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances
from sklearn.model_selection import KFold, cross_val_score

import knn_fast
import knn_fast.dask
from knn_fast import BallTree, KNeighborsRegressor, KNeighborsRegressorCV, NearestNeighbors
from knn_fast._metrics.covariance import invert_matrix

KILOMETERS = {"metric": "haversine", "metric_params": {"unit": "degrees", "radius": 6371}}
CITIES = pd.DataFrame({"lon": [2.3522, 13.405], "lat": [48.8566, 52.52]}, index=["Paris", "Berlin"])
ESTIMATED_METRICS = ["seuclidean", "mahalanobis"]


def make_correlated_rows(row_count=300, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(row_count, 4)) @ generator.normal(size=(4, 4)) * [1, 10, 100, 0.01] + 1000


def assert_same_neighbors(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("algorithm", ["brute", "kd_tree", "ball_tree"])
@pytest.mark.parametrize("radius", [1e-3, 6371])
@pytest.mark.parametrize("latitude_column", [0, 1])
def test_haversine_in_degrees_matches_the_formula(algorithm, radius, latitude_column):
    points = np.random.default_rng(0).uniform([-90, -180], [90, 180], (1500, 2))
    expected = haversine_distances(np.radians(points[:60]), np.radians(points)) * radius
    X = np.roll(points, latitude_column, axis=1)
    metric_params = {"unit": "degrees", "radius": radius, "latitude_column": latitude_column}
    model = NearestNeighbors(algorithm=algorithm, metric="haversine", metric_params=metric_params).fit(X)
    distances, row_ids = model.kneighbors(X[:60])
    np.testing.assert_array_equal(row_ids, expected.argsort(axis=1)[:, :5])
    np.testing.assert_allclose(distances, np.sort(expected, axis=1)[:, :5], rtol=1e-12)
    within_radius = model.radius_neighbors(X[:60], distances[:, -1], return_distance=False)
    np.testing.assert_array_equal(np.stack(within_radius), row_ids)


@pytest.mark.parametrize(
    "names",
    [
        ("lon", "lat"),
        ("Longitude", "Latitude"),
        ("pickup_lng", "pickup_lat"),
        ("decimalLong", "y"),
        ("x", "LAT1"),
        ("gpslon", "gpslat"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_coordinates_are_matched_by_name(names, step):
    X = CITIES.set_axis(names, axis=1).iloc[:, ::step]
    assert NearestNeighbors(**KILOMETERS).fit(X).kneighbors(X, 2)[0][0, 1] == pytest.approx(877.5, abs=0.1)
    radians = np.radians(X)
    assert BallTree(radians, metric="haversine").query(radians, 2)[0][0, 1] * 6371 == pytest.approx(877.5, abs=0.1)


@pytest.mark.parametrize("names", [("x", "y"), ("POINT_X", "POINT_Y")])
def test_x_and_y_need_the_latitude_column(names):
    X = CITIES.set_axis(names, axis=1)
    with pytest.raises(ValueError, match="latitude_column"):
        NearestNeighbors(**KILOMETERS).fit(X)
    params = KILOMETERS["metric_params"] | {"latitude_column": 1}
    model = NearestNeighbors(metric="haversine", metric_params=params).fit(X)
    assert model.kneighbors(X, 2)[0][0, 1] == pytest.approx(877.5, abs=0.1)


def test_coordinate_order_applies_to_dask_saved_models_and_explanations(tmp_path):
    model = KNeighborsRegressor(2, **KILOMETERS).fit(CITIES, [0, 1])
    model.save(tmp_path / "model.knn")
    assert_same_neighbors(knn_fast.load(tmp_path / "model.knn").kneighbors(CITIES), model.kneighbors(CITIES))
    sharded = knn_fast.dask.NearestNeighbors(n_neighbors=2, **KILOMETERS).fit(dd.from_pandas(CITIES, 2, sort=False))
    assert_same_neighbors(sharded.kneighbors(CITIES), model.kneighbors(CITIES))
    latitude_share = math.sin(math.radians(52.52 - 48.8566) / 2) ** 2 / math.sin(877.46 / 6371 / 2) ** 2
    shares = model.explain(CITIES[:1]).column_shares[1]
    np.testing.assert_allclose(shares, [1 - latitude_share, latitude_share], rtol=1e-3)


@pytest.mark.parametrize("params", [{"unit": "km"}, {"radius": 0}, {"radius": math.nan}, {"latitude_column": 2}])
def test_invalid_haversine_param_is_named(params):
    with pytest.raises(ValueError, match=rf"metric_params\['{next(iter(params))}'\] must be"):
        NearestNeighbors(metric="haversine", metric_params=params).fit([[0, 0]])


@pytest.mark.parametrize("metric", ESTIMATED_METRICS)
@pytest.mark.parametrize("scale", [None, "minmax"])
@pytest.mark.parametrize("weights", [None, [1, 2, 0, 0.5]])
def test_estimated_params_match_scipy(metric, scale, weights):
    X = make_correlated_rows()
    factors = np.array(weights or [1] * 4)
    used = X[:, factors > 0]
    params = {"V": used.var(axis=0, ddof=1)} if metric == "seuclidean" else {"VI": np.linalg.inv(np.cov(used.T))}
    weighted = used * factors[factors > 0]
    expected = np.sort(cdist(weighted[:20], weighted, metric, **params), axis=1)[:, :5]
    model = NearestNeighbors(metric=metric, scale=scale, feature_weights=weights).fit(X)
    np.testing.assert_allclose(model.kneighbors(X[:20])[0], expected, rtol=1e-8)


@pytest.mark.parametrize("metric", ESTIMATED_METRICS)
def test_estimated_params_are_bit_identical_for_any_order_partitioning_and_copy(metric, tmp_path):
    X = make_correlated_rows(5000)
    model = NearestNeighbors(metric=metric).fit(X)
    expected = model.kneighbors(X[:20])
    np.testing.assert_array_equal(NearestNeighbors(metric=metric).fit(X[::-1]).kneighbors(X[:20])[0], expected[0])
    sharded = knn_fast.dask.NearestNeighbors(metric=metric).fit(da.from_array(X, chunks=(1700, 4)))
    model.save(tmp_path / "model.knn")
    for other in [sharded, knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))]:
        assert_same_neighbors(other.kneighbors(X[:20]), expected)


@pytest.mark.parametrize("metric", ESTIMATED_METRICS)
def test_cross_validation_estimates_params_in_each_fold(metric):
    X = make_correlated_rows(60)
    y = X[:, 0] + X[:, 3] * 100
    params = {"metric": metric, "weights": "uniform", "scale": None, "feature_weights": None}
    search = KNeighborsRegressorCV([3], cv=KFold(3), scoring="r2", **params).fit(X, y)
    expected = cross_val_score(KNeighborsRegressor(3, **params), X, y, cv=KFold(3)).mean()
    assert search.best_score_ == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("metric", ESTIMATED_METRICS)
def test_constant_column_adds_nothing_to_an_estimated_metric(metric):
    X = make_correlated_rows()
    extended = np.column_stack([X, np.ones(len(X)), np.resize([0.3, 0.1 + 0.2], len(X))])
    expected = NearestNeighbors(metric=metric).fit(X).kneighbors()[0]
    np.testing.assert_allclose(NearestNeighbors(metric=metric).fit(extended).kneighbors()[0], expected, rtol=1e-10)


@pytest.mark.parametrize("metric", ESTIMATED_METRICS)
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity"), (1e300, "1e.300")])
def test_invalid_value_is_located_under_an_estimated_metric(metric, value, name):
    X = make_correlated_rows()
    X[7, 2] = value
    with pytest.raises(ValueError, match=f"{name} in column 2 .*row 7"):
        NearestNeighbors(metric=metric).fit(X)


def test_linearly_dependent_column_is_named():
    X = pd.DataFrame(make_correlated_rows(), columns=list("abcd")).eval("total = a + b")
    with pytest.raises(ValueError, match="column 'total' is a linear combination"):
        NearestNeighbors(metric="mahalanobis").fit(X)
    NearestNeighbors(metric="mahalanobis").fit(X.drop(columns="total"))
    NearestNeighbors(metric="seuclidean").fit(X)


def test_inverse_matches_lapack():
    matrix = np.random.default_rng(0).normal(size=(30, 30))
    np.fill_diagonal(matrix, 0)
    np.testing.assert_allclose(invert_matrix(matrix), np.linalg.inv(matrix), atol=1e-12)


def test_given_covariance_is_inverted_without_lapack(monkeypatch, tmp_path):
    X = make_correlated_rows()
    expected = np.sort(cdist(X[:20], X, "mahalanobis", VI=np.linalg.inv(np.cov(X.T))), axis=1)[:, :5]
    monkeypatch.delattr(np.linalg, "inv")
    NearestNeighbors(metric="mahalanobis", metric_params={"V": np.cov(X.T)}).fit(X).save(tmp_path / "model.knn")
    np.testing.assert_allclose(knn_fast.load(tmp_path / "model.knn").kneighbors(X[:20])[0], expected, rtol=1e-8)


def test_minkowski_weights_use_the_c_library():
    weights = np.random.default_rng(0).random(200)
    model = NearestNeighbors(p=3, metric_params={"w": weights}).fit(np.eye(200))
    roots = [math.pow(weight, 1 / 3) for weight in weights]
    expected = sorted(math.pow(root * root * root, 1 / 3) for root in roots)
    assert model.kneighbors(np.zeros((1, 200)), 200)[0][0].tolist() == expected
