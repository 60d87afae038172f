"""Queries as records: dicts from column name to value, as a web service receives them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from knn_fast._preprocessing.column_data import (
    EXACT_INTEGER_LIMIT,
    CategoryValue,
    convert_scalar,
    convert_to_seconds,
    is_missing_value,
    is_vector_type,
    parse_iso_text,
)
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._preprocessing.schema import NUMERIC_SCHEMA, UNSEEN_CODE, ColumnSchema
from knn_fast._typing import Float64Array

type Record = Mapping[str, Any]


class _Field(NamedTuple):
    name: str
    schema: ColumnSchema
    code_by_value: Mapping[CategoryValue, int]
    vector_length: int | None


class RecordEncoder:
    """Encodes one record with scalar operations, because a column's NumPy calls cost more than a one-row search.

    It raises no error of its own. It declines any unusual value, which the column-wise path then encodes or rejects.
    """

    def __init__(self, layout: InputLayout, encoded_columns: Mapping[int, ColumnSchema]) -> None:
        self._fields = []
        for feature in layout.features:
            schema = encoded_columns.get(feature.start, NUMERIC_SCHEMA)
            name = str(layout.get_input_label(feature.input_index))
            self._fields.append(_Field(name, schema, schema.code_by_value, feature.vector_length))
        self._has_temporal_columns = any(field.schema.value_type not in ("number", "text") for field in self._fields)

    def encode(self, X: object) -> Float64Array | None:
        """Return `X` as a matrix of one row, or None if it is not a single record of ordinary values."""
        row: list[float] = []
        try:
            record = X if type(X) is dict else self._get_single_record(X)
            if record is None:
                return None
            for name, schema, code_by_value, vector_length in self._fields:
                value = record[name]
                if vector_length is not None:
                    row += _encode_vector(value, vector_length)
                elif type(value) is str and value in code_by_value:
                    row.append(code_by_value[value])
                elif schema is NUMERIC_SCHEMA and type(value) in (float, int):
                    row.append(value)
                else:
                    row.append(_encode_scalar(value, schema))
            return np.array([row], np.float64)
        except KeyError, TypeError, ValueError, OverflowError:
            return None

    def _get_single_record(self, X: Any) -> Record | None:
        if type(X) is list:
            return X[0] if len(X) == 1 and type(X[0]) is dict else None
        if _is_data_frame(X, "pandas") and len(X) == 1:
            return _make_record(X.columns.tolist(), X.iloc[0].tolist())
        # polars truncates nanoseconds when it creates Python objects.
        if _is_data_frame(X, "polars") and len(X) == 1 and not self._has_temporal_columns:
            return _make_record(X.columns, X.row(0))
        return None


def _is_data_frame(X: object, library_name: str) -> bool:
    return type(X) is getattr(sys.modules.get(library_name), "DataFrame", None)


def _make_record(names: Sequence[str], values: Sequence[object]) -> Record | None:
    record = dict(zip(names, values, strict=True))
    return record if len(record) == len(names) else None


def _encode_vector(value: object, length: int) -> list[float]:
    vector = np.asarray(value)
    if vector.shape != (length,) or vector.dtype.kind not in "biuf" or isinstance(value, np.ma.MaskedArray):
        raise ValueError("not a plain vector")
    coordinates: list[float] = vector.tolist()
    return coordinates


def _encode_scalar(value: object, schema: ColumnSchema) -> float:
    """Return what `schema.encode` gives for `value`. Raise if that takes a conversion between types, or a check."""
    if is_vector_type(type(value)) or schema.large_integers:
        raise ValueError("not a plain scalar")
    if is_missing_value(value):
        return np.nan
    hash(value)  # an unhashable value is an error, not text
    if isinstance(value, str) and schema.value_type in ("date", "time"):
        value = parse_iso_text(value, schema.value_type)
    value_type, scalar = convert_scalar(value)
    if value_type != schema.value_type:
        raise ValueError("not of the column's type")
    if schema.categories is None:
        return float(scalar) if value_type == "number" else convert_to_seconds(int(scalar))
    if value_type == "number" and abs(float(scalar)) >= EXACT_INTEGER_LIMIT:
        raise ValueError("infinite, or possibly rounded by the data frame")
    # Text beside numbers needs the check for one value in both forms. Categories are sorted with numbers first.
    is_mixed = value_type == "text" and not all(isinstance(category, str) for category in schema.categories[:1])
    if schema.is_ordered or is_mixed:
        return schema.code_by_value[scalar]
    return schema.code_by_value.get(scalar, UNSEEN_CODE)
