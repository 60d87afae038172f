"""The columns that `require_equal`, `require_different` and `require_earlier` name, as exact integer keys.

Training rows and queries are read in the same form. The keys of the training rows are their codes, and
`ConstraintColumn.encode` translates the codes of queries into those keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from knn_fast._preprocessing.column_data import (
    MISSING_CODE,
    VALUE_TYPE_NAMES,
    CategoryValue,
    ColumnData,
    ValueType,
    convert_scalar,
    has_large_values,
    parse_iso_text,
    read_array_column,
)
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._preprocessing.params import resolve_column_indices
from knn_fast._preprocessing.table import InputTable, open_table
from knn_fast._typing import Array, Int32Array

type Relation = Literal["equal", "different", "earlier"]
"""How a neighbor's value must compare with the query's: `==`, `!=` or `<`."""

RELATION_BY_PARAM: dict[str, Relation] = {
    "require_equal": "equal",
    "require_different": "different",
    "require_earlier": "earlier",
}


class Constraint(NamedTuple):
    relation: Relation
    input_index: int
    label: str | int
    """The column's name, or its index if the training table had no names."""

    def describe(self) -> str:
        return f"require_{self.relation} column {self.label!r}"


@dataclass(frozen=True, eq=False)
class ConstraintColumn:
    constraint: Constraint
    value_type: ValueType
    values: Array
    """The distinct values. They ascend in a training column with the relation "earlier", unless `is_ordered`."""
    codes: Int32Array
    """Each row's index in `values`, or `MISSING_CODE`."""
    is_ordered: bool = False
    """`values` are the categories of an ordered dtype, in their declared order."""

    def encode(self, queries: ConstraintColumn) -> Int32Array:
        """Return keys that compare with `codes` as the values of `queries` compare with those of this column."""
        queries = self.parse_text(queries)
        if len(self.values) == 0 or len(queries.values) == 0:
            return np.full(len(queries.codes), MISSING_CODE, np.int32)
        self._validate_comparable(queries)
        is_earlier = self.constraint.relation == "earlier"
        if is_earlier and not self.is_ordered:
            return _map_codes(queries.codes, np.searchsorted(*_promote_exactly(self.values, queries.values)))
        unseen_key = len(self.values)
        code_by_value = self._code_by_value
        keys = _map_codes(queries.codes, [code_by_value.get(value, unseen_key) for value in queries.values.tolist()])
        if is_earlier and (keys == unseen_key).any():
            value = queries.values[queries.codes[(keys == unseen_key).argmax()]]
            raise ValueError(f"The query value {value!r} is not among the categories of {self.constraint.describe()}.")
        return keys

    def parse_text(self, other: ConstraintColumn) -> ConstraintColumn:
        """Return `other`, with its text converted to the type of this column if all of it can be."""
        if other.value_type != "text" or len(self.values) == 0:
            return other
        if self.value_type in ("date", "time"):
            return _parse_times(other, self.value_type)
        return _parse_integers(other) if self.value_type == "number" else other

    def take(self, row_indices: Array) -> ConstraintColumn:
        """Return the column of the given rows, without the values that none of them has."""
        codes = self.codes[row_indices]
        if self.is_ordered:
            return replace(self, codes=codes)
        is_used = np.bincount(codes + 1, minlength=len(self.values) + 1)[1:] > 0
        return replace(self, values=self.values[is_used], codes=_map_codes(codes, np.cumsum(is_used) - 1))

    @cached_property
    def _code_by_value(self) -> dict[CategoryValue, int]:
        return {value: code for code, value in enumerate(self.values.tolist())}

    @cached_property
    def _has_only_strings(self) -> bool:
        return all(isinstance(value, str) for value in self.values)

    def _validate_comparable(self, other: ConstraintColumn) -> None:
        """A text column may hold numbers too, and some of its rows then form a column of numbers."""
        if self.value_type == other.value_type:
            return
        text_column = self if self.value_type == "text" else other
        if {self.value_type, other.value_type} != {"text", "number"} or text_column._has_only_strings:
            raise ValueError(
                f"The {self.constraint.describe()} holds {VALUE_TYPE_NAMES[self.value_type]} in the training data, "
                f"which cannot be compared with {VALUE_TYPE_NAMES[other.value_type]}."
            )


type ConstraintColumns = tuple[ConstraintColumn, ...]


def list_constraint_features(params: Mapping[str, object]) -> dict[str, object]:
    """Map each constraint parameter that is set in `params` to its list of names or indices."""
    return {
        name: [selection] if isinstance(selection, str) or not np.iterable(selection) else selection
        for name in RELATION_BY_PARAM
        if (selection := params.get(name)) is not None
    }


def resolve_constraints(X: object, constraint_features: Mapping[str, object]) -> tuple[Constraint, ...]:
    """Return the constraints that the result of `list_constraint_features` selects among the columns of `X`."""
    if not constraint_features:
        return ()
    source = open_table(X)
    names = source.column_names
    constraints = tuple(
        Constraint(RELATION_BY_PARAM[param_name], index, index if names is None else names[index])
        for param_name, keys in constraint_features.items()
        for index in sorted(resolve_column_indices(keys, source, param_name))
    )
    equal_indices = {constraint.input_index for constraint in constraints if constraint.relation == "equal"}
    for constraint in constraints:
        if constraint.relation != "equal" and constraint.input_index in equal_indices:
            raise ValueError(f"The {constraint.describe()} is in require_equal too, so no row could be a neighbor.")
    return constraints


def read_constraint_columns(
    X: object, layout: InputLayout, constraints: Sequence[Constraint], estimator_name: str = "knn_fast"
) -> ConstraintColumns:
    """Read the columns as they are, which suffices for queries. Training columns also need `sort_constraint_column`."""
    columns = []
    for constraint in constraints:  # one at a time, because a common dtype could round their values
        data = _get_only_column(layout.read_columns(X, [constraint.input_index], estimator_name))
        if data.value_type == "vector":
            raise ValueError(f"The {constraint.describe()} holds vectors, but a constraint supports only scalars.")
        values, codes = _convert_to_array(data.distinct_values), data.codes.astype(np.int32)
        is_ordered = data.is_ordered and constraint.relation == "earlier"
        columns.append(ConstraintColumn(constraint, data.value_type, values, codes, is_ordered))
    return tuple(columns)


def sort_constraint_column(column: ConstraintColumn) -> ConstraintColumn:
    """Renumber the codes of an "earlier" column in the order of its values."""
    if column.constraint.relation != "earlier" or column.is_ordered or len(column.values) == 0:
        return column
    if column.value_type == "text":
        raise ValueError(
            f"The {column.constraint.describe()} holds text, such as {column.values[0]!r}, which has no order. "
            "Convert it to numbers, dates or an ordered categorical dtype."
        )
    values, ranks = np.unique(column.values, return_inverse=True)
    return replace(column, values=values, codes=_map_codes(column.codes, ranks))


def concatenate_constraint_columns(parts: Sequence[ConstraintColumn]) -> ConstraintColumn:
    """Return the training column that has the rows of all `parts`, which belong to one constraint."""
    typed_parts = [part for part in parts if len(part.values)] or parts
    first = next((part for part in typed_parts if part.value_type == "text"), typed_parts[0])
    if first.is_ordered:
        return replace(first, codes=np.concatenate([first.encode(part) for part in parts]))
    for part in typed_parts:
        first._validate_comparable(part)
    if first.constraint.relation == "earlier" and len({part.values.dtype for part in parts}) == 1:
        # Nearly every time may be distinct, so they are merged by the sort, without a Python loop.
        starts = np.cumsum([0, *(len(part.values) for part in parts)])
        codes = [
            _map_codes(part.codes, np.arange(*bounds)) for part, bounds in zip(parts, pairwise(starts), strict=True)
        ]
        values = np.concatenate([part.values for part in parts])
        return sort_constraint_column(replace(first, values=values, codes=np.concatenate(codes)))
    code_by_value: dict[CategoryValue, int] = {}
    part_codes = []
    for part in parts:
        new_codes = [code_by_value.setdefault(value, len(code_by_value)) for value in part.values.tolist()]
        part_codes.append(_map_codes(part.codes, new_codes))
    values = _convert_to_array(list(code_by_value))
    return sort_constraint_column(replace(first, values=values, codes=np.concatenate(part_codes)))


def _parse_integers(column: ConstraintColumn) -> ConstraintColumn:
    """Return a text column as numbers if all its values are integers, since text is how large ones avoid rounding."""
    texts = list(map(str, column.values))
    if not all(text.removeprefix("-").isdecimal() for text in texts):
        return column
    return replace(column, value_type="number", values=_convert_to_array(list(map(int, texts))))


def _parse_times(column: ConstraintColumn, value_type: ValueType) -> ConstraintColumn:
    """Return a text column as dates or times if all its values are ISO 8601. Empty text is a missing value."""
    try:
        times = [parse_iso_text(text, value_type) for text in column.values]
    except TypeError, ValueError:
        return column
    is_present = np.array([time is not None for time in times], bool)
    values = _convert_to_array([convert_scalar(time)[1] for time in times if time is not None])
    codes = _map_codes(column.codes, np.where(is_present, is_present.cumsum() - 1, MISSING_CODE))
    return ConstraintColumn(column.constraint, value_type, values, codes)


def _get_only_column(table: InputTable) -> ColumnData:
    if table.matrix is not None and not isinstance(table.matrix, np.ndarray):
        return read_array_column(table.matrix.toarray()[:, 0])
    return table.get_column(0)


def _convert_to_array(values: list[CategoryValue]) -> Array:
    """Return an int64 or float64 array if that holds `values` exactly, else an object array."""
    value_types = set(map(type, values))
    if value_types <= {int, bool}:
        limits = np.iinfo(np.int64)
        if limits.min <= int(min(values, default=0)) and int(max(values, default=0)) <= limits.max:
            return np.array(values, np.int64)
    elif value_types <= {int, bool, float}:
        floats = np.array(values, np.float64)
        if value_types == {float} or not has_large_values(floats):
            return floats
    return np.fromiter(values, object, len(values))


def _promote_exactly(sorted_values: Array, query_values: Array) -> tuple[Array, Array]:
    """NumPy compares int64 with float64 after rounding, and Python compares them exactly."""
    extremes = sorted_values[[0, -1]]
    if sorted_values.dtype == query_values.dtype or object in (sorted_values.dtype, query_values.dtype):
        return sorted_values, query_values
    if has_large_values(extremes) or has_large_values(query_values):
        return sorted_values.astype(object), query_values.astype(object)
    return sorted_values, query_values


def _map_codes(codes: Int32Array, new_code_by_code: Sequence[int] | Array) -> Int32Array:
    lookup_table = np.append(np.asarray(new_code_by_code, np.int32), np.int32(MISSING_CODE))
    return np.asarray(lookup_table.take(codes))  # MISSING_CODE selects the last entry
