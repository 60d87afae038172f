"""float16 rows are stored as they are, and give the results of the same values in float64."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import knn_fast
from knn_fast import KNeighborsClassifierCV, KNNImputer, NearestNeighbors

ALL_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def get_stored_dtype(model):
    return model._get_state().index.get_rows().dtype


def make_rows(row_count, column_count):
    return np.random.default_rng(0).normal(size=(row_count, column_count)).astype(np.float16)


@pytest.mark.parametrize("metric", ["manhattan", "minkowski"])  # read in place, and through a converted copy
def test_every_finite_value_converts_exactly(metric):
    X = ALL_HALVES[np.isfinite(ALL_HALVES), None]
    model = NearestNeighbors(n_neighbors=len(X), metric=metric, p=1 if metric == "manhattan" else 3).fit(X)
    actual = model.kneighbors([[1.0]])
    assert_array_equal(actual, model.fit(X.astype(np.float64)).kneighbors([[1.0]]))


def test_every_finite_query_converts_exactly():
    Q = ALL_HALVES[np.isfinite(ALL_HALVES), None]
    model = NearestNeighbors(n_neighbors=1, metric="inner_product").fit([[-1.0]])
    assert_array_equal(model.kneighbors(Q)[0], Q.astype(np.float64))
    for query in Q[::251]:  # the last row of a matrix is converted without vector loads
        assert model.kneighbors(query[None])[0] == float(query[0])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "cosine", "inner_product", "correlation"])
@pytest.mark.parametrize("column_count", [3, 21, 300])
def test_results_match_float64(metric, column_count):
    X = make_rows(400, column_count)
    X[::3] *= np.float16(1e-5)  # subnormal
    model = NearestNeighbors(n_neighbors=40, metric=metric)
    assert_array_equal(model.fit(X).kneighbors(), model.fit(X.astype(np.float64)).kneighbors())


@pytest.mark.parametrize("options", [{"scale": "standard"}, {"metric": "nan_euclidean"}])
def test_missing_values_match_float64(options):
    X = make_rows(300, 11) * np.float16(1000)
    X[np.random.default_rng(1).random(X.shape) < 0.1] = np.nan
    model = NearestNeighbors(**options)
    assert_array_equal(model.fit(X).kneighbors(), model.fit(X.astype(np.float64)).kneighbors())
    expected = KNNImputer().fit_transform(X.astype(np.float64))
    assert_array_equal(KNNImputer().fit_transform(X), expected.astype(np.float16))


def test_tuning_matches_float64():
    X = make_rows(200, 4) * np.float16(10_000)
    models = [KNeighborsClassifierCV().fit(rows, X[:, 0] > 0) for rows in (X, X.astype(np.float64))]
    assert_array_equal(*(model.cv_results_["mean_test_score"] for model in models))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
@pytest.mark.parametrize("row", [517, 999])
def test_non_finite_value_is_located(value, message, row):
    X = make_rows(1000, 9)
    invalid = X.copy()
    invalid[row, 8] = value
    with pytest.raises(ValueError, match=f"{message} in column 8 of the training data .row {row}"):
        NearestNeighbors().fit(invalid)
    with pytest.raises(ValueError, match=f"{message} in column 8 of the queries .row {row}"):
        NearestNeighbors().fit(X).kneighbors(invalid)


def make_arrow_table(X):
    return pa.table({"vector": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])})


@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        np.asfortranarray,
        lambda X: X.astype(X.dtype.newbyteorder()),
        pd.DataFrame,
        lambda X: pd.DataFrame({"vector": list(X)}),
        make_arrow_table,
        lambda X: pl.from_arrow(make_arrow_table(X)),
    ],
)
def test_rows_stay_float16_in_memory_and_on_disk(convert, tmp_path):
    X = make_rows(500, 64)
    model = NearestNeighbors().fit(convert(X))
    model.save(tmp_path / "model.knn")
    assert (tmp_path / "model.knn").stat().st_size < 1.2 * X.nbytes
    expected = NearestNeighbors().fit(X.astype(np.float64)).kneighbors(X[:9])
    for copy in (model, knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))):
        assert get_stored_dtype(copy) == np.float16
        assert_array_equal(copy.kneighbors(convert(X[:9])), expected)


def test_missing_vector_keeps_float16():
    frame = pd.DataFrame({"vector": [*make_rows(20, 4), None]})
    assert get_stored_dtype(NearestNeighbors(scale="minmax").fit(frame)) == np.float16
