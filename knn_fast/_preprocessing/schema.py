"""The fitted type and categories of one column, and how its values are encoded as numbers."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import cast

import numpy as np
from numpy.typing import NDArray

from knn_fast._preprocessing.column_data import (
    EXACT_INTEGER_LIMIT,
    MISSING_CODE,
    VALUE_TYPE_NAMES,
    CategoryValue,
    ColumnData,
    ValueType,
    has_large_values,
    parse_iso_text,
    read_factorized_column,
)
from knn_fast._typing import Array
lazy from knn_fast._preprocessing.cell_types import validate_cell_types
lazy from knn_fast._preprocessing.numeric_text import Cell, find_first_unparsable_cell, parse_numeric_column
lazy from knn_fast._preprocessing.vectors import convert_tuples_to_categories

UNSEEN_CODE = -1
"""The code of every category that is not in the training data."""


@dataclass(frozen=True)
class ColumnSchema:
    """The type of a training column. The default is a numeric column, which needs no encoding.

    The `location` parameter of the methods identifies the column in error messages.
    """

    value_type: ValueType = "number"
    categories: tuple[CategoryValue, ...] | None = None
    """The categories in the order of their codes, if the column has any."""
    is_ordered: bool = False
    """The codes are ranks, and are compared as numbers."""
    large_integers: tuple[CategoryValue, ...] = ()
    """Under Hamming distance, the integers that could collide in float64. Each is encoded as a distinct surrogate."""
    retired_codes: frozenset[int] = frozenset()
    """The entries of `dictionary` whose last row was removed. Such a value is unseen until it gets a new code."""

    @property
    def dictionary(self) -> tuple[CategoryValue, ...]:
        """The values that have codes: `categories` or `large_integers`."""
        return self.categories or self.large_integers

    @property
    def is_categorical(self) -> bool:
        """Whether values are compared only for equality."""
        return self.categories is not None and not self.is_ordered

    def encode(self, column: ColumnData, location: str) -> Array:
        """Return `column` as a column of the encoded matrix."""
        column = self._coerce_type(column, location)
        if self.categories is None:
            return self._substitute_surrogates(column) if self.large_integers else column.numeric_values
        fitted_codes = self._lookup_fitted_codes(column)
        if self.value_type == "text" and fitted_codes.min(initial=0) == UNSEEN_CODE:
            self._validate_unseen_values(column, fitted_codes, location)
        if self.is_ordered:
            # A value without a rank is treated as missing.
            return column.map_codes(np.where(fitted_codes == UNSEEN_CODE, np.nan, fitted_codes))
        code_dtype = np.min_scalar_type(-len(self.categories) - 1)  # signed, for UNSEEN_CODE
        if column.codes.min(initial=0) != MISSING_CODE:
            lookup_table = fitted_codes.astype(code_dtype)
        else:  # MISSING_CODE selects the appended NaN
            lookup_table = np.append(fitted_codes, np.nan).astype(np.promote_types(code_dtype, np.float32))
        return np.asarray(lookup_table.take(column.codes))

    def count_unseen(self, column: ColumnData, location: str) -> int:
        """Return the number of rows whose category is not in the training data."""
        column = self._coerce_type(column, location)
        return int(column.value_counts[self._lookup_fitted_codes(column) == UNSEEN_CODE].sum())

    def add_values(self, column: ColumnData, location: str) -> ColumnSchema:
        """Return a schema with a new code for each unseen category, or large integer, of new training rows."""
        column = self._coerce_type(column, location)
        is_new = (self._lookup_fitted_codes(column) == UNSEEN_CODE) & (column.value_counts > 0)
        new_values = [column.distinct_values[code] for code in np.flatnonzero(is_new)]
        if self.categories is None:
            new_values = [value for value in new_values if abs(float(value)) >= EXACT_INTEGER_LIMIT]
        if not new_values:
            return self
        if self.is_ordered:
            raise ValueError(
                f"The value {new_values[0]!r} in {location} is not among its ordered categories, so it has no rank. "
                "Fit again, with a dtype that lists it."
            )
        validate_cell_types(new_values, new_values, location)
        value_type = column.value_type if self.categories == () else self.value_type
        schema = self.replace_dictionary((*self.dictionary, *new_values))
        return replace(schema, value_type=value_type, retired_codes=self.retired_codes)

    def replace_dictionary(self, values: tuple[CategoryValue, ...]) -> ColumnSchema:
        """Return a schema in which `values[i]` has code i, and no code is retired."""
        if self.categories is None:
            return replace(self, large_integers=values, retired_codes=frozenset())
        return replace(self, categories=values, retired_codes=frozenset())

    @cached_property
    def code_by_value(self) -> dict[CategoryValue, int]:
        """The index of each value of `dictionary` that is not retired."""
        values = self.dictionary
        if self.retired_codes:
            return {value: code for code, value in enumerate(values) if code not in self.retired_codes}
        return dict(zip(values, range(len(values)), strict=True))

    @cached_property
    def _has_only_strings(self) -> bool:
        return set(map(type, self.categories or ())) == {str}

    def _validate_unseen_values(self, column: ColumnData, fitted_codes: NDArray[np.intp], location: str) -> None:
        """Raise if a value is unseen only because it is a number here and text in training, or the reverse."""
        values = column.distinct_values
        if self._has_only_strings and set(map(type, values)) == {str}:
            return
        unseen_values = [
            values[code] for code in np.flatnonzero(fitted_codes == UNSEEN_CODE) if column.value_counts[code]
        ]
        validate_cell_types(unseen_values, self.categories or (), location)
        validate_cell_types(self.categories or (), unseen_values, location)

    def _lookup_fitted_codes(self, column: ColumnData) -> NDArray[np.intp]:
        """Return this schema's code for each of the column's distinct values."""
        values = column.distinct_values
        return np.fromiter(map(self.code_by_value.get, values, repeat(UNSEEN_CODE)), np.intp, len(values))

    def _substitute_surrogates(self, column: ColumnData) -> Array:
        numbers = column.numeric_values
        if not has_large_values(numbers):
            return numbers
        fitted_codes = self._lookup_fitted_codes(column)
        # Consecutive float64 values just above the limit differ by 2. All unseen values share one negative surrogate.
        surrogates = np.where(fitted_codes == UNSEEN_CODE, -EXACT_INTEGER_LIMIT, EXACT_INTEGER_LIMIT + 2 * fitted_codes)
        is_large = np.abs(numbers, dtype=np.float64) >= EXACT_INTEGER_LIMIT
        return np.where(is_large, column.map_codes(surrogates), numbers)

    def _coerce_type(self, column: ColumnData, location: str) -> ColumnData:
        """Return `column` with this schema's type. A mismatch raises, because every value would count as unseen."""
        if column.value_type == "vector":
            column = self._coerce_vectors(column, location)
        if self.categories is not None or self.large_integers:
            validate_no_infinity(column, location)
        if column.value_type == self.value_type or self.categories == ():
            return column
        if self.value_type == "number" and column.value_type == "text":
            if numeric_column := parse_numeric_column(column):
                return numeric_column
            cell = find_first_unparsable_cell(column) or Cell(0, "")
            raise ValueError(f"In training {location} held numbers, but row {cell.row_index} holds {cell.value!r}.")
        if self.value_type in ("date", "time") and column.value_type == "text" and column.value_counts.any():
            return self._parse_iso_column(column, location)
        if not column.value_counts.any():  # the dtype of a column of missing values is arbitrary
            return ColumnData(self.value_type, np.full(len(column.values), MISSING_CODE), [])
        if self.value_type == "text" and column.value_type == "number" and not self._has_only_strings:
            return column
        fitted_type, actual_type = VALUE_TYPE_NAMES[self.value_type], VALUE_TYPE_NAMES[column.value_type]
        raise ValueError(f"In training {location} held {fitted_type}, but here it holds {actual_type}.")

    def _coerce_vectors(self, column: ColumnData, location: str) -> ColumnData:
        if self.value_type == "text" and (categories := convert_tuples_to_categories(column)):
            return categories
        raise ValueError(
            f"In training {location} held {VALUE_TYPE_NAMES[self.value_type]}, but here it holds lists or arrays. "
            "A dict is one record: pass several rows as a list of dicts, or as a data frame."
        )

    def _parse_iso_column(self, column: ColumnData, location: str) -> ColumnData:
        times = []
        for code, (value, count) in enumerate(zip(column.distinct_values, column.value_counts.tolist(), strict=True)):
            try:
                times.append(parse_iso_text(cast(str, value), self.value_type) if count else None)
            except TypeError, ValueError:
                raise ValueError(
                    f"In training {location} held {VALUE_TYPE_NAMES[self.value_type]}, but row "
                    f"{np.argmax(column.codes == code)} holds {value!r}, which is not in ISO 8601 format."
                ) from None
        return replace(read_factorized_column(column.codes, times), value_type=self.value_type)


NUMERIC_SCHEMA = ColumnSchema()


def validate_no_infinity(column: ColumnData, location: str) -> None:
    """Raise on infinity in a column that is about to be replaced by codes, where the search could not detect it."""
    if column.value_type != "number":
        return
    is_infinite = np.isinf(column.numeric_values)
    if is_infinite.any():
        raise ValueError(f"Input contains infinity in {location}, row {is_infinite.argmax()}.")
