"""Keeps an encoder's dictionaries (categories, and large integers) equal to the values of a changing set of rows.

A code never changes in memory, because indexed rows hold it. A new value gets the next code, and the code of a value
that no row has any more is retired. Only `drop_retired_codes` renumbers them.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from knn_fast._preprocessing.column_data import EXACT_INTEGER_LIMIT, has_large_values
from knn_fast._preprocessing.distributions import ColumnDistributions
from knn_fast._preprocessing.encoder import TableEncoder
from knn_fast._preprocessing.schema import NUMERIC_SCHEMA, UNSEEN_CODE, ColumnSchema
from knn_fast._typing import Array, BoolArray, Float64Array, Int64Array, Matrix

type CodeCounts = Mapping[int, Int64Array]
"""For each column that has a dictionary, the number of rows with each code."""


def encode_new_rows(encoder: TableEncoder, X: object, estimator_name: str) -> tuple[TableEncoder, Matrix]:
    """Return an encoder whose dictionaries include the values of `X`, and `X` as it encodes it."""
    rows = encoder.encode(X, estimator_name)
    columns = _find_columns_to_extend(encoder, rows) if isinstance(rows, np.ndarray) else set()
    if not columns:
        return encoder, rows
    table = encoder.layout.read_columns(X, encoder.layout.feature_indices, estimator_name)
    schemas, frequencies = dict(encoder.encoded_columns), {}
    distributions = encoder.scaling.distributions
    for position, feature in enumerate(encoder.layout.features):
        column = feature.start
        if column not in columns or feature.vector_length is not None:
            continue
        schema = schemas.get(column, NUMERIC_SCHEMA)
        schemas[column] = schema.add_values(table.get_column(position), encoder.scaling.describe_column(column))
        if distributions is not None and schema.is_categorical:  # no fitted row had the new categories
            added_count = len(schemas[column].dictionary) - len(schema.dictionary)
            frequencies[column] = np.append(distributions.get_frequencies(column), np.zeros(added_count))
    encoder = _replace_dictionaries(encoder, schemas, frequencies)
    return encoder, encoder.encode(X, estimator_name)


def has_dictionaries(encoder: TableEncoder) -> bool:
    return bool(_get_dictionary_schemas(encoder))


def add_code_counts(counts: CodeCounts, encoder: TableEncoder, rows: Matrix, sign: int = 1) -> CodeCounts:
    """Return `counts` plus `sign` times the counts of the encoded `rows`."""
    totals = {}
    for column, schema in _get_dictionary_schemas(encoder).items():
        values = _read_column(rows, column)
        _, codes = _extract_codes(schema, values)
        totals[column] = sign * np.bincount(codes, minlength=len(schema.dictionary))
        if column in counts:
            totals[column][: len(counts[column])] += counts[column]
    return totals


def retire_unused_codes(encoder: TableEncoder, counts: CodeCounts) -> TableEncoder:
    """Return an encoder to which the values that no row has are unseen."""
    changed_schemas = {}
    for column, column_counts in counts.items():
        schema = encoder.encoded_columns[column]
        unused_codes = np.flatnonzero(column_counts == 0)
        if len(unused_codes) != len(schema.retired_codes):
            changed_schemas[column] = replace(schema, retired_codes=frozenset(unused_codes.tolist()))
    if not changed_schemas:
        return encoder
    return replace(encoder, encoded_columns={**encoder.encoded_columns, **changed_schemas})


def drop_retired_codes(encoder: TableEncoder, rows: Matrix) -> TableEncoder:
    """Return an encoder without the retired values, and renumber the codes in `rows`, in place."""
    schemas, frequencies = dict(encoder.encoded_columns), {}
    distributions = encoder.scaling.distributions
    for column, schema in encoder.encoded_columns.items():
        if not schema.retired_codes:
            continue
        is_kept = np.ones(len(schema.dictionary), bool)
        is_kept[list(schema.retired_codes)] = False
        if isinstance(rows, np.ndarray):
            has_code, codes = _extract_codes(schema, rows[:, column])
            new_codes = (np.cumsum(is_kept) - 1)[codes]
            rows[has_code, column] = new_codes if schema.is_categorical else EXACT_INTEGER_LIMIT + 2 * new_codes
        schemas[column] = schema.replace_dictionary(tuple(schema.code_by_value))
        if distributions is not None and schema.is_categorical:
            frequencies[column] = distributions.get_frequencies(column)[is_kept]
    return _replace_dictionaries(encoder, schemas, frequencies)


def _get_dictionary_schemas(encoder: TableEncoder) -> dict[int, ColumnSchema]:
    """An ordered column is not among them: its categories are declared by its dtype, and define its distances."""
    schemas = encoder.encoded_columns
    return {column: schema for column, schema in schemas.items() if schema.is_categorical or schema.large_integers}


def _find_columns_to_extend(encoder: TableEncoder, rows: Array) -> set[int]:
    """Return the columns of the encoded `rows` that may have a value that is not in their dictionary."""
    columns = set()
    for column, schema in encoder.encoded_columns.items():
        values = rows[:, column]
        if schema.categories is not None and (np.isnan(values) if schema.is_ordered else values == UNSEEN_CODE).any():
            columns.add(column)
    if encoder.metric_name == "hamming" and has_large_values(rows):
        columns.update(column for column in range(encoder.column_count) if has_large_values(rows[:, column]))
    return columns


def _read_column(rows: Matrix, column: int) -> Array:
    return rows[:, column] if isinstance(rows, np.ndarray) else np.asarray(rows[:, [column]].toarray()[:, 0])


def _extract_codes(schema: ColumnSchema, values: Array) -> tuple[BoolArray, Int64Array]:
    """Return which of a column's encoded `values` stand for a code, and those codes."""
    if schema.is_categorical:
        has_code = values >= 0
        return has_code, values[has_code].astype(np.int64)
    has_code = values.astype(np.float64) >= EXACT_INTEGER_LIMIT
    return has_code, (values[has_code].astype(np.int64) - EXACT_INTEGER_LIMIT) // 2


def _replace_dictionaries(
    encoder: TableEncoder, schemas: Mapping[int, ColumnSchema], frequencies: Mapping[int, Float64Array]
) -> TableEncoder:
    scaling = encoder.scaling
    if scaling.distributions is not None and frequencies:
        scaling = scaling._replace(distributions=_replace_frequencies(scaling.distributions, frequencies))
    return replace(encoder, encoded_columns=schemas, scaling=scaling)


def _replace_frequencies(
    distributions: ColumnDistributions, frequencies: Mapping[int, Float64Array]
) -> ColumnDistributions:
    parts = [
        frequencies.get(column, distributions.get_frequencies(column)) for column in range(len(distributions.mean))
    ]
    offsets = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    return distributions._replace(
        category_offsets=offsets,
        category_frequencies=np.concatenate(parts),
        fitted_mismatch_probabilities=distributions.compute_mismatch_probabilities(),
    )
