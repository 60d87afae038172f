"""Features in combination: each pair works, or raises an error that names it."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import knn_fast
from knn_fast import KNeighborsClassifierCV, KNeighborsRegressor, KNeighborsRegressorCV, NearestNeighbors

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "persistence" / "version_1"
FIXED_DISTANCE = {"weights": "uniform", "metric": "nan_euclidean", "scale": None, "feature_weights": None}


@pytest.mark.parametrize(
    ("weights", "expected"),
    [("uniform", [3, 3]), ("distance", [1, 3]), ("gaussian", [1, 3]), (lambda d: 1 + np.isinf(d), [3.4, 3])],
)
def test_rows_at_infinite_distance_vote_in_a_format_1_model(weights, expected, tmp_path):
    """Version 0.1.0 wrote the file, and gave the expected values. Its targets are 1, 2, 6 and 20, and k is 3."""
    queries = [[1, np.nan], [np.nan, np.nan]]
    loaded = knn_fast.load(FORMAT_1_DIRECTORY / "nan_euclidean.knn")
    loaded.save(tmp_path / "model.knn")
    for model in [knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(loaded)), loaded]:
        model.set_params(weights=weights)
        assert model.predict(queries).tolist() == expected
        explanation = model.explain(queries)
        assert explanation.predictions.tolist() == expected
        assert explanation.rows.tolist() == [0, 1, 2, 0, 1, 2]
        assert np.isinf(explanation.distances[1:]).all()
        assert model.predict(queries, row_mask=np.array([False, False, False, True])).tolist() == [20, 20]


def test_rows_at_infinite_distance_tie_in_a_format_1_model():
    model = knn_fast.load(FORMAT_1_DIRECTORY / "nan_euclidean.knn").set_params(include_ties=True)
    queries = [[1, np.nan], [np.nan, np.nan], [np.nan, 0]]
    expected = pytest.approx([29 / 4, 29 / 4, 28 / 3])
    assert model.predict(queries).tolist() == expected
    assert model.explain(queries).predictions.tolist() == expected
    assert [model.predict([query])[0] for query in queries] == expected


def make_rows_with_one_empty_row():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(30, 2))
    X[4] = np.nan
    return X, generator.normal(size=30)


def predict_held_out_rows(X, values, train_ids, test_ids):
    """Return the mean of the 3 nearest other rows, or of all training rows for a row of NaN."""
    predictions = []
    for row_id in test_ids:
        other_ids = train_ids[train_ids != row_id]
        nearest_ids = other_ids[np.argsort(np.square(X[other_ids] - X[row_id]).sum(axis=1))[:3]]
        predictions.append(values[train_ids if np.isnan(X[row_id]).all() else nearest_ids].mean())
    return np.array(predictions)


@pytest.mark.parametrize("include_ties", [True, False])
@pytest.mark.parametrize("has_fold", [True, False])
def test_cross_validation_predicts_the_mean_for_a_row_with_no_neighbor(include_ties, has_fold):
    X, y = make_rows_with_one_empty_row()
    train_ids, test_ids = (np.arange(10, 30), np.arange(10)) if has_fold else (np.arange(30), np.arange(30))
    params = FIXED_DISTANCE | {"cv": [(train_ids, test_ids)] if has_fold else None, "include_ties": include_ties}

    regressor = KNeighborsRegressorCV([3], scoring="neg_mean_squared_error", **params).fit(X, y)
    errors = predict_held_out_rows(X, y, train_ids, test_ids) - y[test_ids]
    assert regressor.best_score_ == pytest.approx(-np.mean(errors**2))

    labels = np.arange(30) % 4 != 1
    proba = predict_held_out_rows(X, labels, train_ids, test_ids)
    classifier = KNeighborsClassifierCV([3], **params).fit(X, labels)
    assert classifier.best_score_ == pytest.approx(np.mean((proba > 0.5) == labels[test_ids]))
    classifier.set_params(scoring="neg_brier_score").fit(X, labels)
    assert classifier.best_score_ == pytest.approx(-np.mean((proba - labels[test_ids]) ** 2))


def test_learned_weights_do_not_exploit_rows_that_require_different_excludes():
    generator = np.random.default_rng(0)
    patient_ids = np.arange(100).repeat(8)
    table = pd.DataFrame(
        {
            "patient": np.where(np.arange(800) % 50, patient_ids, np.nan),
            "height": generator.normal(size=100)[patient_ids],  # identifies the patient, and predicts nothing else
            "dose": generator.normal(size=800),
        }
    )
    y = 2 * table["dose"] + 2 * generator.normal(size=100)[patient_ids]
    unconstrained = KNeighborsRegressor(feature_weights="learn", ignore_features=["patient"]).fit(table, y)
    constrained = KNeighborsRegressor(feature_weights="learn", require_different="patient").fit(table, y)
    assert constrained.feature_weights_[1] < unconstrained.feature_weights_[1] / 2


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("missing", ["expected", "max_distance"])
def test_missing_vector_counts_as_one_column(metric, missing):
    scalars = pd.DataFrame({"a": [0.0, 1, 2], "v": [0, 1, None]})
    vectors = scalars.assign(v=[[0.0] * 4, [1.0] * 4, None])
    model = NearestNeighbors(n_neighbors=3, metric=metric, scale="minmax", missing=missing)
    expected = model.fit(scalars).kneighbors(scalars)[0]
    np.testing.assert_allclose(model.fit(vectors).kneighbors(vectors)[0], expected)


def test_nan_euclidean_rejects_a_missing_vector_beside_other_columns():
    table = pd.DataFrame({"a": [0.0, 1, 2], "v": [[0.0, 0], [1.0, 1], None]})
    model = NearestNeighbors(n_neighbors=1, metric="nan_euclidean")
    message = "does not support the missing vector in column 'v'"
    with pytest.raises(ValueError, match=f"{message}, row 2"):
        model.fit(table)
    with pytest.raises(ValueError, match=message):
        model.fit(table[:2]).kneighbors({"a": 1, "v": None})


@pytest.mark.parametrize("param_name", ["require_equal", "require_different", "require_earlier"])
def test_record_gives_a_date_constraint_as_iso_text(param_name):
    table = pd.DataFrame({"day": pd.date_range("2026-01-01", periods=6), "x": np.arange(6.0)})
    records = [{"day": day, "x": 2.2} for day in ["2026-01-03", "2026-01-03T00:00:00Z", "", "2026-01-06", None]]
    queries = pd.DataFrame({"day": pd.to_datetime(["2026-01-03", "2026-01-03", None, "2026-01-06", None]), "x": 2.2})
    expected = NearestNeighbors(**{param_name: "day"}).fit(table).kneighbors(queries)

    model = NearestNeighbors(**{param_name: "day"}).fit(table[:5])
    model.add_rows({"day": "2026-01-06", "x": 5})
    np.testing.assert_array_equal(model.kneighbors(records), expected)
    with pytest.raises(ValueError, match="cannot be compared with text"):
        model.kneighbors({"day": "Tuesday", "x": 0})


@pytest.mark.parametrize("missing_rows", [slice(0, 10), slice(20, 30)])
@pytest.mark.parametrize("columns", [["x", "v"], ["v"]])
def test_sharded_model_accepts_a_partition_whose_vectors_are_all_missing(missing_rows, columns):
    dask = pytest.importorskip("dask")
    dask_frames = pytest.importorskip("dask.dataframe")
    dask_estimators = pytest.importorskip("knn_fast.dask")
    generator = np.random.default_rng(0)
    vectors = list(generator.normal(size=(30, 3)))
    vectors[missing_rows] = [None] * 10
    table = pd.DataFrame({"x": generator.normal(size=30), "v": vectors})[columns]
    expected = NearestNeighbors(scale="standard").fit(table).kneighbors(table)
    with dask.config.set({"scheduler": "synchronous", "dataframe.convert-string": False}):
        frame = dask_frames.from_pandas(table, npartitions=3)
        actual = dask.compute(*dask_estimators.NearestNeighbors(scale="standard").fit(frame).kneighbors(frame))
    np.testing.assert_array_equal(actual, expected)


def test_constraint_rejects_a_vector_column():
    table = pd.DataFrame({"a": [0.0, 1], "v": [[0.0, 0], [1.0, 1]]})
    with pytest.raises(ValueError, match="holds vectors, but a constraint supports only scalars"):
        NearestNeighbors(require_equal="v").fit(table)


def test_outlier_factor_rejects_an_estimator_with_constraints():
    source = NearestNeighbors(require_equal=1).fit([[0, 0], [1, 0], [2, 1], [3, 1]])
    with pytest.raises(ValueError, match="does not support an estimator with constraint columns"):
        knn_fast.LocalOutlierFactor(2).fit(source)
