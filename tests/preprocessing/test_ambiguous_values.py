"""Values that differ only by rounding, or only by type."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import knn_fast.dask
from knn_fast import KNeighborsRegressor, NearestNeighbors

NOISY_PAIRS = [
    (0.3, 0.1 + 0.2),
    (-0.3, -0.1 - 0.2),
    (0.0, 0.1 + 0.2 - 0.3),
    (0.3 - 0.1 - 0.2, 100.1 + 200.2 - 300.3),
    (1.0, 1 - 2**-52),
    (1e20, 1e20 + 16384),
    (np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))),
]


@pytest.mark.parametrize("scale", ["minmax", "minmax_symmetric", "standard"])
@pytest.mark.parametrize(("value", "noisy_value"), NOISY_PAIRS)
def test_column_of_rounding_noise_is_constant(scale, value, noisy_value):
    X = np.array([[0, value], [1, noisy_value], [10, value]], type(value))
    model = KNeighborsRegressor(1, scale=scale).fit(X, [0, 1, 10])
    assert model.predict([[1, value]]).tolist() == [1]
    assert model.kneighbors([[1, value]])[0][0, 0] < 1e-5


def test_column_of_rounding_noise_is_constant_across_partitions():
    frame = dd.from_pandas(pd.DataFrame({"a": [0, 1, 10], "b": [0.3, 0.1 + 0.2, 0.3], "y": [0, 1, 10]}), npartitions=3)
    model = knn_fast.dask.KNeighborsRegressor(1, scale="minmax").fit(frame[["a", "b"]], frame["y"])
    assert model.predict(pd.DataFrame({"a": [1], "b": [0.3]})).compute().tolist() == [1]


@pytest.mark.parametrize(
    "values", [(2**52, 2**52 + 1), (1e-300, 2e-300), (0, 1.6e-19), (0, 1e-15), (1, 1 + 1e-12), (1e6 + 0.25, 1e6 + 0.5)]
)
def test_small_exact_range_is_scaled(values):
    distances, _ = NearestNeighbors(n_neighbors=1, scale="minmax").fit(np.array(values)[:, None]).kneighbors()
    np.testing.assert_allclose(distances, 1, rtol=1e-15)


def make_frame(*cells):
    return pd.DataFrame({"code": pd.Series(cells, dtype=object)})


@pytest.mark.parametrize("categorical_features", ["from_dtype", ["code"]])
@pytest.mark.parametrize(("number", "text"), [(1, "1"), (2.5, "2.50"), (True, "True"), (2**60 + 1, str(2**60 + 1))])
def test_number_and_its_text_in_one_column_are_rejected(number, text, categorical_features):
    model = NearestNeighbors(categorical_features=categorical_features)
    with pytest.raises(ValueError, match=f"column 'code' include both the .* {number} and the str '{text}'"):
        model.fit(make_frame(number, text, "a", "b", "c"))


def test_number_and_its_text_in_different_partitions_are_rejected():
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(make_frame(1, "a", "b", "1", "a", "b"), npartitions=2)
    with pytest.raises(ValueError, match="both the int 1 and the str '1'"):
        knn_fast.dask.NearestNeighbors().fit(frame)


@pytest.mark.parametrize(("training_cell", "query_cell"), [(1, "1"), ("1", 1)])
def test_query_cell_of_the_other_type_is_rejected(training_cell, query_cell):
    model = NearestNeighbors(n_neighbors=1).fit(make_frame("a", "b", training_cell))
    with pytest.raises(ValueError, match="both the int 1 and the str '1'"):
        model.kneighbors(make_frame(query_cell, "a"))
    assert model.kneighbors(make_frame(training_cell, 2, "3"))[0].ravel().tolist() == [0, 1, 1]
