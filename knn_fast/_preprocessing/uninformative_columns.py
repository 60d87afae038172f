"""Recognizes identifier and free-text columns.

Neither has a distance that generalizes. An identifier even leaks the target when the rows are sorted by it, so that
cross-validation reports a score that new rows do not reach.
"""

import math
import re
from collections.abc import Container
from typing import Literal

import numpy as np

from knn_fast._preprocessing.column_data import ColumnData
from knn_fast._preprocessing.date_text import select_date_text
from knn_fast._preprocessing.numeric_text import count_non_missing_cells, count_number_like_cells
from knn_fast._preprocessing.table import InputTable

type UninformativeKind = Literal["identifier", "free text"]

_ROW_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)*|__index_level_\d+__|\.\.\.\d+")
_IDENTIFIER_WORDS = frozenset(["id", "uid", "uuid", "guid", "identifier"])
_IDENTIFIER_NAMES = frozenset(["#", "idx", "index", "key", "no", "nr", "row", "rowid", "rownames", "rownumber"])
_SERIAL_NUMBER_NAME = re.compile(
    r"(?i:.*[ _.](no|nr|num|number|key)\.?|.*(#|nummer)|sku|(customer|user|order|product|item|patient|passenger)id)"
    r"|.*[a-z](No|Nr|Num|Number|Key)"
)
"""Names such as "order_no". A measurement can have one too, so they need a stricter test than "id"."""

_MIN_DISTINCT_FRACTION = 0.9
_MIN_SENTENCE_DISTINCT_FRACTION = 0.5
_MIN_SENTENCE_WORD_COUNT = 4
_WORD_COUNT_SAMPLE_SIZE = 100
_PREFIX_LENGTH = 64
# With fewer values than these, a real feature is too likely to pass the test by chance.
_MIN_NAMED_VALUE_COUNT = 3
_MIN_CONSECUTIVE_VALUE_COUNT = 10
_MIN_UNNAMED_VALUE_COUNT = 20
_MAX_COUNTER_SPAN_PER_ROW = 2  # A counter of which half the rows were filtered out.


def find_uninformative_columns(table: InputTable, exempt_indices: Container[int] = ()) -> dict[int, UninformativeKind]:
    """Return the identifier and free-text columns of a dense `table`, by index, except for `exempt_indices`.

    If that is every column, the numeric ones are left out of the result: a counter that is the only feature is a
    position in a sequence. The caller decides what to do if no column remains.
    """
    kinds: dict[int, UninformativeKind] = {}
    for index in range(table.column_count):
        name = _get_name(table, index)
        if index not in exempt_indices and (kind := _classify_column(table.get_column(index), name)) is not None:
            kinds[index] = kind
    if len(kinds) == table.column_count:
        return {index: kind for index, kind in kinds.items() if table.get_column(index).value_type == "text"}
    return kinds


def find_ignorable_columns(table: InputTable, exempt_indices: Container[int]) -> dict[int, UninformativeKind]:
    """Like `find_uninformative_columns`, for a table whose text has not been parsed.

    Text such as "$1,200" or "2024-12-25" is distinct in most rows, but is a feature. The encoder parses or rejects it.
    """
    kinds = find_uninformative_columns(table, exempt_indices)
    return {index: kind for index, kind in kinds.items() if not _is_unparsed_text(table, index)}


def is_row_index_name(name: str) -> bool:
    """Whether `name` is empty, or is what pandas or R calls a saved row index."""
    return _ROW_INDEX_NAME.fullmatch(name) is not None


def is_identifier_name(name: str) -> bool:
    """Whether `name` is like "Id", "customer_id", "PassengerId" or "row"."""
    words = re.findall(r"[a-z]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return not _IDENTIFIER_WORDS.isdisjoint(words) or "".join(words) in _IDENTIFIER_NAMES


def _get_name(table: InputTable, index: int) -> str | None:
    label = None if table.column_names is None else table.column_names[index]
    return label if isinstance(label, str) else None


def _is_unparsed_text(table: InputTable, index: int) -> bool:
    column, name = table.get_column(index), _get_name(table, index)
    if column.value_type != "text" or (name is not None and (is_identifier_name(name) or is_row_index_name(name))):
        return False
    dates = set(select_date_text(column.distinct_values))
    date_count = int(column.value_counts[[value in dates for value in column.distinct_values]].sum())
    return 2 * max(count_number_like_cells(column), date_count) > count_non_missing_cells(column)


def _classify_column(column: ColumnData, name: str | None) -> UninformativeKind | None:
    if name is not None and is_row_index_name(name):
        return "identifier"
    has_identifier_name = name is not None and is_identifier_name(name)
    if column.value_type == "number":
        has_serial_name = name is not None and _SERIAL_NUMBER_NAME.fullmatch(name) is not None
        return "identifier" if _is_numeric_identifier(column, has_identifier_name, has_serial_name) else None
    if column.value_type == "text" and not column.is_ordered:
        return _classify_text(column, has_identifier_name)
    return None


def _is_numeric_identifier(column: ColumnData, has_identifier_name: bool, has_serial_name: bool) -> bool:
    """Whether the values are distinct integers that either have such a name or nearly fill their range."""
    values = column.numeric_values
    if not has_identifier_name and not _are_distinct_integers(values[:_PREFIX_LENGTH].tolist()):
        return False  # decides most columns of a wide matrix without a strided pass over their rows
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    value_count = len(values)
    if value_count < _MIN_NAMED_VALUE_COUNT:
        return False
    span = float(values.max()) - float(values.min()) + 1
    is_consecutive = span == value_count >= _MIN_CONSECUTIVE_VALUE_COUNT
    is_dense = _MIN_UNNAMED_VALUE_COUNT <= value_count <= span <= _MAX_COUNTER_SPAN_PER_ROW * value_count
    is_serial = has_serial_name and value_count >= _MIN_UNNAMED_VALUE_COUNT
    if not (has_identifier_name or is_consecutive or is_dense or is_serial):
        return False
    if values.dtype.kind == "f" and not np.array_equal(values, np.floor(values)):
        return False
    min_distinct_count = _MIN_DISTINCT_FRACTION * value_count if has_identifier_name else value_count
    return len(np.unique(values)) >= min_distinct_count


def _are_distinct_integers(numbers: list[float]) -> bool:
    finite_numbers = list(filter(math.isfinite, numbers))
    return len({number for number in finite_numbers if number % 1 == 0}) == len(finite_numbers)


def _classify_text(column: ColumnData, has_identifier_name: bool) -> UninformativeKind | None:
    value_count = int(column.value_counts.sum())
    if value_count < (_MIN_NAMED_VALUE_COUNT if has_identifier_name else _MIN_UNNAMED_VALUE_COUNT):
        return None
    used_codes = np.flatnonzero(column.value_counts)
    distinct_fraction = len(used_codes) / value_count
    word_counts = [len(str(column.distinct_values[code]).split()) for code in used_codes[:_WORD_COUNT_SAMPLE_SIZE]]
    if np.mean(word_counts) >= _MIN_SENTENCE_WORD_COUNT and distinct_fraction > _MIN_SENTENCE_DISTINCT_FRACTION:
        return "free text"
    return "identifier" if distinct_fraction >= _MIN_DISTINCT_FRACTION else None
