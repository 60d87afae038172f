"""Vector columns: Parquet lists of numbers, or text such as "[0.25, -1.5]"."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from knn_fast.cli.io.cells import CellError, cast_to_text, clean_cells, find_first, try_cast
from knn_fast.cli.messages import quote_text

_ENCLOSING_CHARACTERS = "[](){} \t\r\n"
_SEPARATORS = (";", "|", ",")  # The comma is last, so that a decimal comma is an error and not a separator.
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)$"


def is_vector_type(data_type: pa.DataType) -> bool:
    """Whether `data_type` is a list of integers or floats."""
    types = pa.types
    if not (types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type)):
        return False
    return bool(types.is_integer(data_type.value_type) or types.is_floating(data_type.value_type))


def convert_vectors(cells: pa.Array, length: int | None, null_tokens: Sequence[str]) -> pa.Array:
    """Return `cells` as lists of `length` numbers, or of as many as the first has if `length` is None."""
    vectors = cells if is_vector_type(cells.type) else _parse_vectors(clean_cells(cast_to_text(cells), null_tokens))
    lengths = pc.list_value_length(vectors)
    if lengths.null_count == len(lengths):
        return vectors
    length = length or lengths.drop_null()[0].as_py()
    if (row_index := find_first(pc.not_equal(lengths, length))) is not None:
        raise CellError(row_index, f"is a vector of length {lengths[row_index]}, but the column's length is {length}.")
    coordinates = vectors.flatten()
    if pa.types.is_floating(coordinates.type) and (position := find_first(pc.is_inf(coordinates))) is not None:
        raise CellError(_get_row_index(vectors, position), "has a coordinate that is not finite.")
    return vectors


def _parse_vectors(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, _ENCLOSING_CHARACTERS)
    separator = next((text for text in _SEPARATORS if pc.match_substring(cells, text).true_count), None)
    token_lists = pc.ascii_split_whitespace(cells) if separator is None else pc.split_pattern(cells, separator)
    tokens = pc.ascii_trim_whitespace(token_lists.flatten())
    coordinates = try_cast(tokens, pa.float64())
    if coordinates is None:
        position = find_first(pc.invert(pc.match_substring_regex(tokens, _NUMBER))) or 0
        token = tokens[position].as_py()
        problem = "is an abbreviated vector." if token == "..." else f"has the non-number {quote_text(token)}."
        raise CellError(_get_row_index(token_lists, position), problem)
    return pa.ListArray.from_arrays(token_lists.offsets, coordinates, mask=token_lists.is_null())


def _get_row_index(lists: pa.Array, position: int) -> int:
    """Return the row that has the element at `position` of ``lists.flatten()``."""
    return int(pc.list_parent_indices(lists)[position].as_py())
