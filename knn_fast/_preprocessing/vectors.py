"""Columns whose cells are vectors of one length, such as embeddings. Each coordinate becomes a matrix column."""

import re
from collections.abc import Sequence, Sized
from itertools import compress
from typing import cast

import numpy as np

from knn_fast._preprocessing.column_data import (
    VALUE_TYPE_NAMES,
    ColumnData,
    is_missing_value,
    is_vector_type,
    read_scalar_objects,
)
from knn_fast._typing import Array, BoolArray

DASK_TEXT_ADVICE = "Dask converts vectors to text unless its dataframe.convert-string option is False."

_TEXT_SAMPLE_SIZE = 20
# The notations of JSON, Python, NumPy and PostgreSQL. NumPy abbreviates a long array with "...".
_VECTOR_NOTATION = r"np\.\w+|array|tensor|dtype=[\w.]+|\.\.\.|[][(){},;|\s]"
_COORDINATE = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan"
_BRACKETED = r"(?s)\w*\(.*\)|\[.*\]|\{.*\}"
# Shorter lists of integers are more likely ranges such as "[0, 5]", or telephone numbers.
_MIN_BRACKETED_INTEGER_COUNT = 3
_MIN_BARE_INTEGER_COUNT = 8
_MIN_BARE_DECIMAL_COUNT = 3


def stack_vectors(column: ColumnData, location: str) -> Array:
    """Return a vector column as a numeric matrix, with NaN in every coordinate of a missing vector."""
    if column.values.ndim == 2:
        return column.values
    try:
        return _stack_cells(column.values.tolist())
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"Cannot read the vectors in {location}: {error}.") from None


def stack_query_vectors(column: ColumnData, length: int, location: str) -> Array:
    """Like `stack_vectors`, for a column that held vectors of `length` numbers in training."""
    if column.value_type != "vector":
        if column.value_counts.any():  # the dtype of a column of missing values is arbitrary
            type_name = VALUE_TYPE_NAMES[column.value_type]
            advice = f" {DASK_TEXT_ADVICE}" if column.value_type == "text" else ""
            raise ValueError(f"In training {location} held vectors, but here it holds {type_name}.{advice}")
        return np.full((len(column.values), length), np.nan, np.float32)
    vectors = stack_vectors(column, location)
    if vectors.shape[1] != length:
        raise ValueError(
            f"In training the vectors in {location} had length {length}, but here they have length {vectors.shape[1]}."
        )
    return vectors


def validate_no_missing_vectors(vectors: Array, location: str) -> None:
    """Under "nan_euclidean", a missing vector of length n would multiply a squared distance by up to n + 1."""
    is_missing = np.isnan(vectors).all(axis=1)
    if is_missing.any():
        raise ValueError(
            f"metric='nan_euclidean' does not support the missing vector in {location}, row {is_missing.argmax()}, "
            "because it would count each coordinate as a missing column. Use metric='euclidean' with scale='minmax'."
        )


def convert_tuples_to_categories(column: ColumnData) -> ColumnData | None:
    """Return a vector column of tuples with one category for each distinct tuple, or None for any other column."""
    if column.value_type != "vector" or column.values.ndim != 1:
        return None
    cells = column.values.tolist()
    if all(issubclass(cell_type, tuple) or not is_vector_type(cell_type) for cell_type in set(map(type, cells))):
        return read_scalar_objects(cells)
    return None


def validate_vector_lengths(lengths: Array, is_present: BoolArray) -> int:
    """Return the common value of `lengths`, which has an entry for each row that `is_present`."""
    if (lengths != lengths[0]).any():
        row_indices, position = np.flatnonzero(is_present), np.argmax(lengths != lengths[0])
        raise ValueError(
            f"all vectors must have the same length, but row {row_indices[0]} has length {lengths[0]} and row "
            f"{row_indices[position]} has length {lengths[position]}"
        )
    if lengths[0] == 0:
        raise ValueError("every vector is empty")
    return int(lengths[0])


def insert_missing_vectors(vectors: Array, is_present: BoolArray) -> Array:
    """Return a matrix with `vectors` in the rows that `is_present`, and NaN in the others."""
    if len(vectors) == len(is_present):
        return vectors
    matrix = np.full((len(is_present), vectors.shape[1]), np.nan, np.promote_types(vectors.dtype, np.float16))
    matrix[is_present] = vectors
    return matrix


def has_vector_text(values: Sequence[object]) -> bool:
    """Return whether most of the first `values` are vectors written as text, such as "[0.25, -1.5]"."""
    sample = [value for value in values[:_TEXT_SAMPLE_SIZE] if isinstance(value, str) and re.search(r"\d", value)]
    return 2 * sum(map(_is_vector_text, sample)) > len(sample) and 4 * len(sample) >= len(values[:_TEXT_SAMPLE_SIZE])


def _is_vector_text(text: str) -> bool:
    tokens = re.sub(_VECTOR_NOTATION, " ", text).split()
    if len(tokens) < 2 or not all(map(re.compile(_COORDINATE).fullmatch, tokens)):
        return False
    decimal_count = sum("." in token for token in tokens)
    if re.fullmatch(_BRACKETED, text.strip()):
        return decimal_count > 0 or len(tokens) >= _MIN_BRACKETED_INTEGER_COUNT
    return decimal_count >= _MIN_BARE_DECIMAL_COUNT or len(tokens) >= _MIN_BARE_INTEGER_COUNT


def _stack_cells(cells: list[object]) -> Array:
    """Every pass over `cells` is a loop in C."""
    cell_types = list(map(type, cells))
    vector_types = set(filter(is_vector_type, set(cell_types)))
    is_present = np.fromiter(map(vector_types.__contains__, cell_types), bool, len(cells))
    for value in dict.fromkeys(compress(cells, (~is_present).tolist())):
        if not is_missing_value(value):
            raise ValueError(f"it mixes vectors with scalars, such as {value!r}")
    present_cells = cast(list[Sized], list(compress(cells, is_present.tolist())))
    validate_vector_lengths(np.fromiter(map(len, present_cells), np.int64, len(present_cells)), is_present)
    vectors = np.array(present_cells)
    if vectors.ndim != 2 or vectors.dtype.kind not in "biufO":
        raise ValueError("each cell must be a flat sequence of real numbers")
    return insert_missing_vectors(vectors.astype(np.float64) if vectors.dtype.hasobject else vectors, is_present)
