"""Queries as dicts and one-row frames. The oracle is the same row in a batch."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from knn_fast import KNeighborsClassifier, KNeighborsRegressor
from knn_fast._preprocessing import fit_encoder

ROW_COUNT = 12
LABELS = np.arange(ROW_COUNT) % 3


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=ROW_COUNT),
            "count": pd.array(rng.integers(9, size=ROW_COUNT), "Int64"),
            "flag": rng.random(ROW_COUNT) < 0.5,
            "color": rng.choice(["red", "green"], ROW_COUNT),
            "zone": pd.Categorical(rng.choice([10, 20], ROW_COUNT)),
            "grade": pd.Categorical(rng.choice(["low", "high"], ROW_COUNT), ["low", "high"], ordered=True),
            "date": pd.to_datetime(rng.integers(10**12, size=ROW_COUNT), unit="ms"),
            "vector": list(rng.integers(9, size=(ROW_COUNT, 3))),
        }
    )
    frame.loc[1, ["size", "count", "color", "zone", "grade", "date"]] = None
    return frame


@pytest.fixture(scope="module")
def model(table):
    return KNeighborsClassifier(3).fit(table, LABELS)


def test_records_equal_the_rows_of_a_frame(table, model):
    expected = np.array(model.kneighbors(table))
    json_records = json.loads(table.to_json(orient="records", date_format="iso", double_precision=15))
    for record, size in zip(json_records, table["size"], strict=True):
        record.update(size=size, extra={"not": "read"})
    polars_table = pl.from_pandas(table.astype({"zone": float}))
    for records in (table.to_dict("records"), json_records):
        assert_array_equal(model.kneighbors(records), expected)
        for row, record in enumerate(records):
            for queries in (record, [record], table.iloc[[row]], polars_table[row]):
                assert_array_equal(model.kneighbors(queries), expected[:, [row]])


def test_every_query_method_takes_a_record(table, model):
    record, row = table.to_dict("records")[0], table[:1]
    assert_array_equal(model.predict(record), model.predict(row))
    assert_array_equal(model.predict_proba(record), model.predict_proba(row))
    assert repr(model.explain(record)) == repr(model.explain(row))
    assert_array_equal(model.kneighbors_graph(record).toarray(), model.kneighbors_graph(row).toarray())
    assert model.score([record], LABELS[:1]) == model.score(row, LABELS[:1])


VALUES = [
    *(None, np.nan, pd.NA, pd.NaT, True, 10, 10.0, 2**60 + 1, 10**400, np.inf, np.float32(0.1), Decimal("1.5"), 1j),
    *("red", "blue", "low", "10", "", b"red", "2024-02-29", "2024-02-29T12:00:00.5+02:00", "12:30", [1, 2, 3], {}),
    *(datetime.date(2024, 2, 29), np.datetime64("2024-02-29"), datetime.time(12, 30), datetime.timedelta(1)),
]


def encode_first_row(encoder, queries):
    try:
        return encoder.encode(queries)[0].astype(np.float64)
    except (TypeError, ValueError) as error:
        return str(error)


def test_one_record_is_encoded_or_rejected_as_in_a_batch(table):
    table = table.assign(time=datetime.time(9), mixed=["red", 10] * 6, duration=pd.Timedelta(days=1))
    encoder, _ = fit_encoder(table, metric_name="euclidean")
    valid_record = table.to_dict("records")[0]
    for name in table:
        for value in VALUES:
            record = valid_record | {name: value}
            assert_array_equal(encode_first_row(encoder, record), encode_first_row(encoder, [record] * 2), name)


def test_one_row_frame_whose_columns_have_no_common_dtype():
    frame = pd.DataFrame({"seconds": np.array(["1500-01-01"], "M8[s]"), "nanoseconds": np.array([1], "M8[ns]")})
    encoder, matrix = fit_encoder(frame, metric_name="euclidean")
    assert_array_equal(encoder.encode(frame), matrix)


def test_iso_text_with_an_offset_is_converted_to_utc():
    encoder, _ = fit_encoder(pd.DataFrame({"date": pd.to_datetime(["2024-01-01"])}), metric_name="euclidean")
    assert encoder.encode({"date": "1970-01-02T02:00+02:00"}).tolist() == [[86_400]]


def test_invalid_records_raise(table, model):
    record = table.to_dict("records")[0]
    incomplete = {name: value for name, value in record.items() if name != "color"}
    for queries, message in [
        (incomplete, "lacks columns that the model was fitted on: 'color'"),
        ([record, incomplete], "column 'color': record 1 is not a dict with that key"),
        (record | {"date": "02/03/2024"}, "'02/03/2024', which is not in ISO 8601"),
        (record | {"size": [1.0, 2.0]}, "A dict is one record"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(queries)
    with pytest.raises(ValueError, match="fitted on a table without names"):
        KNeighborsClassifier(1).fit([[0]], [0]).predict({"0": 0})


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, KNeighborsRegressor])
def test_sparse_multilabel_targets_equal_dense_ones(table, estimator_class):
    indicators = (np.random.default_rng(1).random((ROW_COUNT, 4)) < 0.3).astype(int)
    model = estimator_class(3).fit(table, sp.csr_array(indicators))
    expected = estimator_class(3).fit(table, indicators)
    assert_array_equal(model.predict(table), expected.predict(table))
    assert model.score(table, sp.csr_matrix(indicators)) == expected.score(table, indicators)
