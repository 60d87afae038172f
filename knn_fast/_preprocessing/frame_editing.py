"""Replaces cells of pandas, polars and pyarrow data, and keeps the dtypes. Import it lazily, because of narwhals."""

import datetime
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import narwhals as nw
import numpy as np

from knn_fast._preprocessing.column_data import ValueType, read_factorized_column
from knn_fast._preprocessing.schema import ColumnSchema
from knn_fast._typing import Array, Int64Array

type Frame = nw.DataFrame[Any]
type Series = nw.Series[Any]

_NANOSECONDS_PER_SECOND = 10**9


def to_frame(X: object) -> Frame | None:
    """Return `X` as a narwhals frame, or None if it is not an eager data frame."""
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame
    return nw.from_arrow(X, backend="pyarrow") if hasattr(X, "__arrow_c_stream__") else None


def replace_marker(frame: Frame, marker: object) -> tuple[object, Int64Array]:
    """Return the native frame with null for each cell that equals `marker`, and their count in each column."""
    if frame.implementation.is_pandas():
        native_frame = frame.to_native()
        is_marker = native_frame.isin([marker]).astype(bool)
        return native_frame.mask(is_marker), is_marker.sum().to_numpy()
    marker_counts = np.zeros(len(frame.columns), np.int64)
    for column_index, (name, dtype) in enumerate(frame.schema.items()):
        value_type = _get_value_type(dtype)
        if value_type != ("text" if isinstance(marker, str) else "number") or dtype == nw.Boolean:
            continue
        is_marker = (nw.col(name).cast(nw.String) if value_type == "text" else nw.col(name)) == marker
        marker_counts[column_index] = frame.select(is_marker.sum()).item() or 0
        if marker_counts[column_index]:
            frame = frame.with_columns(nw.when(~is_marker).then(nw.col(name)).alias(name))
    return frame.to_native(), marker_counts


def fill_column(frame: Frame, column_index: int, rows: Int64Array, values: Array, schema: ColumnSchema) -> Frame:
    """Return `frame` with the encoded `values` in some `rows` of a column, rounded to what its dtype can hold."""
    series = frame.get_column(frame.columns[column_index])
    library = nw.get_native_namespace(series)
    is_categorical = series.dtype in (nw.Categorical, nw.Enum)
    if is_categorical and frame.implementation.is_pandas() and hasattr(series.to_native(), "cat"):
        native_series = _fill_pandas_categorical(series.to_native(), rows, decode_values(values, schema))
    else:
        cells = _convert_to_cells(decode_values(values, schema), schema, series)
        # The dtype of a column of missing values is arbitrary, and may be unable to hold the fitted type.
        if len(rows) == len(series) and not is_categorical and _get_value_type(series.dtype) != schema.value_type:
            return frame.with_columns(nw.new_series(series.name, cells, backend=library))
        native_series = _scatter_cells(series, rows, cells, library)
    return frame.with_columns(nw.from_native(native_series, series_only=True).alias(series.name))


def add_columns(frame: Frame, arrays: Mapping[str, Array]) -> Frame:
    """Return `frame` with each of `arrays` in place of the column of its name, or else appended."""
    library = nw.get_native_namespace(frame)
    return frame.with_columns(*(nw.new_series(name, values, backend=library) for name, values in arrays.items()))


def convert_to_container(table: Array | Frame, names: Sequence[str], container: str, source: object) -> object:
    """Return `table` as a "pandas" or "polars" frame. A matrix gets the index of `source`, if that is from pandas."""
    library = import_module(container)
    if not isinstance(table, np.ndarray):
        table = table.rename(dict(zip(table.columns, names, strict=True)))
        return table.to_pandas() if container == "pandas" else table.to_polars()
    if container == "polars":
        data = table.tolist() if table.dtype == object else table
        return library.DataFrame(data, schema=list(names), orient="row", strict=False)
    index = source.index if isinstance(source, library.DataFrame) else None
    return library.DataFrame(table, index=index, columns=names, copy=False).infer_objects()


def decode_values(values: Array, schema: ColumnSchema) -> Array:
    """Return the categories that the codes in `values` stand for. Other values are returned unchanged."""
    if schema.categories is None:
        return values
    return np.asarray(np.fromiter(schema.categories, object).take(values.astype(np.intp)))


def convert_to_times(values: Array, schema: ColumnSchema, unit: str = "us") -> list[Any]:
    """Return decoded dates, times of day or durations as Python objects, rounded to a NumPy time unit."""
    seconds = values if schema.categories is None else values / _NANOSECONDS_PER_SECOND
    ticks_per_second = np.timedelta64(1, "s") / np.array(1, f"m8[{unit}]")
    ticks = np.rint(seconds.astype(np.float64) * ticks_per_second).astype(np.int64)
    times: list[Any] = ticks.view(f"{'m' if schema.value_type == 'duration' else 'M'}8[{unit}]").tolist()
    return [time.time() for time in times] if schema.value_type == "time" else times


def _get_value_type(dtype: nw.dtypes.DType) -> ValueType | None:
    if dtype.is_numeric() or dtype == nw.Boolean:
        return "number"
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        return "text"
    if dtype in (nw.Date, nw.Datetime):
        return "date"
    if dtype == nw.Duration:
        return "duration"
    return "time" if dtype == nw.Time else None


def _convert_to_cells(values: Array, schema: ColumnSchema, series: Series) -> Array | list[Any]:
    """Return decoded values in a form that the library of `series` can cast to its dtype."""
    dtype = series.dtype
    example = next(iter(series.drop_nulls()), None) if dtype == nw.Object else None
    if schema.value_type in ("date", "time", "duration"):
        unit = getattr(dtype, "time_unit", "us").replace("ns", "us")  # float64 seconds resolve about a microsecond
        times = convert_to_times(values, schema, "D" if dtype == nw.Date or type(example) is datetime.date else unit)
        is_aware = schema.value_type == "date" and (
            getattr(dtype, "time_zone", None) or getattr(example, "tzinfo", None)
        )
        return [time.replace(tzinfo=datetime.UTC) for time in times] if is_aware else times
    if schema.value_type == "number" and (dtype == nw.Boolean or isinstance(example, bool)):
        return values.astype(np.float64) > 0.5
    if schema.categories is not None:
        return list(values)
    return np.rint(values) if dtype.is_integer() else values


def _scatter_cells(series: Series, rows: Int64Array, cells: Array | list[Any], library: Any) -> Any:
    """Return a native copy of `series` with `cells` at `rows`."""
    native_series = series.to_native()
    if series.implementation.is_pandas():
        output = native_series.copy()
        output.iloc[rows] = library.Series(cells).astype(output.dtype).array
        return output
    # Arrow arrays are immutable, so the cells are appended and then gathered.
    positions = np.arange(len(series))
    positions[rows] = len(series) + np.arange(len(rows))
    if series.implementation.is_polars():
        new_cells = library.Series(series.name, cells).cast(native_series.dtype)
        return library.concat([native_series, new_cells]).gather(positions)
    new_cells = library.array(cells).cast(native_series.type, safe=False)
    return library.chunked_array([*native_series.chunks, new_cells]).take(positions)


def _fill_pandas_categorical(series: Any, rows: Int64Array, values: Array) -> Any:
    """Match `values` to the categories as they are read, because an interval, for example, is read as its text."""
    categories = series.cat.categories.tolist()
    read_values = read_factorized_column(np.arange(len(categories)), categories).distinct_values
    category_by_value = dict(zip(read_values, categories, strict=True))
    output = series.cat.add_categories([value for value in dict.fromkeys(values) if value not in category_by_value])
    output.iloc[rows] = [category_by_value.get(value, value) for value in values]
    return output
