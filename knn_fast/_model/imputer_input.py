"""The input of the imputer, as a table that can be copied with its missing cells filled."""

from numbers import Real
from typing import NamedTuple

import numpy as np

from knn_fast._preprocessing import TableEncoder, convert_to_array
from knn_fast._preprocessing.column_data import MISSING_CODE, has_large_values
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._preprocessing.scaling import ColumnLabels, describe_column
from knn_fast._preprocessing.table import open_table
from knn_fast._typing import Array, BoolArray, Int64Array
lazy from knn_fast._preprocessing import frame_editing

type Table = Array | frame_editing.Frame


class ImputerInput(NamedTuple):
    table: Table
    """A 2-D array or a narwhals frame, with the original values and the columns in their training order."""
    marked_table: object
    """The input of the encoder: an array or native frame, with NaN or null for each cell that equals the marker."""
    marker_counts: Int64Array | None
    """The number of such cells in each input column. None if `missing_values` is NaN."""

    def find_missing(self, encoder: TableEncoder, matrix: Array) -> BoolArray:
        """Validate the encoded `matrix`, and return the mask of its missing cells."""
        layout = encoder.layout
        validate_no_infinity(matrix, encoder.scaling.column_names)
        is_missing = np.isnan(matrix)
        for column, schema in encoder.encoded_columns.items():
            if schema.is_ordered and is_missing[:, column].any():  # an unseen category is encoded as NaN too
                source = open_table(self.marked_table).read_column(int(layout.source_indices[column]))
                is_missing[:, column] = source.codes == MISSING_CODE
        for feature in layout.features:
            if feature.vector_length is not None and is_missing[:, feature.matrix_columns].any():
                raise ValueError(
                    f"The vector column {layout.get_input_label(feature.input_index)!r} has missing values, but only "
                    "scalars can be imputed. Split it into columns, or list it in ignore_features."
                )
        if self.marker_counts is not None:
            has_nan = np.count_nonzero(is_missing, axis=0) > self.marker_counts[layout.source_indices]
            if has_nan.any():
                location = encoder.scaling.describe_column(int(has_nan.argmax()))
                raise ValueError(  # it begins with scikit-learn's wording
                    f"Input X contains NaN or null in {location}, but missing_values names another marker. "
                    "Use one marker for all missing values."
                )
        return is_missing

    def fill_table(self, encoder: TableEncoder, imputed: Array, is_filled: BoolArray) -> Table:
        """Return a copy of `table`, with the decoded values of `imputed` in the cells that `is_filled` selects."""
        table, schemas = self.table, encoder.schemas
        if isinstance(table, np.ndarray):
            is_numeric = table.dtype.kind in "biuf" and all(schema.value_type == "number" for schema in schemas)
            table = _copy_array(table, is_numeric)
        for column in np.flatnonzero(is_filled.any(axis=0)).tolist():
            input_index, schema = int(encoder.layout.source_indices[column]), schemas[column]
            rows = np.flatnonzero(is_filled[:, column])
            if not isinstance(table, np.ndarray):
                table = frame_editing.fill_column(table, input_index, rows, imputed[rows, column], schema)
                continue
            values = frame_editing.decode_values(imputed[rows, column], schema)
            is_time = schema.value_type not in ("number", "text")
            table[rows, input_index] = frame_editing.convert_to_times(values, schema) if is_time else values
        return table


def validate_no_infinity(matrix: Array, column_names: ColumnLabels | None) -> None:
    """Raise with scikit-learn's wording. The search would not detect infinity in a row with no missing value."""
    if np.isinf(matrix).any():
        row, column = np.argwhere(np.isinf(matrix))[0].tolist()
        raise ValueError(f"Input X contains infinity in {describe_column(column, column_names)}, row {row}.")


def is_nan_marker(marker: object) -> bool:
    """Return whether `marker` is NaN, None or pandas.NA. Each of them selects all three."""
    return marker is None or type(marker).__name__ == "NAType" or (isinstance(marker, Real) and marker != marker)


def read_imputer_input(X: object, marker: object, layout: InputLayout | None = None) -> ImputerInput:
    """Read training rows, or queries for a model with this `layout`."""
    if not (is_nan_marker(marker) or isinstance(marker, str | Real)):
        raise ValueError(f"missing_values must be NaN, None, a number or a string, not {marker!r}.")
    table = _read_table(X, layout)
    if is_nan_marker(marker):
        return ImputerInput(table, table if isinstance(table, np.ndarray) else table.to_native(), None)
    if not isinstance(table, np.ndarray):
        return ImputerInput(table, *frame_editing.replace_marker(table, marker))
    is_numeric = table.dtype.kind in "biuf"
    values = table if is_numeric else table.astype(object)
    is_marker = values == marker
    marked_table = np.where(is_marker, np.nan if is_numeric else np.array(None), values)
    return ImputerInput(table, marked_table, np.count_nonzero(is_marker, axis=0))


def _copy_array(array: Array, is_numeric: bool) -> Array:
    """Return a copy in a dtype that holds both the imputed values and, exactly, the present ones."""
    if array.dtype.kind in "mM":
        return array.copy()
    has_large_integers = array.dtype.kind in "iu" and has_large_values(array)
    return array.astype(np.float64 if is_numeric and not has_large_integers else object)


def _read_table(X: object, layout: InputLayout | None) -> Table:
    if hasattr(X, "tocsr"):
        raise TypeError("KNNImputer does not support sparse input, which has no missing values. Use X.toarray().")
    source = open_table(X)
    table: Table | None = frame_editing.to_frame(X) if hasattr(type(X), "columns") else None
    if table is None:
        table = convert_to_array(X, "X")
        if table.ndim != 2:
            raise TypeError("KNNImputer takes a 2-D array or a data frame. Convert X with pandas.DataFrame(X).")
    if layout is None:
        return table
    if layout.input_names is not None and source.column_names not in (None, layout.input_names):
        return table[:, list(source.find_columns(layout.input_names))]
    if source.column_count != layout.input_count:
        # scikit-learn's estimator checks match this wording.
        raise ValueError(
            f"X has {source.column_count} features, but KNNImputer is expecting {layout.input_count} features as input."
        )
    return table
