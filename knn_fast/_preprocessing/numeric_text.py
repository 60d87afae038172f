"""Detection and parsing of numbers in text columns."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from knn_fast._preprocessing.column_data import (
    EXACT_INTEGER_LIMIT,
    MISSING_CODE,
    CategoryValue,
    ColumnData,
    read_factorized_column,
)

NUMBER_PATTERN = "\\s*[-+(\u2212]?[$€£¥]?\\s?-?[.,]?\\d[\\d.,' \u00a0\u202f]*([eE][-+]?\\d+)?\\s?[-%$€£¥)]?\\s*"
"""A number in any common format: either decimal separator, digit grouping, and a currency or percent sign."""

NULL_TOKENS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "?")
"""Strings that conventionally denote a missing value."""

# These strings are ignored in deciding whether a column is mostly numbers, however many rows have them.
_PLACEHOLDERS = frozenset([*NULL_TOKENS, "", " ", "-", "--", ".", "na"])


class Cell(NamedTuple):
    row_index: int
    value: CategoryValue


def count_number_like_cells(column: ColumnData) -> int:
    """Return the number of cells of a text column that are numbers or match `NUMBER_PATTERN`."""
    match_number = re.compile(NUMBER_PATTERN).fullmatch
    codes = [
        code for code, value in enumerate(column.distinct_values) if not isinstance(value, str) or match_number(value)
    ]
    return int(column.value_counts[codes].sum()) if codes else 0


def count_non_missing_cells(column: ColumnData) -> int:
    """Return the number of cells of a text column that are neither missing nor a placeholder for a missing value."""
    values = column.distinct_values
    placeholder_codes = [values.index(placeholder) for placeholder in _PLACEHOLDERS.intersection(values)]
    placeholder_count = column.value_counts[placeholder_codes].sum() if placeholder_codes else 0
    return int(np.count_nonzero(column.codes != MISSING_CODE) - placeholder_count)


def find_first_unparsable_cell(column: ColumnData) -> Cell | None:
    """Return the first cell that cannot be parsed as a number."""
    return find_first_cell(column, lambda value: _parse_number(value) is None)


def find_first_cell(column: ColumnData, predicate: Callable[[CategoryValue], bool]) -> Cell | None:
    """Return the first cell whose value is not missing and satisfies `predicate`."""
    codes, values = column.codes, column.distinct_values
    # Row 0 usually matches, which avoids testing every distinct value.
    if len(codes) and codes[0] != MISSING_CODE and predicate(values[codes[0]]):
        return Cell(0, values[codes[0]])
    is_match_by_code = np.array([*map(predicate, values), False])  # MISSING_CODE selects the last entry
    matching_rows = np.flatnonzero(is_match_by_code.take(codes))
    if len(matching_rows) == 0:
        return None
    row_index = int(matching_rows[0])
    return Cell(row_index, values[codes[row_index]])


def parse_numeric_column(column: ColumnData) -> ColumnData | None:
    """Return a text column as numbers, or None if any cell is neither a number nor blank."""
    numbers = []
    for value, count in zip(column.distinct_values, column.value_counts.tolist(), strict=True):
        number = _parse_number(value) if count else np.nan
        if number is None:
            return None
        numbers.append(number)
    return read_factorized_column(column.codes, numbers or [np.nan])


def _parse_number(value: CategoryValue) -> CategoryValue | None:
    if not isinstance(value, str):
        return value
    try:
        number = float(value.strip() or "nan")
    except ValueError:
        return None
    if EXACT_INTEGER_LIMIT <= abs(number) < np.inf:
        with suppress(ValueError):
            return int(value)
    return None if "_" in value else number  # float() accepts "1_000"
