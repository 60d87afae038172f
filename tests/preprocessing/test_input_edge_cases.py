"""Integer column labels, masked structured arrays, and the limit on the number of rows."""

import pickle
import tracemalloc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import knn_fast
import knn_fast.dask
from knn_fast import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors

FRAME = pd.DataFrame([[0.0, 10, 5], [10, 0, 6]])


def assert_rows_match_themselves(model, queries):
    distances, row_ids = dask.compute(*model.kneighbors(queries, 1))
    assert (np.ravel(distances).tolist(), np.ravel(row_ids).tolist()) == ([0, 0], [0, 1])


@pytest.mark.parametrize(
    ("training_labels", "query_labels"),
    [([0, 1], [1, 0]), ([1, 0], [0, 1]), ([0, 1], [2, 1, 0]), ([2, 1], [0, 1, 2]), ([2, 1], [1, 2])],
)
def test_integer_labels_are_matched_by_label(training_labels, query_labels, tmp_path):
    X, queries = FRAME[training_labels], FRAME[query_labels]
    model = NearestNeighbors().fit(X)
    model.save(tmp_path / "model.knn")
    for restored in [model, knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))]:
        assert_rows_match_themselves(restored, queries)
    sharded = knn_fast.dask.NearestNeighbors().fit(dd.from_pandas(X, 2))
    assert_rows_match_themselves(sharded, dd.from_pandas(queries, 2))


@pytest.mark.parametrize(
    ("X", "queries"),
    [
        (FRAME[[1, 0]].to_numpy(), FRAME[[1, 0]]),
        (FRAME[[1, 0]], FRAME[[1, 0]].to_numpy()),
        (FRAME[[1, 2]], pd.DataFrame(FRAME[[1, 2]].to_numpy())),
        (FRAME, FRAME.set_axis([2020, 2021, 2022], axis=1)),
        (FRAME, FRAME.set_axis(list("abc"), axis=1)),
    ],
)
def test_unrelated_labels_are_matched_by_position(X, queries):
    assert_rows_match_themselves(NearestNeighbors().fit(X), queries)


def test_absent_integer_label_is_reported():
    with pytest.raises(ValueError, match="lacks columns that the model was fitted on: '0'"):
        NearestNeighbors(n_neighbors=1).fit(FRAME[[0, 1]]).kneighbors(FRAME[[1, 2]])


@pytest.mark.parametrize("dtype", ["f8", "i4", "M8[s]"])
def test_masked_cell_of_a_structured_array_is_missing(dtype):
    X = np.ma.array(np.zeros(4, [("a", dtype), ("b", "f8")]))
    X["a"], X["b"] = np.array([0, 1, -999, 7]).astype(dtype), [1, 2, 3, 4]
    cells = X["a"].tolist()
    X["a"][2], cells[2] = np.ma.masked, None
    frame = pd.DataFrame({"a": cells, "b": X["b"].data})
    actual, expected = (NearestNeighbors(scale="minmax").fit(table).kneighbors(table, 4) for table in (X, frame))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("model", [KNeighborsClassifier(), KNeighborsRegressor(), NearestNeighbors(scale="standard")])
def test_row_limit_is_reported_before_any_allocation(model):
    X = np.broadcast_to(np.uint8(0), (2_000_000_001, 1))
    tracemalloc.start()
    with pytest.raises(ValueError, match="2,000,000,001 rows, which exceeds the limit"):
        model.fit(X, X[:, 0])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(X) // 100


def test_float_labels_are_not_default_labels():
    X = pd.DataFrame([[0, 9], [9, 0]], columns=[0.0, 1.0])
    assert KNeighborsRegressor(1).fit(X, [0, 1]).predict(X[[1.0, 0.0]]).tolist() == [0, 1]
