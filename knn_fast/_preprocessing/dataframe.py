"""Reads pandas, polars and pyarrow data through narwhals. Import this module lazily: narwhals is slow to import."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import numpy as np

from knn_fast._preprocessing.column_data import (
    MISSING_CODE,
    ColumnData,
    has_large_values,
    read_array_column,
    read_factorized_column,
    read_object_column,
)
from knn_fast._preprocessing.vectors import insert_missing_vectors, validate_vector_lengths
from knn_fast._typing import Array


class DataFrameAdapter:
    """Converts a data frame's columns on demand, so that unused columns cost nothing."""

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self._frame = frame
        self._column_keys = frame.columns
        self.row_count, self.column_count = frame.shape
        # pandas labels the columns of an unnamed frame 0, 1, 2... Any other labels, such as years, count as names.
        labels: Sequence[object] = self._column_keys
        self.has_integer_labels = all(isinstance(label, int | np.integer) for label in labels)
        has_default_labels = self.has_integer_labels and labels == list(range(self.column_count))
        self.column_names = None if has_default_labels else tuple(map(str, labels))

    def read_matrix(self, column_indices: Sequence[int]) -> Array | None:
        """Return pandas columns that share a numeric dtype as one matrix, without a copy if possible. Else None."""
        if not self._frame.implementation.is_pandas():
            return None
        native_frame = self._frame.to_native()
        indices = list(column_indices)
        dtype, *other_dtypes = set(native_frame.dtypes.to_numpy()[indices])
        if other_dtypes or not isinstance(dtype, np.dtype) or dtype.kind not in "biuf":
            return None
        if indices != list(range(self.column_count)):
            native_frame = native_frame.iloc[:, indices]
        return np.asarray(native_frame.to_numpy())

    def read_column(self, column_index: int) -> ColumnData:
        series = self._frame.get_column(self._column_keys[column_index])
        dtype = series.dtype
        if dtype == nw.String:
            codes, strings = _factorize_series(series)
            return read_factorized_column(codes, strings)
        if dtype == nw.Categorical or dtype == nw.Enum:
            return _read_categorical_series(series)
        if dtype == nw.Time and series.implementation.is_pyarrow():
            # to_numpy() would create a Python object for each time of day.
            nanoseconds = series.to_native().cast("time64[ns]").cast("int64").cast("duration[ns]")
            return ColumnData("time", nanoseconds.to_numpy())
        if dtype == nw.Boolean and series.null_count():
            series = series.cast(nw.Float32)
        elif isinstance(dtype, nw.Datetime) and dtype.time_zone:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        elif isinstance(dtype, nw.List | nw.Array) and _is_coordinate_dtype(dtype.inner):
            return _read_vector_series(series)
        elif dtype.is_nested():
            raise TypeError(f"its dtype is {dtype}, but each cell must be a scalar or a flat list of numbers")
        elif dtype == nw.Int128 or dtype == nw.UInt128:
            return read_object_column(series.to_list())
        values = series.to_numpy()
        if dtype.is_integer() and values.dtype.kind == "f" and has_large_values(values):
            # Missing values forced a conversion to float, which rounded the integers.
            return read_object_column(series.to_list())
        return read_array_column(values)


def wrap_dataframe(X: object) -> DataFrameAdapter | None:
    """Return an adapter for `X`, or None if it is not a data frame."""
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"X is a lazy {type(X).__name__}. Collect it first, or use knn_fast.dask for Dask collections.")
    if isinstance(frame, nw.DataFrame):
        return DataFrameAdapter(frame)
    if hasattr(X, "__arrow_c_stream__"):
        return DataFrameAdapter(nw.from_arrow(X, backend="pyarrow"))
    return None


def factorize_text_series(y: object) -> tuple[Array, list[object]] | None:
    """Return the codes and distinct strings of `y`, or None if it is not a text series. Creates no string per row."""
    series = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype in (nw.String, nw.Categorical, nw.Enum):
        codes, distinct_values = _factorize_series(series)
        if all(isinstance(value, str) for value in distinct_values):
            return codes, distinct_values
    return None


def _is_coordinate_dtype(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype == nw.Boolean)


def _read_vector_series(series: nw.Series[Any]) -> ColumnData:
    """Read a list column from its flat buffer of coordinates, without a copy if no value is missing."""
    if series.implementation.is_pandas():  # an Arrow list dtype
        series = nw.from_native(series.to_native().array.__arrow_array__(), series_only=True)
    is_present = ~series.is_null().to_numpy()
    if not is_present.any():
        return ColumnData("number", np.full(len(is_present), np.nan))
    present = series if is_present.all() else series.drop_nulls()
    if isinstance(present.dtype, nw.List):
        validate_vector_lengths(present.list.len().to_numpy(), is_present)
    native_series = present.to_native()
    if present.implementation.is_polars():
        coordinates = native_series.explode().to_numpy()
    else:
        chunks = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in native_series.chunks]
        coordinates = chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
    if coordinates.dtype.hasobject:  # decimals, or Booleans with missing values
        coordinates = coordinates.astype(np.float64)
    return ColumnData("vector", insert_missing_vectors(coordinates.reshape(len(present), -1), is_present))


def _read_categorical_series(series: nw.Series[Any]) -> ColumnData:
    if series.implementation.is_pandas() and not hasattr(series.to_native(), "cat"):  # an Arrow dictionary dtype
        series = nw.from_native(series.to_native().array.__arrow_array__(), series_only=True)
    codes, categories = _factorize_series(series)
    # In polars only an Enum has a declared order.
    is_ordered = series.dtype == nw.Enum if series.implementation.is_polars() else nw.is_ordered_categorical(series)
    return read_factorized_column(codes, categories, has_categorical_dtype=True, is_ordered=is_ordered)


def _factorize_series(series: nw.Series[Any]) -> tuple[Array, list[object]]:
    """Return codes and distinct values from the native library, as narwhals cannot compute both in one pass."""
    native_series = series.to_native()
    if series.implementation.is_pyarrow():
        if len(native_series) == 0:  # dictionary_encode() may return no chunks to combine
            return np.empty(0, np.int32), []
        encoded = native_series.dictionary_encode().combine_chunks()
        return encoded.indices.cast("int32").fill_null(MISSING_CODE).to_numpy(), encoded.dictionary.to_pylist()
    if series.implementation.is_polars():
        polars = nw.get_native_namespace(series)
        if native_series.dtype == polars.Enum:
            distinct_values = native_series.dtype.categories
        else:
            private_categories = polars.Categories.random()  # the default Categories are shared by the whole process
            native_series = native_series.cast(polars.String).cast(polars.Categorical(private_categories))
            distinct_values = private_categories.to_series()
        codes = native_series.to_physical().cast(polars.Int32).fill_null(MISSING_CODE).to_numpy()
        return codes, distinct_values.to_list()
    if hasattr(native_series, "cat"):
        return native_series.cat.codes.to_numpy(), native_series.cat.categories.tolist()
    codes, distinct_values = native_series.array.factorize()
    return codes, distinct_values.tolist()
