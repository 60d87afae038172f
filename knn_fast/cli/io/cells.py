"""Operations on arrays of cells that several parsers share."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from knn_fast._preprocessing.numeric_text import NULL_TOKENS

CATEGORY_NULL_TOKENS = (*NULL_TOKENS, "\\N")
_NON_CATEGORY_TOKENS = ("none", "nat", "n.a.", "-", "--", "\u2013", "\u2014", ".", "missing", "<na>")
VALUE_NULL_TOKENS = frozenset(token.lower() for token in ("", *CATEGORY_NULL_TOKENS, *_NON_CATEGORY_TOKENS))
"""Null tokens among numbers and dates, in lowercase. Some could be real categories."""

_TRIAL_CAST_ROWS = 1000
_MIN_EXPONENT_FLOAT = 1e10  # Arrow formats floats from here up with an exponent.


class CellError(Exception):
    """A cell that cannot be read. `problem` completes a sentence whose subject is the cell."""

    def __init__(self, row_index: int, problem: str) -> None:
        super().__init__(row_index, problem)
        self.row_index = row_index
        self.problem = problem


def is_text_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(data_type) or pa.types.is_large_string(data_type))


def find_missing(values: pa.Array) -> pa.BooleanArray:
    return pc.is_null(values, nan_is_null=True)


def find_first(mask: pa.BooleanArray) -> int | None:
    """Return the index of the first true value."""
    return int(pc.index(mask, True).as_py()) if mask.true_count else None


def clean_cells(cells: pa.Array, extra_null_tokens: Sequence[str]) -> pa.Array:
    """Trim the cells of a number or date column, and replace its null tokens by null."""
    tokens = [*VALUE_NULL_TOKENS, *(token.strip().lower() for token in extra_null_tokens)]
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(tokens, cells.type)), None, cells)


def try_cast(cells: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Return the cast of `cells`, or None if any cell is invalid."""
    try:
        if len(cells) > _TRIAL_CAST_ROWS:
            cells[:_TRIAL_CAST_ROWS].cast(data_type)  # A cast is slow on invalid cells, and does not stop at one.
        return cells.cast(data_type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        return None


def cast_to_text(values: pa.Array) -> pa.Array:
    """Return values of any type as they are written in a CSV file."""
    data_type = values.type
    if is_text_type(data_type):
        return values
    if pa.types.is_dictionary(data_type):
        return cast_to_text(values.dictionary).take(values.indices)
    has_text_cast = not (pa.types.is_duration(data_type) or isinstance(data_type, pa.BaseExtensionType))
    text = try_cast(values, pa.string()) if has_text_cast else None
    if text is None:
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.string())
    if pa.types.is_timestamp(data_type) or pa.types.is_time(data_type):
        return pc.replace_substring_regex(text, r"\.0+(Z|[-+]\d+)?$", r"\1")
    if pa.types.is_floating(data_type):
        # With "1.0" in place of "1", a reader infers the same type whatever the values are.
        values = values.cast(pa.float64())
        is_integral = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), _MIN_EXPONENT_FLOAT))
        if is_integral.true_count:
            return pc.if_else(is_integral, pc.binary_join_element_wise(text, ".0", ""), text)
    return text
