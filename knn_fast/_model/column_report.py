"""The result of `describe_columns`: how a fitted model reads and weights each column of its training table."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import narwhals as nw

from knn_fast._model.display import Table, format_html
from knn_fast._model.state import FittedState
from knn_fast._preprocessing import TableEncoder
from knn_fast._preprocessing.layout import ExclusionReason
from knn_fast._preprocessing.schema import NUMERIC_SCHEMA
from knn_fast._preprocessing.statistics import compute_matrix_statistics
from knn_fast._search import Index
from knn_fast._typing import Float64Array, Int64Array
from knn_fast._utils.exports import set_public_module
from knn_fast._utils.text import escape_unprintable

MAX_COLUMNS_SHOWN = 40

_BLOCK_VALUES = 1 << 22
_EXCLUSION_TEXTS: dict[ExclusionReason, str] = {
    "ignore_features": "ignored",
    "identifier": "ignored: identifier",
    "free text": "ignored: free text",
    "constraint": "constraint, not a feature",
}


class ColumnDescription(NamedTuple):
    """One column of the training table. A field that does not apply is None."""

    name: str | int
    type: str | None = None
    minimum: float | None = None
    maximum: float | None = None
    category_count: int | None = None
    vector_length: int | None = None
    missing_count: int | None = None
    divisor: float | None = None
    weight: float = 0.0
    excluded: ExclusionReason | None = None

    def format_type(self) -> str:
        if self.excluded is not None:
            return _EXCLUSION_TEXTS[self.excluded]
        if self.category_count is not None:
            noun = "category" if self.category_count == 1 else "categories"
            return f"{self.category_count:,} {'ordered ' if self.type == 'ordered category' else ''}{noun}"
        return str(self.type) if self.vector_length is None else f"vector of {self.vector_length:,}"

    def format_weight(self) -> str:
        return "" if self.excluded else f"{self.weight:.3g}"


@set_public_module
@dataclass(frozen=True, repr=False)
class ColumnReport:
    """How a model uses each column of its training table, as returned by `describe_columns`.

    Print it, call `to_frame`, iterate over it, or index it by a column's name or position.

    Attributes
    ----------
    entries : tuple of named tuples
        One for each column.

    Notes
    -----
    An entry has these fields. Those that do not apply to the column are None.

    name : str or int
        The column's name, or its position if the table had no names.
    type : str
        "number", "category", "ordered category", "date", "time", "duration" or "vector".
    minimum, maximum : float
        The range of the training values, over all the coordinates of a vector. Dates are in seconds since 1970 UTC, and
        times and durations in seconds.
    category_count, vector_length, missing_count : int
        The number of categories, of coordinates, and of training rows with a missing value.
    divisor : float
        What `scale` divides the column's differences by. None if they are not scaled, or if the weight is 0.
    weight : float
        The factor on the scaled differences, from `feature_weights`. It is 0 for a column that is not a feature.
    excluded : str
        Why the column is not a feature: "ignore_features", "identifier", "free text" or "constraint".
    """

    entries: tuple[ColumnDescription, ...]

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[ColumnDescription]:
        return iter(self.entries)

    def __getitem__(self, key: str | int) -> ColumnDescription:
        if not isinstance(key, str):
            return self.entries[key]
        for description in self.entries:
            if description.name == key:
                return description
        raise KeyError(key)

    def to_frame(self, library: Literal["pandas", "polars", "pyarrow"] | ModuleType = "pandas") -> Any:
        """Return a table with one row for each column of the training table.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}, default="pandas"
            The library whose table type is returned.

        Returns
        -------
        data frame
            It has a column for each attribute of an entry.
        """
        table = {field: [getattr(entry, field) for entry in self] for field in ColumnDescription._fields}
        return nw.from_dict(table, backend=library).to_native()

    def __repr__(self) -> str:
        return "\n".join([*self._make_table().format_lines(), *self._describe_omitted()])

    def _repr_html_(self) -> str:
        return format_html([self._make_table(), *self._describe_omitted()])

    def _make_table(self) -> Table:
        shown = self.entries[:MAX_COLUMNS_SHOWN]
        header = ["column", "type", "range", "missing", "divided by", "weight"]
        return Table(header, list(map(_format_row, shown)), "<<<>>>", {5: [column.weight for column in shown]})

    def _describe_omitted(self) -> list[str]:
        omitted_count = len(self) - MAX_COLUMNS_SHOWN
        return [f"... and {omitted_count:,} more. to_frame() has all the columns."] if omitted_count > 0 else []


class _ColumnValues(NamedTuple):
    """Statistics of the training rows, by matrix column."""

    minimum: Float64Array
    maximum: Float64Array
    missing_counts: Int64Array
    """In the first column of a vector, the number of rows in which any of its coordinates is missing."""


def describe_columns(state: FittedState) -> ColumnReport:
    """Describe every input column. This reads all the training rows once."""
    encoder, layout = state.encoder, state.encoder.layout
    values = _compute_column_values(state.index, layout.list_vector_columns())
    descriptions = [describe_schema(encoder, input_index) for input_index in range(layout.input_count)]
    for feature in layout.features:
        description = descriptions[feature.input_index]
        description = description._replace(missing_count=int(values.missing_counts[feature.start]))
        minimum = float(np.fmin.reduce(values.minimum[feature.matrix_columns]))
        if description.category_count is None and not np.isnan(minimum):
            maximum = float(np.fmax.reduce(values.maximum[feature.matrix_columns]))
            description = description._replace(minimum=minimum, maximum=maximum)
        descriptions[feature.input_index] = description
    return ColumnReport(tuple(descriptions))


def describe_schema(encoder: TableEncoder, input_index: int) -> ColumnDescription:
    """Describe an input column without the fields that depend on the training rows."""
    layout, factor = encoder.layout, encoder.scaling.factor
    name = layout.get_input_label(input_index)
    if input_index in layout.excluded:
        return ColumnDescription(name, excluded=layout.excluded[input_index])
    column = int(layout.source_indices.searchsorted(input_index))
    schema, vector_length = encoder.encoded_columns.get(column, NUMERIC_SCHEMA), layout.vector_lengths.get(input_index)
    weight = 1.0 if encoder.feature_weights is None else float(encoder.feature_weights[column])
    divisor = None
    if encoder.scale is not None and factor is not None and factor[column] and not schema.is_categorical:
        divisor = weight / float(factor[column])
    description = ColumnDescription(name, schema.value_type, divisor=divisor, weight=weight)
    if schema.categories is not None:
        type_name = "ordered category" if schema.is_ordered else "category"
        return description._replace(type=type_name, category_count=len(schema.code_by_value))
    return description if vector_length is None else description._replace(type="vector", vector_length=vector_length)


def _compute_column_values(index: Index, vector_columns: list[slice]) -> _ColumnValues:
    """Read the rows in blocks, because `get_rows` copies them."""
    minimum, maximum = np.full((2, index.column_count), np.nan)
    missing_counts = np.zeros(index.column_count, np.int64)
    row_ids = index.get_live_row_ids()
    is_sparse = not isinstance(index.get_rows(row_ids[:1]), np.ndarray)
    block_size = len(row_ids) if is_sparse else _BLOCK_VALUES // index.column_count + 1
    for start in range(0, len(row_ids), block_size):
        rows = index.get_rows(row_ids[start : start + block_size])
        statistics = compute_matrix_statistics(rows, with_moments=False)
        minimum, maximum = np.fmin(minimum, statistics.minimum), np.fmax(maximum, statistics.maximum)
        if isinstance(rows, np.ndarray):
            is_missing = np.isnan(rows)
            for columns in vector_columns:
                is_missing[:, columns.start] = is_missing[:, columns].any(axis=1)
            missing_counts += is_missing.sum(axis=0)
        else:
            missing_counts += np.bincount(rows.indices[np.isnan(rows.data)], minlength=index.column_count)
    return _ColumnValues(minimum, maximum, missing_counts)


def _format_row(description: ColumnDescription) -> list[str]:
    value_type, minimum, maximum = description.type, description.minimum, description.maximum
    range_text = divisor_text = ""
    if minimum is not None and maximum is not None:
        range_text = f"{_format_value(minimum, value_type)} to {_format_value(maximum, value_type)}"
    if description.divisor is not None:
        is_temporal = value_type in ("date", "time", "duration")
        divisor_text = _format_value(description.divisor, "duration" if is_temporal else "number")
    missing_text = "" if description.missing_count is None else f"{description.missing_count:,}"
    type_text, weight_text = description.format_type(), description.format_weight()
    return [escape_unprintable(description.name), type_text, range_text, missing_text, divisor_text, weight_text]


def _format_value(value: float, value_type: str | None) -> str:
    if value_type in ("date", "time"):
        date, _, time = str(np.datetime64(int(value // 1), "s")).partition("T")
        return time if value_type == "time" else f"{date} {time}".removesuffix(" 00:00:00")
    if value_type == "duration":
        for unit, seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
            if abs(value) >= 2 * seconds:
                return f"{value / seconds:.4g} {unit}"
        return f"{value:.4g} s"
    return f"{value:.6g}"
