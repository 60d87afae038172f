"""Vector columns and DLPack arrays. The oracle is the matrix of the same coordinates."""

import json
import pickle
from functools import reduce

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, NearestNeighbors
from knn_fast._preprocessing import TableEncoder, TableProfile, fit_encoder, profile_table

VECTORS = (np.random.default_rng(0).normal(size=(40, 5)) * [1, 10, 0, 0.1, 3]).astype(np.float32)
COLORS = np.array(["red", "green"])[np.arange(40) % 2]
LABELS = VECTORS[:, 1] > 0


def make_sliced_chunks(cells):
    return pa.chunked_array([pa.array([[9.0], *cells])[1:3], pa.array(cells[2:], pa.list_(pa.float64()))])


def convert_cells(convert, cells):
    return pd.DataFrame({"v": [None if cell is None else convert(cell) for cell in cells]})


FRAME_MAKERS = {
    "pandas lists": lambda cells: convert_cells(list, cells),
    "pandas tuples": lambda cells: convert_cells(tuple, cells),
    "pandas arrays": lambda cells: convert_cells(np.array, cells),
    "pandas arrow": lambda cells: pa.table({"v": cells}).to_pandas(types_mapper=pd.ArrowDtype),
    "polars list": lambda cells: pl.DataFrame({"v": cells}),
    "arrow large list": lambda cells: pa.table({"v": pa.array(cells, pa.large_list(pa.float32()))}),
    "arrow chunks": lambda cells: pa.table({"v": make_sliced_chunks(cells)}),
    "polars array": lambda cells: pl.DataFrame({"v": cells}, {"v": pl.Array(pl.Float32, 5)}),
    "arrow fixed": lambda cells: pa.table({"v": pa.array(cells, pa.list_(pa.float32(), 5))}),
}


@pytest.mark.parametrize("make_frame", FRAME_MAKERS.values(), ids=FRAME_MAKERS)
def test_vector_column_equals_matrix(make_frame):
    frame = make_frame(VECTORS.tolist())
    model = NearestNeighbors(metric="cosine").fit(frame)
    expected = NearestNeighbors(metric="cosine").fit(VECTORS).kneighbors(VECTORS)
    assert model.n_features_in_ == 1
    for queries in (frame, frame["v"], VECTORS, VECTORS.tolist(), [{"v": vector} for vector in VECTORS]):
        assert_array_equal(model.kneighbors(queries), expected)
    assert model.kneighbors(frame[:0], return_distance=False).shape == (0, 5)
    assert_array_equal(NearestNeighbors(metric="cosine").fit(frame["v"]).kneighbors(VECTORS), expected)


@pytest.mark.parametrize("make_frame", FRAME_MAKERS.values(), ids=FRAME_MAKERS)
def test_missing_vectors_and_coordinates_are_nan(make_frame):
    cells, expected = VECTORS.tolist(), VECTORS.copy()
    cells[0], cells[3][1], expected[0], expected[3, 1] = None, None, np.nan, np.nan
    encoder, matrix = fit_encoder(make_frame(cells), metric_name="euclidean", scale="minmax")
    assert_array_equal(matrix, expected)
    assert_array_equal(encoder.encode({"v": None}), expected[:1])


@pytest.mark.parametrize("name", list(FRAME_MAKERS)[:-2])
def test_ragged_vectors_raise(name):
    with pytest.raises(ValueError, match=r"column 'v'.*row 1 has length 2 and row 3 has length 1"):
        NearestNeighbors().fit(FRAME_MAKERS[name]([None, [1.0, 2.0], [1.0, 3.0], [4.0]]))


@pytest.mark.parametrize(("metric", "p"), [("euclidean", 2), ("cityblock", 1)])
@pytest.mark.parametrize(("scale", "compute_spread"), [("auto", np.ptp), ("standard", np.std)])
def test_vector_beside_other_columns_is_scaled_as_a_whole(metric, p, scale, compute_spread, tmp_path):
    frame = pd.DataFrame({"id": range(40), "v": list(VECTORS), "color": COLORS})
    params = {"metric": metric, "scale": scale, "feature_weights": {"v": 3}, "ignore_features": "auto"}
    model = KNeighborsClassifier(**params).fit(frame, LABELS)
    vectors = VECTORS.astype(np.float64)
    vector_terms = (3 * cdist(vectors, vectors, metric) / np.linalg.norm(compute_spread(vectors, axis=0), p)) ** p
    expected = (vector_terms + (COLORS[:, None] != COLORS)) ** (1 / p)
    model.save(tmp_path / "model.knn")
    frame.to_parquet(tmp_path / "queries.parquet")
    for restored in (model, knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))):
        distances, _ = restored.kneighbors(pq.read_table(tmp_path / "queries.parquet"), 40)
        assert_allclose(distances, np.sort(expected))
    explanation = model.explain(None)
    pairs = (explanation.queries, explanation.rows)
    assert_allclose(explanation.column_shares[:, 1], vector_terms[pairs] / expected[pairs] ** p)


def test_cross_validation_on_tuples_equals_that_on_the_matrix():
    frame = pd.DataFrame({"v": list(map(tuple, VECTORS.tolist()))})
    params = {"cv": 3, "scale": None, "feature_weights": None}
    scores = [KNeighborsClassifierCV([1, 3], **params).fit(X, LABELS).best_score_ for X in (frame, VECTORS)]
    assert scores[0] == scores[1] > 0.8


def test_partitions_give_the_same_scaling():
    frame = pd.DataFrame({"v": list(VECTORS), "color": COLORS})
    profiles = [profile_table(part, metric_name="euclidean") for part in (frame[:0], frame[:9], frame[9:])]
    expected, _ = fit_encoder(frame, metric_name="euclidean")
    merged = TableEncoder.from_profile(reduce(TableProfile.merge, profiles))
    assert_array_equal(merged.scaling.factor, expected.scaling.factor)
    with pytest.raises(ValueError, match="all of the same length"):
        profiles[1].merge(profile_table(frame.assign(v=list(VECTORS[:, :2])), metric_name="euclidean"))


@pytest.mark.parametrize(("cells", "declared"), [([("a", 1), ("b", 1)], None), ([(1, 2), (1,)], ["v"])])
def test_tuples_can_be_categories(cells, declared):
    frame = pd.DataFrame({"v": cells})
    model = NearestNeighbors(n_neighbors=2, categorical_features=declared).fit(frame)
    for queries in (frame[1:], {"v": cells[1]}):
        assert_array_equal(model.kneighbors(queries), [[[0, 1]], [[1, 0]]])


@pytest.mark.parametrize("format_vector", [str, lambda v: json.dumps(v.tolist()), lambda v: ";".join(map(str, v))])
def test_vectors_written_as_text_raise(format_vector):
    frame = pd.DataFrame({"v": list(map(format_vector, VECTORS)), "color": COLORS})
    with pytest.raises(ValueError, match="text in column 'v' is vectors"):
        NearestNeighbors(ignore_features="auto").fit(frame)
    assert NearestNeighbors(categorical_features=["v"]).fit(frame).n_features_in_ == 2


@pytest.mark.parametrize(
    "cells", [["[0, 5]", "[6, 10]"], ["(0.5, 1.5]", "(1.5, 2.5]"], ["size 1.5 2.5", "size 2.5 3.5"]]
)
def test_ranges_and_labels_are_categories(cells):
    encoder, _ = fit_encoder(pd.DataFrame({"v": cells}), metric_name="euclidean")
    assert set(encoder.schemas[0].categories) == set(cells)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[1.0, 2.0], [3.0, 4.0]], "had length 5, but here they have length 2"),
        ([1.0, 2.0], "held vectors, but here it holds numbers"),
        ([[1.0] * 5, "text"], "mixes vectors with scalars, such as 'text'"),
        ([["a"] * 5] * 2, "flat sequence of real numbers"),
        ([[[1.0]] * 5] * 2, "flat sequence of real numbers"),
        ([[0, 0, np.inf, 0, 0]], r"'v\[2\]'"),
    ],
)
def test_invalid_query_vectors_raise(cells, message):
    model = NearestNeighbors().fit(pd.DataFrame({"v": list(VECTORS)}))
    with pytest.raises(ValueError, match=message):
        model.kneighbors(pd.DataFrame({"v": cells}))


class DLPackArray:
    """Implements only the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_arrays():
    model = KNeighborsClassifier().fit(DLPackArray(VECTORS), DLPackArray(LABELS))
    expected = KNeighborsClassifier().fit(VECTORS, LABELS).predict_proba(VECTORS)
    assert_array_equal(model.predict_proba(DLPackArray(VECTORS)), expected)
