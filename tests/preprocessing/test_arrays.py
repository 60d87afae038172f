"""Encoding of arrays, lists and sparse matrices, and errors for invalid input and parameters."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from knn_fast._preprocessing import ColumnScaling, fit_encoder


def fit_table(X, metric_name="euclidean", **params):
    return fit_encoder(X, metric_name=metric_name, **params)


def encode_table(X, metric_name="euclidean"):
    _, matrix = fit_table(X, metric_name)
    return matrix


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("metric_name", ["euclidean", "hamming", "nan_euclidean", "precomputed", "callable"])
def test_numeric_array_is_returned_unchanged(dtype, metric_name):
    X = np.eye(6, dtype=dtype)[::2, ::2]
    encoder, matrix = fit_table(X, metric_name)
    assert matrix is X
    assert encoder.encode(X) is X
    assert encoder.scaling == ColumnScaling()


def test_dense_input_imports_no_optional_modules():
    code = """import sys
from knn_fast._preprocessing import fit_encoder
encoder, _ = fit_encoder([[1, "a"]], metric_name="euclidean")
encoder.encode([[2, "b"]])
sys.exit(bool({"scipy", "narwhals", "pandas"} & set(sys.modules)))"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [">f8", ">i2", np.longdouble, object, str, bytes])
def test_other_dtypes_are_converted_to_native_numbers(dtype):
    encoder, matrix = fit_table(np.array([[1, 20], [3, 4]]).astype(dtype))
    assert matrix.dtype.isnative
    assert matrix.itemsize <= 8
    assert_array_equal(matrix, [[1, 20], [3, 4]])
    assert encoder.scaling == ColumnScaling()


@pytest.mark.parametrize("dtype", [int, float])
def test_masked_values_are_encoded_as_nan(dtype):
    assert_array_equal(encode_table(np.ma.array([[1, 2]], dtype, mask=[[0, 1]])), [[1, np.nan]])


def test_string_array_may_have_numeric_and_text_columns():
    encoder, matrix = fit_table(np.array([[1.5, "red"], [np.nan, "blue"]]))
    assert_array_equal(matrix, [[1.5, 1], [np.nan, 0]])
    assert_array_equal(encoder.encode([[2, "red"]]), [[2, 1]])


@pytest.mark.parametrize("dtype", ["U1", "U2", "U5", "S1", "S3", object])
def test_hamming_encodes_strings_as_categories(dtype):
    X = np.random.default_rng(0).choice(list("01ACG"), (40, 6)).astype(dtype)
    encoder, matrix = fit_table(X, "hamming", scale="standard")
    assert_array_equal(matrix[:, None] == matrix, X[:, None] == X)
    assert encoder.scaling.factor is None
    assert_array_equal(encoder.encode(X.astype(str).tolist()), matrix)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_hamming_keeps_large_integers_distinct(dtype):
    X = np.iinfo(dtype).max - np.array([[0], [1], [0], [2]], dtype)
    matrix = encode_table(X, "hamming").astype(float)
    assert_array_equal(matrix == matrix.T, X == X.T)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_sparse_input_is_converted_to_csr(sparse_format):
    X = sp.random_array((9, 7), density=0.4, rng=0)
    matrix = encode_table(X.asformat(sparse_format))
    assert matrix.format == "csr"
    assert_array_equal(matrix.toarray(), X.toarray())


def test_sparse_input_is_canonicalized_without_modifying_the_original():
    X = sp.csr_array(([1.0, 2.0, 3.0, 0.0], [2, 0, 2, 1], [0, 3, 4]), shape=(2, 3))
    matrix = encode_table(X)
    assert matrix.indices.tolist() == [0, 2, 1]
    assert matrix.data.tolist() == [2, 4, 0]
    assert X.indices.tolist() == [2, 0, 2, 1]
    assert np.shares_memory(encode_table(matrix).data, matrix.data)
    X.indices[0] = 99
    with pytest.raises(ValueError, match="ind"):
        fit_table(X)


def test_sparse_input_with_categorical_features_raises():
    with pytest.raises(ValueError, match="Sparse input supports only numeric columns"):
        fit_table(sp.eye_array(2), categorical_features=[1])


@pytest.mark.parametrize(
    ("X", "error_type", "message"),
    [
        (np.ones((2, 2), complex), ValueError, "Complex data not supported"),
        (np.array([[1j, "a"]], object), ValueError, "Complex data not supported"),
        (sp.eye_array(2, dtype=complex), ValueError, "Complex data not supported"),
        (np.ones(3), ValueError, "Reshape your data"),
        (None, ValueError, "Expected 2D array"),
        (np.ones((2, 2, 2)), ValueError, "dim 3"),
        (np.ones((12, 0)), ValueError, r"0 feature\(s\) \(shape=\(12, 0\)\) while a minimum of 1 is required."),
        ([[1, 2], [3]], ValueError, "same length"),
        (np.array([[1, {}]], object), TypeError, "column 1.*argument must be .* string.* number"),
        ([[np.datetime64("2020-01-01")], [None], ["soon"]], ValueError, "column 0.*mixes.*date, text"),
    ],
)
def test_invalid_input_raises(X, error_type, message):
    with pytest.raises(error_type, match=message):
        fit_table(X)


def test_wrong_column_count_raises():
    encoder, _ = fit_table(np.eye(3))
    with pytest.raises(ValueError, match="X has 1 features, but Model is expecting 3 features as input"):
        encoder.encode(np.ones((2, 1)), "Model")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"scale": "zscore"}, "scale must be"),
        ({"scale": "minmax", "metric_name": "precomputed"}, "holds distances"),
        ({"categorical_features": "a"}, "list of names"),
        ({"categorical_features": ["a"]}, "no column names"),
        ({"categorical_features": [2]}, "one of 2 columns"),
        ({"categorical_features": [True]}, "mask of 1"),
        ({"feature_weights": [1]}, "has 2 columns"),
        ({"feature_weights": [1, -1]}, "column 1 has -1"),
        ({"feature_weights": {0: np.nan}}, "column 0 has nan"),
        ({"feature_weights": [0, 0]}, "all zero"),
    ],
)
def test_invalid_parameter_raises(params, message):
    with pytest.raises(ValueError, match=message):
        fit_table(np.eye(2), **params)
