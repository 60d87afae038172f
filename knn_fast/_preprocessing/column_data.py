"""One input column, in a form that is independent of its source library."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Literal, SupportsFloat, SupportsInt, cast

import numpy as np
from numpy.typing import NDArray

from knn_fast._kernels import reduction
from knn_fast._typing import Array, Float64Array, Int64Array

type ValueType = Literal["number", "text", "date", "time", "duration", "vector"]

type CategoryValue = str | int | float
"""A distinct value of a column. Dates, times and durations are integer nanoseconds."""

VALUE_TYPE_NAMES: dict[ValueType, str] = {
    "number": "numbers",
    "text": "text",
    "date": "dates",
    "time": "times of day",
    "duration": "durations",
    "vector": "vectors",
}
"""The name of each type in error messages."""

EXACT_INTEGER_LIMIT = 2**53
"""From this magnitude on, consecutive integers can round to the same float64."""

MISSING_CODE = -1

_SECONDS_PER_DAY = 86_400
_NANOSECONDS_PER_SECOND = 10**9
_NANOSECONDS_PER_UNIT = {"s": _NANOSECONDS_PER_SECOND, "ms": 10**6, "us": 1000, "ns": 1}
_NAT_TICKS = -(2**63)  # NumPy's NaT, viewed as int64
_EPOCH = datetime.datetime(1970, 1, 1)
_FLOAT_CONVERTIBLE_TYPES = {float, int, bool, type(None), np.float64, np.float32, np.int64}


@dataclass(frozen=True)
class ColumnData:
    """A column of numbers or NumPy times, or a dictionary-encoded column of any type.

    A vector column holds a numeric matrix or a 1-D array of its cells, and only `vectors.py` interprets it.
    """

    value_type: ValueType
    values: Array
    """The values or, if there is a `dictionary`, each row's index in it or `MISSING_CODE`."""
    dictionary: list[CategoryValue] | None = None
    has_categorical_dtype: bool = False
    """If true, `dictionary` may have entries that occur in no row."""
    is_ordered: bool = False
    is_from_string_array: bool = False
    """The source is a NumPy string array, which can hold a number only as text."""

    @cached_property
    def numeric_values(self) -> Array:
        """The values of a column that is not text, with times in seconds and NaN for missing values."""
        if self.dictionary is not None:
            if self.value_type == "number":
                return self.map_codes(self.dictionary)
            return self.map_codes([convert_to_seconds(int(value)) for value in self.dictionary])
        if self.value_type == "number":
            return self.values
        ticks, nanoseconds_per_tick = _convert_to_ticks(self.values)
        seconds, remaining_ticks = np.divmod(ticks, _NANOSECONDS_PER_SECOND // nanoseconds_per_tick)
        total_seconds = _combine_seconds(seconds, remaining_ticks * nanoseconds_per_tick)
        return np.where(np.isnat(self.values), np.nan, total_seconds)

    @property
    def codes(self) -> Array:
        """Each row's index in `distinct_values`, or `MISSING_CODE`."""
        codes, _ = self._factorization
        return codes

    @property
    def distinct_values(self) -> list[CategoryValue]:
        """The `dictionary`, which is computed if the column has none."""
        _, distinct_values = self._factorization
        return distinct_values

    @cached_property
    def value_counts(self) -> NDArray[np.intp]:
        """The number of rows that have each of `distinct_values`."""
        shifted_codes = np.add(self.codes, 1, dtype=np.intp)  # bin 0 counts the missing values
        return np.bincount(shifted_codes, minlength=len(self.distinct_values) + 1)[1:]

    def map_codes(self, number_by_code: Sequence[object] | Array) -> Float64Array:
        """Return `number_by_code[code]` for each row, or NaN where the value is missing."""
        lookup_table = np.append(np.array(number_by_code, dtype=np.float64), np.nan)  # MISSING_CODE selects the NaN
        return np.asarray(lookup_table.take(self.codes))

    @cached_property
    def _factorization(self) -> tuple[Array, list[CategoryValue]]:
        if self.dictionary is not None:
            return self.values, self.dictionary
        if self.value_type == "number":
            codes, distinct = _factorize_numbers(self.values)
            dictionary = [None if value != value else value for value in distinct.tolist()]
        else:
            ticks, nanoseconds_per_tick = _convert_to_ticks(self.values)
            codes, distinct = _factorize_numbers(ticks)
            dictionary = [None if value == _NAT_TICKS else value * nanoseconds_per_tick for value in distinct.tolist()]
        return _drop_missing_entries(codes, dictionary)


def read_array_column(values: Array) -> ColumnData:
    """Read a 1-D array of any dtype, or a 2-D array of numbers as a vector column."""
    if values.ndim > 1:
        if values.ndim > 2 or values.dtype.kind not in "biuf":
            raise TypeError("each cell must be a scalar or a flat sequence of real numbers")
        return ColumnData("vector", values)
    match values.dtype.kind:
        case "b" | "i" | "u" | "f":
            return ColumnData("number", values)
        case "M":
            return ColumnData("date", values)
        case "m":
            return ColumnData("duration", values)
        case "U" | "S" if values.itemsize in (1, 2, 4, 8):
            # Short strings, such as the letters of a sequence, are factorized faster as unsigned integers.
            codes, distinct = _factorize_numbers(values.view(f"u{values.itemsize}"))
            return read_factorized_column(codes, distinct.view(values.dtype).tolist(), is_from_string_array=True)
        case "U" | "S" | "T":
            codes, distinct_strings = _factorize_objects(values.tolist())
            return read_factorized_column(codes, distinct_strings, is_from_string_array=True)
        case _:
            return read_object_column(values.tolist())


def read_object_column(objects: list[object]) -> ColumnData:
    """Read a list of Python objects."""
    object_types = set(map(type, objects))
    if object_types <= _FLOAT_CONVERTIBLE_TYPES:
        floats = np.array(objects, dtype=np.float64)
        if not has_large_values(floats):
            return ColumnData("number", floats)
    elif vector_types := tuple(filter(is_vector_type, object_types)):
        first_vector = next(item for item in objects if isinstance(item, vector_types))
        # A tuple of other values than numbers is a compound key.
        if not isinstance(first_vector, tuple) or all(isinstance(item, Number | None) for item in first_vector):
            return ColumnData("vector", np.fromiter(objects, object, len(objects)))
    return read_scalar_objects(objects)


def read_scalar_objects(objects: list[object]) -> ColumnData:
    """Read a list of hashable objects as a dictionary-encoded column."""
    codes, distinct_objects = _factorize_objects(objects)
    return read_factorized_column(codes, distinct_objects)


def read_factorized_column(
    codes: Array,
    distinct_objects: Sequence[object],
    *,
    has_categorical_dtype: bool = False,
    is_ordered: bool = False,
    is_from_string_array: bool = False,
) -> ColumnData:
    """Read a column whose `codes` are indices in `distinct_objects`, or `MISSING_CODE`."""
    value_type: ValueType
    if set(map(type, distinct_objects)) <= {str}:
        value_type = "text"
        dictionary = cast(list[CategoryValue], list(distinct_objects))
    else:
        value_type, converted_values = _convert_objects(distinct_objects)
        codes, dictionary = _drop_missing_entries(codes, converted_values)
    return ColumnData(value_type, codes, dictionary, has_categorical_dtype, is_ordered, is_from_string_array)


def has_large_values(numbers: Array) -> bool:
    """Return whether any magnitude is at least `EXACT_INTEGER_LIMIT`."""
    if numbers.size == 0 or numbers.itemsize < np.dtype(np.float32).itemsize:
        return False
    minimum = float(np.fmin.reduce(numbers, axis=None))
    maximum = float(np.fmax.reduce(numbers, axis=None))
    return minimum <= -EXACT_INTEGER_LIMIT or maximum >= EXACT_INTEGER_LIMIT


def is_vector_type(cell_type: type) -> bool:
    """Return whether instances of `cell_type` are lists, tuples or arrays of any library."""
    if issubclass(cell_type, list | tuple):
        return True
    return hasattr(cell_type, "__array__") and hasattr(cell_type, "__len__") and not issubclass(cell_type, np.generic)


def parse_iso_text(text: str, value_type: ValueType) -> datetime.datetime | datetime.time | None:
    """Parse ISO 8601 text as a "date" or a "time". Empty text is a missing value."""
    if not text:
        return None
    return datetime.datetime.fromisoformat(text) if value_type == "date" else datetime.time.fromisoformat(text)


def convert_to_seconds(nanoseconds: int) -> float:
    return float(_combine_seconds(*divmod(nanoseconds, _NANOSECONDS_PER_SECOND)))


def _combine_seconds(seconds: int | Int64Array, nanoseconds: int | Int64Array) -> float | Array:
    # Converting the two parts separately makes the rounding independent of the input's time unit.
    return seconds + nanoseconds / _NANOSECONDS_PER_SECOND


def _convert_to_ticks(times: Array) -> tuple[Int64Array, int]:
    """Return datetime64 or timedelta64 values as integer ticks, and the number of nanoseconds per tick."""
    unit, _ = np.datetime_data(times.dtype)
    if unit not in _NANOSECONDS_PER_UNIT:
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    return ticks, _NANOSECONDS_PER_UNIT[unit]


def _factorize_numbers(numbers: Array) -> tuple[Array, Array]:
    """Return codes and sorted distinct values. Integers in a narrow range are counted, which is faster than sorting."""
    if len(numbers):
        minimum, maximum = float(numbers.min()), float(numbers.max())
        if maximum - minimum <= len(numbers) and max(-minimum, maximum) < EXACT_INTEGER_LIMIT:
            integers = numbers.astype(np.int64)
            if numbers.dtype.kind != "f" or np.array_equal(integers, numbers):
                integers -= int(minimum)
                is_present = np.bincount(integers) > 0
                codes = (np.cumsum(is_present) - 1).take(integers)
                return codes, (np.flatnonzero(is_present) + int(minimum)).astype(numbers.dtype)
    distinct, codes = np.unique(numbers, return_inverse=True)
    return codes, distinct


def _factorize_objects(objects: list[object]) -> tuple[Array, list[object]]:
    """Return codes, and the distinct objects in order of first occurrence."""
    try:
        codes, first_indices = reduction.factorize_objects(objects)
    except TypeError as error:
        # scikit-learn's estimator checks match this wording.
        raise TypeError(f"each argument must be a string, a number or a date ({error})") from None
    return codes, [objects[index] for index in first_indices.tolist()]


def _drop_missing_entries(codes: Array, dictionary: list[CategoryValue | None]) -> tuple[Array, list[CategoryValue]]:
    """Remove None from `dictionary`, and renumber `codes` so that its rows get `MISSING_CODE`."""
    if None not in dictionary:
        return codes, cast(list[CategoryValue], dictionary)
    is_kept = np.array([value is not None for value in dictionary] + [False])  # MISSING_CODE selects the last entry
    new_code_by_code = np.where(is_kept, np.cumsum(is_kept) - 1, MISSING_CODE)
    return new_code_by_code.take(codes), [value for value in dictionary if value is not None]


def _convert_objects(objects: Sequence[object]) -> tuple[ValueType, list[CategoryValue | None]]:
    """Return the common type of `objects`, and their values with None for missing ones. Numbers may occur in text."""
    value_types: set[ValueType] = set()
    values: list[CategoryValue | None] = []
    for item in objects:
        if is_missing_value(item):
            values.append(None)
        else:
            value_type, value = convert_scalar(item)
            value_types.add(value_type)
            values.append(value)
    if value_types == {"number", "text"}:
        return "text", values
    if len(value_types) > 1:
        raise ValueError(f"it mixes values of several types: {', '.join(sorted(value_types))}")
    return value_types.pop() if value_types else "number", values


def is_missing_value(value: object) -> bool:
    # pandas.NA has no truth value. It is recognized by name, to avoid importing pandas.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def convert_scalar(value: object) -> tuple[ValueType, CategoryValue]:
    """Return the type and the canonical form of a value that is not missing."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        column = read_array_column(np.array([value]))
        return column.value_type, column.distinct_values[0]
    if isinstance(value, np.generic):
        value = value.item()
    if hasattr(value, "to_timestamp"):  # pandas.Period
        value = value.to_timestamp()
    match value:
        case bytes():
            return "text", value.decode(errors="backslashreplace")
        case bool():
            return "number", value
        case int():
            return "number", int(value)
        case complex():
            raise ValueError("Complex data not supported")
        case Number():
            number = float(cast(SupportsFloat, value))
            if EXACT_INTEGER_LIMIT <= abs(number) < np.inf:
                return "number", int(cast(SupportsInt, value))
            return "number", number
        case datetime.datetime():
            epoch = _EPOCH if value.utcoffset() is None else _EPOCH.replace(tzinfo=datetime.UTC)
            return "date", _convert_to_nanoseconds(value - epoch)
        case datetime.date():
            return "date", _convert_to_nanoseconds(value - _EPOCH.date())
        case datetime.time():
            return "time", _convert_to_nanoseconds(datetime.datetime.combine(_EPOCH, value, tzinfo=None) - _EPOCH)
        case datetime.timedelta():
            return "duration", _convert_to_nanoseconds(value)
        case str():
            return "text", str.__str__(value)  # bypasses a subclass's __str__, such as an Enum's
        case _:
            return "text", str(value)


def _convert_to_nanoseconds(duration: datetime.timedelta) -> int:
    seconds = duration.days * _SECONDS_PER_DAY + duration.seconds
    nanoseconds: int = getattr(duration, "nanoseconds", 0)  # pandas.Timedelta has them
    return seconds * _NANOSECONDS_PER_SECOND + duration.microseconds * _NANOSECONDS_PER_UNIT["us"] + nanoseconds
