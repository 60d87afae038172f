"""Encoding and validation of `y`."""

import datetime
import enum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from knn_fast._prediction import encode_class_targets, encode_regression_targets

WORDS = ["pear", "fig", "pear", "apple", "fig"]


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", ">i8", "f4", "f8", "?", "U", "S", "T", "O", "M8[D]", "m8[s]"])
@pytest.mark.parametrize("label_limit", [3, 5000])
def test_class_codes_follow_sorted_label_order(dtype, label_limit):
    y = np.random.default_rng(0).integers(-1, label_limit, 20_000).astype(dtype)[::2]
    expected_classes, expected_codes = np.unique(y, return_inverse=True)
    targets = encode_class_targets(y)
    (classes,) = targets.classes
    assert targets.is_single_output
    assert classes.dtype == y.dtype
    assert_array_equal(classes, expected_classes)
    assert_array_equal(targets.codes[:, 0], expected_codes)


@pytest.mark.parametrize(
    "y",
    [
        WORDS,
        pd.Series(WORDS),
        pd.Series(WORDS, dtype="category"),
        pd.Series(pd.Categorical(WORDS, ["pear", "unused", "fig", "apple"])),
        pd.Series(WORDS, dtype=pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
        pd.DataFrame({"fruit": WORDS}),
        pl.Series(WORDS),
        pl.Series(WORDS, dtype=pl.Categorical),
        pl.DataFrame({"fruit": WORDS}),
        pa.array(WORDS),
        pa.chunked_array([WORDS[:2], WORDS[2:]]),
        pa.array(WORDS).dictionary_encode(),
        pa.table({"fruit": WORDS}),
    ],
    ids=lambda y: type(y).__name__,
)
def test_labels_from_every_library_get_the_same_codes(y):
    targets = encode_class_targets(y)
    (classes,) = targets.classes
    assert classes.tolist() == ["apple", "fig", "pear"]
    assert targets.codes[:, 0].tolist() == [2, 1, 2, 0, 1]


def test_labels_may_be_any_objects_of_one_type():
    Color = enum.Enum("Color", "RED BLUE")
    for y in ([Color.RED, Color.BLUE, Color.RED], [datetime.date(2020, 1, day) for day in (9, 2, 9)]):
        targets = encode_class_targets(y)
        (classes,) = targets.classes
        assert classes[targets.codes[:, 0]].tolist() == y
        assert len(classes) == 2


def test_positive_and_negative_zero_are_one_class():
    assert encode_class_targets([0.0, -0.0, 1.0]).codes[:, 0].tolist() == [0, 0, 1]


def test_large_integer_labels_in_a_list_stay_distinct():
    y = [-1, 2**63, 2**63 + 1]
    assert encode_class_targets(y).classes[0].tolist() == y


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1.0, np.nan], "missing label in row 1"),
        (["a", np.nan], "missing label in row 1"),
        (["a", None], "missing label in row 1"),
        (pd.Series(["a", pd.NA], dtype="string"), "missing label in row 1"),
        (pl.Series(["a", None]), "missing label in row 1"),
        (pl.Series([1, None]), "missing label in row 1"),
        (np.array(["2020", "NaT"], "M8[D]"), "missing label in row 1"),
        ([1.0, np.inf], "infinity in row 1"),
        ([1.0, 1.5], "continuous"),
        (["1", 1], "mixes labels of types int, str"),
        (np.zeros((2, 2, 2)), "shape"),
        (None, "y is None"),
    ],
)
def test_invalid_labels_raise(y, message):
    with pytest.raises(ValueError, match=message):
        encode_class_targets(y)


@pytest.mark.parametrize(
    ("y", "message"),
    [([1, np.nan], "NaN in row 1"), ([[1, 2], [3, np.inf]], "infinity in row 1"), (["a"], "number"), ([1j], "Complex")],
)
def test_invalid_regression_targets_raise(y, message):
    with pytest.raises(ValueError, match=message):
        encode_regression_targets(y)


@pytest.mark.parametrize("encode_targets", [encode_class_targets, encode_regression_targets])
@pytest.mark.parametrize("dtype", [int, float])
def test_masked_target_raises_as_missing(encode_targets, dtype):
    with pytest.raises(ValueError, match=r"NaN.* in row 1"):
        encode_targets(np.ma.array([1, 2, 3], dtype, mask=[0, 1, 0]))


@pytest.mark.parametrize(
    ("y", "error_type", "message"),
    [
        ("species", ValueError, "not the name 'species'"),
        ([[1, 2], [3]], ValueError, "rows of y"),
        (pd.Series([[1, 2], [3]]), TypeError, "one value"),
    ],
)
def test_y_without_one_label_per_row_raises(y, error_type, message):
    with pytest.raises(error_type, match=message):
        encode_class_targets(y)


def test_labels_encoded_in_parallel_ranges_match_unique(monkeypatch):
    monkeypatch.setattr("knn_fast._utils.threads.MIN_RANGE_BYTES", 256)
    y = np.sort(np.random.default_rng(0).integers(40, size=(500, 2)), axis=0)[::-1].astype(np.float64)
    targets = encode_class_targets(y, n_jobs=3)
    for output in range(2):
        expected_classes, expected_codes = np.unique(y[:, output], return_inverse=True)
        np.testing.assert_array_equal(targets.classes[output], expected_classes)
        np.testing.assert_array_equal(targets.codes[:, output], expected_codes)
    y[[300, 450], 0] = np.nan
    with pytest.raises(ValueError, match="in row 300"):
        encode_class_targets(y, n_jobs=3)
