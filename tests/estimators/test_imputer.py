"""`KNNImputer`, against scikit-learn on numbers and against the definition on mixed tables."""

import datetime
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import impute
from sklearn.metrics.pairwise import nan_euclidean_distances

import knn_fast
from knn_fast import KNNImputer
from knn_fast._model import imputation

CONVERTERS = {"pandas": lambda frame: frame, "polars": pl.from_pandas, "pyarrow": pa.Table.from_pandas}


def make_matrix(row_count, missing_fractions, seed=0):
    """The first two columns are complete, so that no distances tie."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2 + len(missing_fractions)))
    X[rng.random(X.shape) < [0, 0, *missing_fractions]] = np.nan
    return X


def make_typed_table():
    """Row 0 lacks every value but `position`. Its three nearest rows are rows 1 to 3."""
    times = pd.to_datetime([None, "2020-01-01", "2020-01-02", "2020-01-06", "2021-01-01"])
    return pd.DataFrame(
        {
            "position": [0.0, 1, 2, 3, 50],
            "mass": np.array([np.nan, 1, 2, 6, 9], np.float32),
            "count": pd.array([None, 1, 2, 2, 9], "Int16"),
            "flag": pd.array([None, False, True, True, False], "boolean"),
            "city": [None, "Rome", "Oslo", "Oslo", "Bern"],
            "kind": pd.Categorical([None, "b", "c", "a", "a"]),
            "size": pd.Categorical([None, "S", "L", "L", "M"], ["S", "M", "L"], ordered=True),
            "seen": times.tz_localize("Asia/Tokyo"),
            "day": [None, *(datetime.date(2020, 1, day) for day in (1, 2, 2, 9))],
            "hour": [None, *map(datetime.time, (1, 2, 6, 9))],
            "wait": pd.to_timedelta([None, 1, 2, 6, 9], "s").as_unit("s"),
        }
    )


TYPED_ROW = {
    "mass": 3,
    "count": 2,
    "flag": True,
    "city": "Oslo",
    "kind": "b",  # a tie goes to the nearest row
    "size": "L",
    "seen": pd.Timestamp("2020-01-03", tz="Asia/Tokyo"),
    "day": datetime.date(2020, 1, 2),
    "hour": datetime.time(3),
    "wait": pd.Timedelta(3, "s"),
}


def make_filled_typed_table():
    frame = make_typed_table()
    for name, value in TYPED_ROW.items():
        frame.loc[0, name] = value
    return frame


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("missing_fractions", [[0.03] * 4, [0.1, 0.6, 0.9, 0.995, 1]])
def test_numbers_match_scikit_learn(weights, missing_fractions, monkeypatch):
    monkeypatch.setattr(imputation, "MAX_BLOCK_VALUES", 20_000)
    X, queries = make_matrix(600, missing_fractions), make_matrix(100, [0.5] * len(missing_fractions), seed=1)
    X[X[:, 0] > 1, 2] = np.nan  # a region with no donors
    queries[0] = np.nan
    params = {"weights": weights, "add_indicator": True}
    model, expected = KNNImputer(**params).fit(X), impute.KNNImputer(**params).fit(X)
    assert_allclose(model.transform(X), expected.transform(X), atol=1e-9)
    assert_allclose(model.transform(queries), expected.transform(queries), atol=1e-9)
    assert_array_equal(model.indicator_.features_, expected.indicator_.features_)
    assert_array_equal(model.get_feature_names_out(), expected.get_feature_names_out())
    assert model.transform(X[:0]).shape == (0, len(model.get_feature_names_out()))


def test_masked_search_alone_gives_bit_identical_values_on_ties(monkeypatch):
    X = make_matrix(400, [0.3] * 3).round()
    expected = KNNImputer(weights="gaussian").fit_transform(X)
    monkeypatch.setattr(imputation, "_MIN_SHARED_FRACTION", 2)
    assert_array_equal(KNNImputer(weights="gaussian").fit_transform(X), expected)


@pytest.mark.parametrize("k", [1, 40])
def test_every_tied_row_is_a_donor(k):
    rng = np.random.default_rng(0)
    X = np.c_[rng.geometric(0.5, (800, 2)), rng.normal(size=800)]
    X[rng.random(800) < 0.3, 2] = np.nan
    donors, expected = X[~np.isnan(X[:, 2])], X.copy()
    for row in np.flatnonzero(np.isnan(X[:, 2])):
        distances = ((donors[:, :2] - X[row, :2]) ** 2).sum(axis=1)
        expected[row, 2] = donors[distances <= np.sort(distances)[k - 1], 2].mean()
    assert_allclose(KNNImputer(n_neighbors=k).fit_transform(X), expected)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_row_order_changes_no_imputed_value(weights):
    X = make_matrix(600, [0.2, 0.2, 0.8]).round().clip(-1, 1) + 1
    order = np.random.default_rng(1).permutation(len(X))
    model = KNNImputer(weights=weights, categorical_features=[0, 3])
    assert_allclose(model.fit(X[order]).transform(X), model.fit(X).transform(X), rtol=1e-12)


def test_scale_changes_distances_but_not_units():
    X = make_matrix(200, [0.2] * 3) * [1, 1000, 1, 0.001, 5]
    std = np.nanstd(X, axis=0)
    assert_allclose(KNNImputer(scale="standard").fit_transform(X), impute.KNNImputer().fit_transform(X / std) * std)


def test_mixed_table_follows_definition():
    X = make_matrix(150, [0.2, 0.2])
    X[:, 3] = X[:, 3].round().clip(-1, 1) + 1
    differences = (X[:, None] - X) / (np.nanmax(X, axis=0) - np.nanmin(X, axis=0))
    differences[..., 3] = np.sign(differences[..., 3])
    nearest = np.nanmean(differences**2, axis=2).argsort(axis=1)
    expected = X.copy()
    for row, column in np.argwhere(np.isnan(X)):
        values = X[nearest[row], column]
        donors = values[~np.isnan(values)][:5].tolist()
        expected[row, column] = max(donors, key=donors.count) if column == 3 else np.mean(donors)
    assert_allclose(KNNImputer(categorical_features=[3]).fit_transform(X), expected)

    rows = X.astype(object)
    rows[:, 3] = [None if np.isnan(code) else "abc"[int(code)] for code in X[:, 3]]
    output = KNNImputer().fit_transform(rows.tolist())
    assert output[:, 3].tolist() == ["abc"[int(code)] for code in expected[:, 3]]
    assert_allclose(output[:, :3].astype(float), expected[:, :3])


@pytest.mark.parametrize("library", CONVERTERS)
def test_frame_keeps_its_library_and_dtypes(library):
    convert = CONVERTERS[library]
    X = convert(make_typed_table())
    output, expected = KNNImputer(n_neighbors=3).fit_transform(X), convert(make_filled_typed_table())
    assert type(output) is type(X)
    assert X.equals(convert(make_typed_table()))
    if library == "pyarrow":  # its dictionaries may be in another order
        assert (output.schema, output.to_pylist()) == (expected.schema, expected.to_pylist())
    else:
        assert list(output.dtypes) == list(expected.dtypes)
        assert output.equals(expected)


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_query_columns_without_values_get_fitted_types(create_frame):
    model = KNNImputer(n_neighbors=3).fit(make_typed_table().drop(columns=["count", "flag", "seen", "wait"]))
    names = ["hour", "day", "size", "kind", "city", "mass"]
    output = model.transform(create_frame({"unused": [1], **{name: [None] for name in names}, "position": [0.0]}))
    row = pd.DataFrame(output if isinstance(output, pd.DataFrame) else output.to_pandas()).iloc[0]
    assert row.index.tolist() == model.get_feature_names_out().tolist()
    assert row[["hour", "size", "kind", "city", "mass"]].tolist() == [datetime.time(3), "L", "b", "Oslo", 3]
    assert row["day"] == datetime.datetime(2020, 1, 1, 16)  # no dtype says that it holds whole days


def test_present_cells_and_ignored_columns_are_copied():
    sizes = pd.CategoricalDtype(["S", "L"], ordered=True)
    bins = pd.cut([1, 1, 9], [0, 5, 10])
    frame = pd.DataFrame({"id": [2**60 + 1, 2, 3], "x": [0, 1, 9], "size": pd.Series(list("SSL"), dtype=sizes)})
    model = KNNImputer(n_neighbors=1, ignore_features=["id"]).fit(
        frame.assign(bin=bins, town=pd.Categorical(list("aab")))
    )
    queries = frame.assign(size=["XL", None, "L"], bin=[np.nan, *bins[1:]], town=pd.Categorical(["z", "z", None]))
    queries = queries.astype({"bin": bins.dtype}).set_axis(["p", "p", "q"])
    output = model.transform(queries)
    assert output.index.equals(queries.index)
    assert output.to_dict("list") == {
        "id": [2**60 + 1, 2, 3],
        "x": [0, 1, 9],
        "size": ["XL", "S", "L"],
        "bin": list(bins),
        "town": ["z", "z", "b"],
    }


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize(("marker", "name"), [("?", "city"), (-1, "count")])
def test_marker_in_frame(library, marker, name):
    columns = {"x": [0, 1, 9], "city": ["Rome", "Rome", "Oslo"], "count": [4, 4, 7], "empty": [marker] * 3}
    X = CONVERTERS[library](pd.DataFrame(columns | {name: [marker, *columns[name][1:]]}))
    model = KNNImputer(missing_values=marker, n_neighbors=1, add_indicator=True, keep_empty_features=True)
    indicators = {f"missingindicator_{name}": [True, False, False], "missingindicator_empty": [True] * 3}
    output = model.set_output(transform="pandas").fit_transform(X)
    assert output.to_dict("list") == columns | {"empty": [0] * 3} | indicators
    assert output["count"].dtype == np.int64
    output = (
        model.set_params(add_indicator=False, keep_empty_features=False).set_output(transform="polars").transform(X)
    )
    assert output.columns == ["x", "city", "count"]


def test_arrays_of_dates_and_large_integers_keep_present_values():
    dates = np.array([["2020-01-01", "NaT"], ["2020-01-02", "2021-01-01"], ["2020-01-03", "2021-01-03"]], "M8[ns]")
    expected = np.where(np.isnat(dates), np.datetime64("2021-01-02"), dates)
    assert_array_equal(KNNImputer().fit_transform(dates), expected, strict=True)
    output = KNNImputer(missing_values=-1, ignore_features=[0]).fit_transform(np.array([[2**60 + 1, -1], [5, 2]]))
    assert output.tolist() == [[2**60 + 1, 2], [5, 2]]


def test_callable_metric_receives_nan():
    X = make_matrix(25, [0.3, 0.3])
    X[:2] = [[1, np.nan, np.nan, np.nan], [np.nan, 1, 1, 1]]  # their distance is NaN
    X = np.vstack([X, [np.nan, np.nan, 1, np.nan]])

    def compute_distance(x, y, missing_values):
        return nan_euclidean_distances([x], [y], missing_values=missing_values).item()

    output = KNNImputer(metric=compute_distance, missing_values=-99).fit_transform(np.nan_to_num(X, nan=-99))
    assert_allclose(output, KNNImputer().fit_transform(X))


def test_copy_false_imputes_in_place_without_changing_model():
    X = make_matrix(50, [0.3]).astype(np.float32)
    original = X.copy()
    expected = KNNImputer().fit_transform(X)
    assert_array_equal(X, original)
    model = KNNImputer(copy=False)
    assert model.fit_transform(X) is X
    assert_array_equal(X, expected, strict=True)
    assert_array_equal(model.transform(original), expected)


def test_mixed_model_survives_save_and_pickle(tmp_path):
    model = KNNImputer(n_neighbors=3, missing_values=pd.NA).fit(make_typed_table())
    model.save(tmp_path / "model.knn")
    for restored in (knn_fast.load(tmp_path / "model.knn", KNNImputer), pickle.loads(pickle.dumps(model))):
        assert restored.transform(make_typed_table()).equals(make_filled_typed_table())


def test_temporary_memory_does_not_grow_with_neighbors_of_all_queries(monkeypatch):
    monkeypatch.setattr(imputation, "MAX_BLOCK_VALUES", 1 << 16)
    model, queries = KNNImputer(n_neighbors=20).fit(make_matrix(100, [0.1] * 6)), make_matrix(30_000, [0.5] * 6)
    tracemalloc.start()
    model.transform(queries)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * queries.nbytes  # the neighbors of all queries would take 7 times as much


@pytest.mark.parametrize(
    ("params", "X", "message"),
    [
        ({}, sparse.eye_array(3), "does not support sparse input"),
        ({}, [[1, np.inf], [2, 3]], "infinity in column 1"),
        ({"missing_values": -1}, pd.DataFrame({"a": [-1, 2], "b": ["x", None]}), "NaN or null in column 'b'"),
        ({"missing_values": [1]}, np.eye(3), "missing_values must be"),
        ({"metric": "precomputed"}, np.eye(3), "cannot be 'precomputed'"),
        ({"add_indicator": "no"}, np.eye(3), "add_indicator must be"),
        ({"add_indicator": True}, pd.DataFrame({"a": ["x", None], "missingindicator_a": [1, 2]}), "would overwrite"),
    ],
)
def test_invalid_input_names_its_cause(params, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KNNImputer(**params).fit_transform(X)
