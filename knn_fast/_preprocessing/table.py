"""Reads any supported input as an `InputTable`: one numeric matrix if possible, otherwise a list of columns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from os import PathLike
from typing import NamedTuple

import numpy as np

from knn_fast._preprocessing.column_data import (
    ColumnData,
    has_large_values,
    is_vector_type,
    read_array_column,
    read_object_column,
)
from knn_fast._preprocessing.scaling import ColumnLabels, describe_column
from knn_fast._typing import Array, CsrMatrix, Matrix
lazy from knn_fast._preprocessing.dataframe import wrap_dataframe
lazy from knn_fast._preprocessing.vectors import stack_vectors

NUMERIC_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))
"""The dtypes of an encoded matrix: bool, and the integers and floats of up to 64 bits in native byte order."""

_MAX_LISTED_COLUMNS = 10


class InputTable(NamedTuple):
    """Holds either `matrix` or `columns`."""

    row_count: int
    column_count: int
    column_names: ColumnLabels | None = None
    matrix: Matrix | None = None
    """A 2-D array in any memory layout, or a canonical CSR matrix. Its dtype is in `NUMERIC_DTYPES`."""
    columns: Sequence[ColumnData] = ()

    @property
    def is_sparse(self) -> bool:
        return self.matrix is not None and not isinstance(self.matrix, np.ndarray)

    def get_column(self, column_index: int) -> ColumnData:
        if self.matrix is None:
            return self.columns[column_index]
        if self.is_sparse:
            raise ValueError(
                "Sparse input supports only numeric columns, but at least one column is categorical or needs other "
                "encoding. Pass a dense array or a data frame."
            )
        return ColumnData("number", self.matrix[:, column_index])

    def describe_column(self, column_index: int) -> str:
        return describe_column(column_index, self.column_names)

    def select_columns(self, column_indices: Sequence[int]) -> InputTable:
        labels = _select_labels(self.column_names, self.column_count, column_indices)
        if self.matrix is not None:
            return InputTable(self.row_count, len(column_indices), labels, self.matrix[:, column_indices])
        columns = [self.columns[index] for index in column_indices]
        return InputTable(self.row_count, len(columns), labels, columns=columns)


class TableSource(NamedTuple):
    """An input whose values are not read yet, so that a column which is not selected may hold anything."""

    row_count: int
    column_count: int
    column_names: tuple[str, ...] | None
    read_column: Callable[[int], ColumnData]
    read_matrix: Callable[[Sequence[int]], Matrix | None] = lambda column_indices: None
    """Returns the columns as one numeric matrix, or None if they must be read one by one."""
    has_integer_labels: bool = False
    """It is a data frame whose column labels are integers. The default labels 0, 1, 2... give no `column_names`."""

    def read(self, column_indices: Sequence[int]) -> InputTable:
        """Read the selected columns, and add a column's name to any error."""
        labels = _select_labels(self.column_names, self.column_count, column_indices)
        matrix = self.read_matrix(column_indices)
        if matrix is not None:
            return InputTable(self.row_count, len(column_indices), labels, _convert_to_numeric_dtype(matrix))
        columns = []
        for column_index in column_indices:
            try:
                columns.append(self.read_column(column_index))
            except (TypeError, ValueError, OverflowError) as error:
                error_type = TypeError if isinstance(error, TypeError) else ValueError
                raise error_type(f"Cannot read {self.describe_column(column_index)}: {error}.") from None
        return InputTable(self.row_count, len(columns), labels, columns=columns)

    def find_columns(self, names: tuple[str, ...]) -> Sequence[int]:
        """Return the index of each of the model's columns `names`."""
        if names == self.column_names:
            return range(self.column_count)
        index_by_name = {name: index for index, name in enumerate(self.column_names or ())}
        missing_names = [name for name in names if name not in index_by_name]
        if missing_names:
            name_list = ", ".join(map(repr, missing_names[:_MAX_LISTED_COLUMNS]))
            if len(missing_names) > _MAX_LISTED_COLUMNS:
                name_list += f" and {len(missing_names) - _MAX_LISTED_COLUMNS} more"
            raise ValueError(f"X lacks columns that the model was fitted on: {name_list}.")
        return [index_by_name[name] for name in names]

    def describe_column(self, column_index: int) -> str:
        return describe_column(column_index, self.column_names)


def read_table(X: object) -> InputTable:
    """Read every column of `X`."""
    source = open_table(X)
    return source.read(range(source.column_count))


def open_table(X: object) -> TableSource:
    """Validate the type and shape of `X`."""
    if not isinstance(X, np.ndarray | list | tuple):
        scipy_sparse = sys.modules.get("scipy.sparse")  # X cannot be sparse unless this is already imported
        if scipy_sparse and scipy_sparse.issparse(X):
            return _open_matrix(_convert_to_canonical_csr(X))
        if hasattr(type(X), "columns") and (frame := wrap_dataframe(X)):
            _validate_shape((frame.row_count, frame.column_count))
            return TableSource(
                frame.row_count,
                frame.column_count,
                frame.column_names,
                frame.read_column,
                frame.read_matrix,
                frame.has_integer_labels,
            )
    array = convert_to_array(X, "X")
    if (names := array.dtype.names) and array.ndim == 1:
        # Each field is converted on its own, because a mask can be applied only to a plain dtype.
        fields = X if isinstance(X, np.ndarray) else array
        return TableSource(
            len(array), len(names), names, lambda index: read_array_column(convert_to_array(fields[names[index]], "X"))
        )
    if array.ndim == 1 and array.dtype.hasobject and len(array) and is_vector_type(type(array[0])):
        array = stack_vectors(ColumnData("vector", array), "X")  # a series of vectors is a matrix
    if array.ndim < 2:
        _validate_input_type(X)
    _validate_shape(array.shape)
    return _open_matrix(array)


def open_records(X: object) -> TableSource | None:
    """Return a dict, or a list of dicts, as a table with the columns of the first. Return None for other inputs."""
    if isinstance(X, Mapping) and not hasattr(X, "shape"):  # a SciPy DOK matrix is a dict too
        X = [X]
    if not (isinstance(X, list | tuple) and X and isinstance(X[0], Mapping)):
        return None
    records, keys = X, list(X[0])

    def read_column(column_index: int) -> ColumnData:
        key = keys[column_index]
        try:
            return read_object_column(list(map(itemgetter(key), records)))
        except LookupError, TypeError:
            for index, record in enumerate(records):
                if not isinstance(record, Mapping) or key not in record:
                    raise ValueError(f"record {index} is not a dict with that key. Use None if it is missing") from None
            raise

    return TableSource(len(records), len(keys), tuple(map(str, keys)), read_column)


def convert_to_array(values: object, input_name: str) -> Array:
    """Like `np.asarray`, but convert masked values to missing ones, and preserve the element types of a list."""
    if type(values) is np.ndarray:
        return values
    # NumPy's own arrays may be masked, and Arrow's may have nulls. DLPack can represent neither.
    if hasattr(values, "__dlpack__") and not (isinstance(values, np.ndarray) or hasattr(values, "null_count")):
        return np.from_dlpack(values, device="cpu")
    # Testing for the attribute first avoids importing numpy.ma.
    may_be_masked = isinstance(values, np.ndarray) and hasattr(values, "mask") and values.dtype.names is None
    if may_be_masked and isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        missing_value = np.array(np.nan if values.dtype.kind == "f" else None)
        return np.where(values.mask, missing_value, np.asarray(values))
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {input_name} must all have the same length: {error}") from None
    if not isinstance(values, list | tuple):
        return array
    # NumPy infers one dtype for a list. That rounds large integers next to floats, and converts numbers next to text.
    if array.dtype == np.float64 and has_large_values(array):
        return np.array(values, dtype=object)
    if array.dtype.kind in "US":
        objects = np.array(values, dtype=object)
        if not set(map(type, objects.flat)) <= {str, np.str_}:
            return objects
    return array


def get_numeric_matrix(table: InputTable, metric_name: str, categorical_indices: frozenset[int]) -> Matrix | None:
    """Return `table.matrix` if it can be used as training data without encoding, else None."""
    if categorical_indices:
        return None
    # Hamming distance needs surrogates for integers that could collide in float64.
    if metric_name == "hamming" and isinstance(table.matrix, np.ndarray) and has_large_values(table.matrix):
        return None
    return table.matrix


def _validate_input_type(X: object) -> None:
    """Raise a specific error for common inputs that are not 2-D and that reshaping would not fix."""
    if isinstance(X, Mapping) or (isinstance(X, list | tuple) and X and isinstance(X[0], Mapping)):
        is_record = isinstance(X, Mapping) and not any(
            np.ndim(value) or isinstance(value, Mapping) for value in X.values()
        )
        raise ValueError(
            "Expected 2D array or a data frame, got a dict or a list of dicts. "
            f"Use pandas.DataFrame({'[X]' if is_record else 'X'})."
        )
    if isinstance(X, str | PathLike):
        raise ValueError(f"Expected 2D array or a data frame, got {X!r}. Read the file first, as with pandas.read_csv.")
    if hasattr(X, "to_frame"):
        raise ValueError(
            "Expected 2D array or a data frame, got a series. Select with a list to keep a frame: "
            "frame[[name]] for one column, or frame.iloc[[index]] for one row."
        )


def _validate_shape(shape: tuple[int, ...]) -> None:
    # scikit-learn's estimator checks match these wordings.
    if len(shape) > 2:
        raise ValueError(f"Found array with dim {len(shape)}, while X must have 2: rows and columns.")
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D array, got {'1D' if shape else 'scalar'} array instead. Reshape your data with "
            "array.reshape(-1, 1) if it is one column, or array.reshape(1, -1) if it is one row."
        )
    if shape[1] == 0:
        raise ValueError(f"Found array with 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def _convert_to_numeric_dtype(matrix: Matrix) -> Matrix:
    if matrix.dtype in NUMERIC_DTYPES:
        return matrix
    if matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    native_dtype = matrix.dtype.newbyteorder("=")
    return matrix.astype(native_dtype if native_dtype in NUMERIC_DTYPES else np.float64)


def _convert_to_canonical_csr(X: CsrMatrix) -> CsrMatrix:
    """Convert a SciPy sparse matrix in any format."""
    _validate_shape(X.shape)
    source = X.tocsr()
    # A new object over the same arrays recomputes SciPy's cached format flags, and leaves the caller's unmodified.
    matrix = type(source)((source.data, source.indices, source.indptr), shape=source.shape)
    matrix.check_format(full_check=True)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _open_matrix(matrix: Matrix) -> TableSource:
    row_count, column_count = matrix.shape

    def read_matrix(column_indices: Sequence[int]) -> Matrix | None:
        if matrix.dtype.kind not in "biufc":
            return None
        return matrix if column_indices == range(column_count) else matrix[:, column_indices]

    return TableSource(row_count, column_count, None, lambda index: read_array_column(matrix[:, index]), read_matrix)


def _select_labels(labels: ColumnLabels | None, count: int, column_indices: Sequence[int]) -> ColumnLabels | None:
    """Return the labels of the selected columns. A column without a name keeps its index among all `count`."""
    if column_indices == range(count):
        return labels
    return tuple(column_indices) if labels is None else tuple(labels[index] for index in column_indices)
