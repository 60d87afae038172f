"""Encoding of data frames, which must give the same matrix for every library."""

import datetime as dt
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_array_equal

from knn_fast._preprocessing import ColumnScaling, fit_encoder

PENGUINS_PATH = Path(__file__).parents[2] / "examples" / "penguins.csv"
NAN = np.nan
FRAME_CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}


@pytest.fixture(params=FRAME_CONSTRUCTORS)
def make_frame(request):
    return FRAME_CONSTRUCTORS[request.param]


def fit_table(X, metric_name="euclidean", **params):
    return fit_encoder(X, metric_name=metric_name, **params)


def make_encoder(X, metric_name="euclidean", **params):
    encoder, _ = fit_table(X, metric_name, **params)
    return encoder


def test_penguins_encoding_is_bit_identical_for_every_library():
    frame = pd.read_csv(PENGUINS_PATH)
    text_columns = ["species", "island", "sex"]
    is_text = frame.columns.isin(text_columns)
    category_dtypes = dict.fromkeys(text_columns, "category")
    codes = {name: frame[name].astype("category").cat.codes.replace(-1, NAN) for name in text_columns}
    expected = frame.assign(**codes)
    value_range = np.where(is_text, 1, expected.max() - expected.min())
    arrow = pyarrow.csv.read_csv(PENGUINS_PATH, convert_options=pyarrow.csv.ConvertOptions(strings_can_be_null=True))
    for table in [
        frame,
        frame.astype(object),
        frame.astype(category_dtypes),
        frame.convert_dtypes(),
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
        frame.to_numpy(),
        frame.to_numpy().tolist(),
        frame.to_records(index=False),
        pl.read_csv(PENGUINS_PATH, null_values="NA"),
        pl.read_csv(PENGUINS_PATH, null_values="NA", schema_overrides=dict.fromkeys(text_columns, pl.Categorical)),
        arrow,
        pa.concat_tables([arrow[:100], arrow[100:]]),
        pa.concat_tables(
            pa.Table.from_pandas(chunk.astype(category_dtypes), preserve_index=False)
            for chunk in (frame[:100], frame[100:])
        ),
    ]:
        encoder, matrix = fit_table(table)
        assert_array_equal(matrix, expected.to_numpy(float))
        assert_array_equal(encoder.scaling.factor, 1 / value_range)
        assert_array_equal(encoder.scaling.missing_distance, 1)
        assert_array_equal(encoder.scaling.categorical_mask, is_text)
        assert_array_equal(pickle.loads(pickle.dumps(encoder)).encode(frame), matrix)
        empty_table = frame[:0] if isinstance(table, list) else table[:0]
        assert encoder.encode(empty_table).shape == (0, 8)


def test_every_value_type_is_encoded_with_missing_values(make_frame):
    data = {
        "flag": [True, None, False],
        "count": [3, None, -1],
        "price": [Decimal("0.10"), None, Decimal("2.30")],
        "date": [dt.date(1970, 1, 2), None, dt.date(1969, 12, 31)],
        "timestamp": [dt.datetime(1970, 1, 1, 0, 0, 1, 250000), None, dt.datetime(2001, 9, 9, 1, 46, 40)],
        "zoned": [dt.datetime(1970, 1, 1, hour, tzinfo=dt.timezone(dt.timedelta(hours=2))) for hour in (2, 3, 4)],
        "time": [dt.time(1, 0, 0, 500000), None, dt.time(0, 1)],
        "duration": [dt.timedelta(days=1), None, dt.timedelta(seconds=-1.5)],
        "word": ["b", None, "a"],
    }
    encoder, matrix = fit_table(make_frame(data))
    assert_array_equal(matrix[0], [1, 3, 0.1, 86400, 1.25, 0, 3600.5, 86400, 1])
    assert_array_equal(matrix[1], [NAN] * 5 + [3600] + [NAN] * 3)
    assert_array_equal(matrix[2], [0, -1, 2.3, -86400, 1e9, 7200, 60, -1.5, 0])
    expected_types = ["number"] * 3 + ["date"] * 3 + ["time", "duration", "text"]
    assert [schema.value_type for schema in encoder.schemas] == expected_types
    assert_array_equal(encoder.encode(list(zip(*data.values(), strict=True))), matrix)


@pytest.mark.parametrize("dtype_name", ["datetime64", "timedelta64"])
@pytest.mark.parametrize("categorical_features", [None, [0]])
def test_time_encoding_is_bit_identical_for_every_unit(dtype_name, categorical_features):
    times = np.random.default_rng(0).integers(-(2**41), 2**41, 300).astype(f"{dtype_name}[ms]")
    times[7] = "NaT"
    encoder, expected = fit_table(times[:, None], categorical_features=categorical_features)
    for unit in ("ms", "us", "ns"):
        data = {"time": times.astype(f"{dtype_name}[{unit}]")}
        for constructor in FRAME_CONSTRUCTORS.values():
            assert_array_equal(encoder.encode(constructor(data)), expected)
        assert_array_equal(encoder.encode(pd.DataFrame(data).astype(object)), expected)


SIZES = ["small", "medium", "large", "huge"]
ORDERED_FRAME = pd.DataFrame({"size": pd.Categorical(["large", "small", None], SIZES, ordered=True)})


@pytest.mark.parametrize(
    "table",
    [
        ORDERED_FRAME,
        pa.table(ORDERED_FRAME),
        pa.table(ORDERED_FRAME).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame({"size": ["large", "small", None]}, schema={"size": pl.Enum(SIZES)}),
    ],
)
def test_ordered_categories_are_encoded_as_ranks(table):
    encoder, matrix = fit_table(table)
    assert_array_equal(matrix[:, 0], [2, 0, NAN])
    assert encoder.scaling.categorical_mask is None
    assert encoder.scaling.factor == [0.5]
    queries = pd.DataFrame({"size": ["huge", "medium", "tiny"]})
    assert_array_equal(encoder.encode(queries)[:, 0], [3, 1, NAN])
    assert encoder.count_unseen(queries) == [1]
    assert make_encoder(table, categorical_features=["size"]).scaling.categorical_mask == [True]
    with pytest.raises(ValueError, match="column 'size' is not among its ordered categories"):
        make_encoder(table, scale=None).encode(queries)


def test_binned_numbers_are_encoded_as_ranks():
    _, matrix = fit_table(pd.DataFrame({"age": pd.cut([70, 5, 30], [0, 18, 65, 120])}))
    assert_array_equal(matrix[:, 0], [2, 0, 1])


def test_query_columns_are_matched_by_name(make_frame):
    encoder = make_encoder(make_frame({"a": [1, 2], "b": ["x", "y"]}))
    queries = make_frame({"extra": [{"key": 1}] * 3, "b": ["y", "new", None], "a": [5, 6, 7]})
    assert encoder.layout.input_names == ("a", "b")
    assert_array_equal(encoder.encode(queries), [[5, 1], [6, -1], [7, NAN]])
    assert_array_equal(encoder.count_unseen(queries), [0, 1])
    with pytest.raises(ValueError, match=r"lacks columns.*'b'"):
        encoder.encode(make_frame({"a": [1], "B": ["x"]}))
    with pytest.raises(TypeError, match="column 'extra'"):
        fit_table(queries)


def test_numeric_frame_is_matched_by_name_and_not_copied():
    values = np.arange(12, dtype=np.uint8).reshape(4, 3)
    frame = pd.DataFrame(values, columns=list("abc"), copy=False)
    encoder, matrix = fit_table(frame)
    assert np.shares_memory(matrix, values)
    assert_array_equal(encoder.encode(frame[["c", "a", "b"]].assign(note="x")), values)
    assert make_encoder(pd.DataFrame(values)).layout.input_names is None


def test_numeric_frame_keeps_its_dtype_and_is_not_scaled(make_frame):
    encoder, matrix = fit_table(make_frame({"a": np.array([1, 200], np.uint8), "b": np.array([True, False])}))
    assert matrix.dtype == np.uint8
    assert encoder.scaling == ColumnScaling(column_names=("a", "b"))


@pytest.mark.parametrize("missing_value", [None, NAN])
def test_all_missing_query_column_may_have_any_dtype(make_frame, missing_value):
    encoder = make_encoder(make_frame({"n": [1.5, 2.5], "word": ["a", "b"], "day": [dt.date(2020, 1, 1)] * 2}))
    queries = make_frame({name: [missing_value] * 2 for name in encoder.layout.input_names})
    assert np.isnan(encoder.encode(queries)).all()


@pytest.mark.parametrize(
    ("values", "reported_cell"),
    [(["1200", "12OO", "900"], "row 1 holds '12OO'"), (["3,5", "4,1", "x"], "'3,5'"), (["1", "2", "3"], "'1'|'2'|'3'")],
)
def test_mostly_numeric_text_raises_unless_declared_categorical(make_frame, values, reported_cell):
    table = make_frame({"mass": values})
    with pytest.raises(ValueError, match=f"column 'mass' is mostly numbers.*({reported_cell}).*categorical_features"):
        fit_table(table)
    assert make_encoder(table, categorical_features=["mass"]).schemas[0].categories == tuple(sorted(values))
    assert make_encoder(table, "hamming").scaling.categorical_mask == [True]


def test_text_with_few_numbers_is_categorical():
    assert make_encoder(pd.DataFrame({"doors": ["2", "more", "more", "10th"]})).scaling.categorical_mask == [True]
    assert make_encoder(pd.DataFrame({"zip": pd.Categorical(["10115", "20095"])})).scaling.categorical_mask == [True]
    with pytest.raises(ValueError, match=r"row 2 holds '\?'"):
        fit_table([[1.5], [2], ["?"], [pd.NA]])


def test_query_column_of_another_type_raises(make_frame):
    encoder = make_encoder(make_frame({"n": [1, 2], "word": ["a", "7"]}))
    with pytest.raises(ValueError, match="column 'n' held numbers, but row 1 holds 'two'"):
        encoder.encode(make_frame({"n": ["1", "two"], "word": ["a", "a"]}))
    with pytest.raises(ValueError, match="column 'word' held text, but here it holds numbers"):
        encoder.encode(make_frame({"n": [1], "word": [7]}))


def test_integer_categories_match_equal_floats(make_frame):
    encoder, matrix = fit_table(make_frame({"code": [30, -10, 30]}), categorical_features=[True])
    assert_array_equal(matrix[:, 0], [1, 0, 1])
    assert_array_equal(encoder.encode(make_frame({"code": [30.0, None, 0.5, -10.0]}))[:, 0], [1, NAN, -1, 0])
    with pytest.raises(ValueError, match="infinity in column 'code'"):
        encoder.encode(make_frame({"code": [np.inf]}))


@pytest.mark.parametrize("params", [{"metric_name": "hamming"}, {"categorical_features": ["id"]}])
def test_large_integers_stay_distinct(make_frame, params):
    ids = [2**60, 2**60 + 1, 5, 2**53, 2**53 + 1, -(2**60), 2**60]
    encoder, matrix = fit_table(make_frame({"id": ids, "x": [0.5] * 7}), **params)
    assert_array_equal(matrix[:, :1] == matrix[:, 0], np.equal.outer(ids, ids))
    query_ids = [2**60 + 1, 2**60 + 2, 5, None]
    expected_matches = [[query_id == train_id for train_id in ids] for query_id in query_ids]
    for queries in (pl.DataFrame({"id": query_ids, "x": [0.5] * 4}), [[query_id, 0.5] for query_id in query_ids]):
        assert_array_equal(encoder.encode(queries)[:, :1] == matrix[:, 0], expected_matches)


def test_high_cardinality_column_is_encoded_as_one_column(make_frame):
    user_ids = np.random.default_rng(0).permutation(100_000)
    _, matrix = fit_table(make_frame({"user": [f"u{user_id:06}" for user_id in user_ids]}))
    assert_array_equal(matrix, user_ids[:, None])
    assert matrix.nbytes == 400_000


def test_lazy_frame_raises():
    with pytest.raises(TypeError, match="Collect it"):
        fit_table(pl.LazyFrame({"a": [1]}))


@pytest.mark.parametrize("labels", [[2020, 2021], pd.MultiIndex.from_tuples([("a", "x"), ("a", "y")])])
def test_non_string_column_labels_are_matched_by_name(labels):
    frame = pd.DataFrame([[1, 200], [3, 400]], columns=labels)
    encoder, matrix = fit_table(frame)
    assert_array_equal(encoder.encode(frame.iloc[:, ::-1]), matrix)
    assert_array_equal(encoder.encode(pd.DataFrame(matrix)), matrix)
    assert make_encoder(pd.DataFrame(matrix)).layout.input_names is None


@pytest.mark.parametrize("token", ["?", "n/a", "-"])
def test_null_tokens_do_not_make_a_numeric_column_categorical(token):
    with pytest.raises(ValueError, match="mostly numbers: row 1"):
        fit_table(pd.DataFrame({"dose": ["1.5", token, token, token, "5"]}))
    assert make_encoder(pd.DataFrame({"job": ["cook", token, token]})).schemas[0].is_categorical


@pytest.mark.parametrize(
    ("X", "remedy"),
    [({"a": [1]}, "DataFrame"), ([{"a": 1}], "DataFrame"), (PENGUINS_PATH, "read_csv"), (pd.Series([1, 2]), "iloc")],
)
def test_error_for_non_tabular_input_names_a_remedy(X, remedy):
    with pytest.raises(ValueError, match=remedy):
        fit_table(X)
