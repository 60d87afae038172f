"""Mergeable statistics of training rows. The merged profiles of shards are bit-identical to the profile of all rows.

A profile holds what fitting an encoder needs: each column's type, categories, range and moments. A shard or partition
is a range of rows that Dask profiles separately. A column needs encoding unless it can be used as float64 unchanged.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from knn_fast._preprocessing.cell_types import validate_cell_types
from knn_fast._preprocessing.column_data import (
    EXACT_INTEGER_LIMIT,
    MISSING_CODE,
    VALUE_TYPE_NAMES,
    CategoryValue,
    ColumnData,
    ValueType,
    has_large_values,
)
from knn_fast._preprocessing.date_text import select_date_text
from knn_fast._preprocessing.distributions import needs_moments
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._preprocessing.numeric_text import (
    count_non_missing_cells,
    count_number_like_cells,
    find_first_cell,
    find_first_unparsable_cell,
    parse_numeric_column,
)
from knn_fast._preprocessing.scaling import describe_column
from knn_fast._preprocessing.schema import ColumnSchema, validate_no_infinity
from knn_fast._preprocessing.statistics import ColumnStatistics, compute_column_statistics, compute_matrix_statistics
from knn_fast._preprocessing.table import InputTable, get_numeric_matrix
from knn_fast._typing import Array, Float64Array, Int64Array

_NO_VALUES = np.empty(0)


class ExampleCell(NamedTuple):
    """The cell to report if a text column is mostly numbers. `min` selects an unparsable cell, then the first."""

    is_parsable: bool
    row_index: int
    value: CategoryValue


class ColumnProfile(NamedTuple):
    """The values of one column that needs encoding."""

    value_type: ValueType
    categories: frozenset[CategoryValue] | None = None
    ordered_categories: tuple[CategoryValue, ...] | None = None
    large_integers: frozenset[CategoryValue] = frozenset()
    """Values that float64 would round. Hamming distance must still compare them exactly."""
    non_missing_count: int = 0
    """The number of cells with a value. Counted only in a text column that is not declared categorical."""
    number_like_count: int = 0
    """How many of those cells look like numbers."""
    example: ExampleCell | None = None
    category_counts: Counter[CategoryValue] | None = None
    """The number of cells that have each of `categories`."""

    def get_category_counts(self, categories: tuple[CategoryValue, ...]) -> Int64Array:
        counts = self.category_counts or Counter()
        return np.array([counts[category] for category in categories], np.int64)

    def build_schema(self) -> ColumnSchema:
        if self.ordered_categories is not None:
            return ColumnSchema(self.value_type, self.ordered_categories, is_ordered=True)
        categories = None if self.categories is None else _sort_values(self.categories)
        return ColumnSchema(self.value_type, categories, large_integers=_sort_values(self.large_integers))

    def describe_type(self) -> str:
        type_name = VALUE_TYPE_NAMES[self.value_type]
        return f"{type_name} as categories" if self.categories else type_name


_NUMERIC_PROFILE = ColumnProfile("number")


@dataclass(frozen=True, slots=True)
class TableProfile:
    """Created by `profile_table`, merged in row order, and consumed by `TableEncoder.from_profile`."""

    metric_name: str
    scale: str | None
    missing: str
    feature_weights: Float64Array | None
    layout: InputLayout
    """Maps the columns of X to matrix columns. An ignored column has none, and a column of vectors has several."""
    row_count: int
    column_profiles: dict[int, ColumnProfile]
    """By column index. Numeric columns that need no encoding have no entry."""
    statistics: ColumnStatistics

    def merge(self, other: TableProfile) -> TableProfile:
        """Return the profile of these rows followed by the rows of `other`."""
        if self.layout.vector_lengths != other.layout.vector_lengths:
            if self.row_count and other.row_count:
                raise ValueError("A vector column must have vectors in every partition, all of the same length.")
            return self if self.row_count else other  # an empty partition cannot show which columns hold vectors
        if self.layout != other.layout:
            raise ValueError("Every partition of the training data must have the same columns, in the same order.")
        column_indices = sorted(self.column_profiles | other.column_profiles)
        return replace(
            self,
            row_count=self.row_count + other.row_count,
            column_profiles={index: self._merge_column(other, index) for index in column_indices},
            statistics=self.statistics.merge(other.statistics),
        )

    def build_schemas(self) -> dict[int, ColumnSchema]:
        """Return the schema of each profiled column. Raise if text is mostly dates or numbers, or has 1 and "1"."""
        for column_index, profile in self.column_profiles.items():
            categories = profile.categories or profile.ordered_categories
            if categories and profile.value_type == "text":
                validate_cell_types(categories, categories, describe_column(column_index, self.layout.column_labels))
            if profile.example:
                _validate_not_date_text(profile, describe_column(column_index, self.layout.column_labels))
            if profile.example and 2 * profile.number_like_count > profile.non_missing_count:
                raise ValueError(
                    f"The text in {describe_column(column_index, self.layout.column_labels)} is mostly numbers: "
                    f"row {profile.example.row_index} holds {profile.example.value!r}. Convert the column to numbers, "
                    "or list it in categorical_features if its values are categories."
                )
        return {column_index: profile.build_schema() for column_index, profile in self.column_profiles.items()}

    def _is_all_missing(self, column_index: int) -> bool:
        profile = self.column_profiles.get(column_index, _NUMERIC_PROFILE)
        if profile.categories or profile.ordered_categories:
            return False
        return bool(np.isnan(self.statistics.minimum[column_index]))

    def _merge_column(self, other: TableProfile, column_index: int) -> ColumnProfile:
        first = self.column_profiles.get(column_index, _NUMERIC_PROFILE)
        second = other.column_profiles.get(column_index, _NUMERIC_PROFILE)
        if second.example:
            example = second.example._replace(row_index=self.row_count + second.example.row_index)
            second = second._replace(example=example)
        # File readers infer an arbitrary dtype for a column of missing values, so its type must not cause a conflict.
        is_first_missing = self._is_all_missing(column_index)
        is_second_missing = other._is_all_missing(column_index)
        if is_first_missing and is_second_missing:
            return self.column_profiles.get(column_index, second)
        if is_first_missing:
            return second
        if is_second_missing:
            return first
        return _merge_column_profiles(first, second, describe_column(column_index, self.layout.column_labels))


def compute_table_profile(
    table: InputTable,
    layout: InputLayout,
    metric_name: str,
    scale: str | None,
    missing: str,
    categorical_indices: frozenset[int],
    feature_weights: Float64Array | None,
) -> TableProfile:
    """Return the profile of `table`. The other arguments must already be validated."""
    is_hamming = metric_name == "hamming"
    with_moments = needs_moments(scale, missing, metric_name, table.matrix)
    column_profiles = {}
    matrix = get_numeric_matrix(table, metric_name, categorical_indices)
    if matrix is not None:
        statistics = compute_matrix_statistics(matrix, with_moments)
    else:
        numeric_columns = []
        for column_index in range(table.column_count):
            column = table.get_column(column_index)
            is_forced_categorical = column_index in categorical_indices
            if is_hamming and column.value_type != "number":
                is_forced_categorical = True
            column_description = table.describe_column(column_index)
            profile, numeric_values = _profile_column(column, is_forced_categorical, is_hamming, column_description)
            numeric_columns.append(numeric_values)
            if profile is not None:
                column_profiles[column_index] = profile
        statistics = compute_column_statistics(numeric_columns, with_moments)
    return TableProfile(
        metric_name, scale, missing, feature_weights, layout, table.row_count, column_profiles, statistics
    )


def _profile_column(
    column: ColumnData, is_forced_categorical: bool, is_hamming: bool, column_description: str
) -> tuple[ColumnProfile | None, Array]:
    """Return the column's profile, or None if it needs no encoding, and the values to which its scaling is fitted."""
    if column.is_from_string_array and not is_forced_categorical:  # NumPy converts a mixed list's numbers to text.
        column = parse_numeric_column(column) or column
    if column.is_ordered and not is_forced_categorical:
        ranks = column.values[column.values != MISSING_CODE]
        return ColumnProfile(column.value_type, ordered_categories=tuple(column.distinct_values)), ranks
    if is_forced_categorical or column.has_categorical_dtype:
        validate_no_infinity(column, column_description)
        counts = _count_categories(column)
        return ColumnProfile(column.value_type, frozenset(counts), category_counts=counts), _NO_VALUES
    if column.value_type == "text":
        counts = _count_categories(column)
        profile = ColumnProfile(
            "text",
            frozenset(counts),
            category_counts=counts,
            non_missing_count=count_non_missing_cells(column),
            number_like_count=count_number_like_cells(column),
            example=_find_example(column),
        )
        return profile, _NO_VALUES
    if column.value_type != "number":
        return ColumnProfile(column.value_type), column.numeric_values
    if is_hamming and has_large_values(column.numeric_values):
        validate_no_infinity(column, column_description)
        large_integers = [value for value in column.distinct_values if abs(float(value)) >= EXACT_INTEGER_LIMIT]
        return ColumnProfile("number", large_integers=frozenset(large_integers)), column.numeric_values
    return None, column.numeric_values


def _validate_not_date_text(profile: ColumnProfile, column_description: str) -> None:
    """As categories, two dates would be equally far apart whatever the time between them."""
    counts = profile.category_counts or Counter()
    dates = select_date_text(counts)
    if dates and 2 * sum(counts[date] for date in dates) > profile.non_missing_count:
        raise ValueError(
            f"The text in {column_description} is mostly dates, such as {min(dates)!r}. Convert the column to dates, "
            "as pandas.to_datetime does, or list it in categorical_features if its values are categories."
        )


def _merge_column_profiles(first: ColumnProfile, second: ColumnProfile, column_description: str) -> ColumnProfile:
    if first.ordered_categories != second.ordered_categories:
        raise ValueError(f"The order of the categories of {column_description} differs between partitions of the data.")
    value_type = first.value_type
    if first.categories and second.categories and {first.value_type, second.value_type} == {"number", "text"}:
        value_type = "text"
    elif first.value_type != second.value_type or (first.categories is None) != (second.categories is None):
        raise ValueError(
            f"In one partition of the data {column_description} holds {first.describe_type()}, "
            f"and in another {second.describe_type()}."
        )
    categories = category_counts = None
    if first.categories is not None and second.categories is not None:
        categories = first.categories | second.categories
        category_counts = Counter(first.category_counts)
        category_counts.update(second.category_counts)
    examples = [profile.example for profile in (first, second) if profile.example]
    return ColumnProfile(
        value_type,
        categories,
        first.ordered_categories,
        first.large_integers | second.large_integers,
        first.non_missing_count + second.non_missing_count,
        first.number_like_count + second.number_like_count,
        min(examples, default=None),
        category_counts,
    )


def _count_categories(column: ColumnData) -> Counter[CategoryValue]:
    """Return the number of cells that have each value. The unused categories of a categorical dtype are left out."""
    counts: dict[CategoryValue, int] = {}
    for value, count in zip(column.distinct_values, column.value_counts.tolist(), strict=True):
        if count:
            counts[value] = counts.get(value, 0) + count
    return Counter(counts)


def _find_example(column: ColumnData) -> ExampleCell | None:
    if cell := find_first_unparsable_cell(column):
        return ExampleCell(is_parsable=False, row_index=cell.row_index, value=cell.value)
    if cell := find_first_cell(column, lambda value: isinstance(value, str)):
        return ExampleCell(is_parsable=True, row_index=cell.row_index, value=cell.value)
    return None


def _sort_values(values: frozenset[CategoryValue]) -> tuple[CategoryValue, ...]:
    """Sort numbers before strings, so that codes depend on neither the source library nor the row order."""
    strings = [value for value in values if isinstance(value, str)]
    return (*sorted(values.difference(strings)), *sorted(strings))
