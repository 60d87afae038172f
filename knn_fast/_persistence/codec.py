"""Serialization of parameters and labels to JSON values and arrays, preserving their types.

A file can name only the types in the tables of this module, so loading never runs code that a file chooses.
"""

import datetime
import math
from collections.abc import Callable, KeysView, Mapping, ValuesView
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray
lazy import pandas

from knn_fast._persistence.archive import ARRAY_DTYPE_KINDS, NamedArrays, check_file_invariant

# The key of a tagged value, {"$": [type name, argument, ...]}. It is not an identifier, unlike every untagged key.
TYPE_TAG = "$"

_JSON_SCALAR_TYPES = {type(None), bool, int, str}
_PARAMS_PATH_PREFIX = "options/"


@dataclass(frozen=True, slots=True)
class TypeCodec:
    """`encode` maps a value to a list of simpler values, and `decode` takes those as its arguments."""

    encode: Callable[[Any], list[object]]
    decode: Callable[..., object]


def _get_time_zone_name(timestamp: datetime.datetime) -> str | None:
    """Return the name of a zoneinfo or pytz time zone. Any other zone is kept as an offset in the ISO 8601 text."""
    return getattr(timestamp.tzinfo, "key", None) or getattr(timestamp.tzinfo, "zone", None)


def _convert_time_zone(timestamp: datetime.datetime, zone_name: str | None) -> datetime.datetime:
    return timestamp if zone_name is None else timestamp.astimezone(ZoneInfo(zone_name))


def _decode_object_array(shape: list[int], *items: object) -> NDArray[np.object_]:
    check_file_invariant(max(shape, default=0) <= len(items), f"an array of {len(items)} values has shape {shape}")
    return np.fromiter(items, object, len(items)).reshape(shape)


# The keys are the types' qualified names, and are part of format 1.
_TYPE_CODECS = {
    "float": TypeCodec(lambda number: [repr(number)], float),
    "bytes": TypeCodec(lambda data: [data.hex()], bytes.fromhex),
    "tuple": TypeCodec(list, lambda *items: items),
    "set": TypeCodec(list, lambda *items: set(items)),
    "frozenset": TypeCodec(list, lambda *items: frozenset(items)),
    "dict": TypeCodec(lambda mapping: [list(pair) for pair in mapping.items()], lambda *pairs: dict(pairs)),
    "decimal.Decimal": TypeCodec(lambda number: [str(number)], Decimal),
    "fractions.Fraction": TypeCodec(
        lambda fraction: [fraction.numerator, fraction.denominator],
        lambda numerator, denominator: Fraction(numerator, denominator),
    ),
    "uuid.UUID": TypeCodec(lambda uuid: [str(uuid)], UUID),
    "datetime.date": TypeCodec(lambda date: [date.isoformat()], datetime.date.fromisoformat),
    "datetime.time": TypeCodec(lambda time: [time.isoformat()], datetime.time.fromisoformat),
    "datetime.timedelta": TypeCodec(
        lambda duration: [duration.days, duration.seconds, duration.microseconds], datetime.timedelta
    ),
    "datetime.datetime": TypeCodec(
        lambda timestamp: [timestamp.isoformat(), _get_time_zone_name(timestamp)],
        lambda text, zone_name: _convert_time_zone(datetime.datetime.fromisoformat(text), zone_name),
    ),
    "pandas.Timestamp": TypeCodec(
        lambda timestamp: [timestamp.isoformat(), _get_time_zone_name(timestamp), timestamp.unit],
        lambda text, zone_name, unit: _convert_time_zone(pandas.Timestamp(text).as_unit(unit), zone_name),
    ),
    "pandas.Timedelta": TypeCodec(
        lambda duration: [int(duration.asm8.view(np.int64)), duration.unit],
        lambda tick_count, unit: pandas.Timedelta(np.timedelta64(tick_count, unit)),
    ),
    "pandas.Period": TypeCodec(
        lambda period: [period.ordinal, period.freqstr],
        lambda ordinal, frequency: pandas.Period(ordinal=ordinal, freq=frequency),
    ),
    "pandas.Interval": TypeCodec(
        lambda interval: [interval.left, interval.right, interval.closed],
        lambda left, right, closed: pandas.Interval(left, right, closed),
    ),
    # NumPy values that .npy does not hold. `_get_type_name` assigns these names.
    "scalar": TypeCodec(lambda scalar: [np.asarray(scalar)], lambda array: array.reshape(())[()]),
    "objects": TypeCodec(lambda array: [list(array.shape), *array.flat], _decode_object_array),
    "strings": TypeCodec(lambda array: array.tolist(), lambda *items: np.array(items, "T")),
}
_ARRAY_TYPE_NAMES = {"O": "objects", "T": "strings"}


def serialize_value(value: object, path: str, arrays: NamedArrays) -> Any:
    """Return `value` as a JSON value. Its arrays are added to `arrays`, named after their `path` in the document."""
    if type(value) in _JSON_SCALAR_TYPES or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is list:
        if _has_only_json_scalars(value):
            return value
        return [serialize_value(item, f"{path}/{index}", arrays) for index, item in enumerate(value)]
    if type(value) is dict and all(type(key) is str and key.isidentifier() for key in value):
        prefix = f"{path}/" if path else ""
        return {key: serialize_value(item, prefix + key, arrays) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_DTYPE_KINDS:
        member_name = f"{path}.npy"
        arrays[member_name] = value
        return {TYPE_TAG: ["array", member_name]}
    type_name = _get_type_name(value)
    if type_name in _TYPE_CODECS:
        arguments = _TYPE_CODECS[type_name].encode(value)
        return {TYPE_TAG: [type_name, *serialize_value(arguments, path, arrays)]}
    return serialize_value(_convert_to_builtin_container(value, path), path, arrays)


def deserialize_value(serialized: object, arrays: NamedArrays) -> Any:
    """Invert `serialize_value`. Each array is removed from `arrays`, so that a file cannot refer to it many times."""
    if type(serialized) is list:
        if _has_only_json_scalars(serialized):
            return serialized
        return [deserialize_value(item, arrays) for item in serialized]
    if type(serialized) is not dict:
        return serialized
    if TYPE_TAG not in serialized:
        return {key: deserialize_value(item, arrays) for key, item in serialized.items()}
    type_name, *arguments = serialized[TYPE_TAG]
    if type_name == "array":
        member_name = arguments[0]
        check_file_invariant(member_name in arrays, f"{member_name!r} is missing")
        return arrays.pop(member_name)
    check_file_invariant(type_name in _TYPE_CODECS, f"it holds a value of the unknown type {type_name!r}")
    return _TYPE_CODECS[type_name].decode(*deserialize_value(arguments, arrays))


def _has_only_json_scalars(items: list[object]) -> bool:
    return set(map(type, items)) <= _JSON_SCALAR_TYPES


def _get_type_name(value: object) -> str:
    """Return the key that the type of `value` has in `_TYPE_CODECS`, if it is supported."""
    if isinstance(value, np.generic):
        return "scalar"
    if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_TYPE_NAMES:
        return _ARRAY_TYPE_NAMES[value.dtype.kind]
    package_name = type(value).__module__.partition(".")[0]
    return f"{package_name}.{type(value).__name__}".removeprefix("builtins.")


def _convert_to_builtin_container(value: object, path: str) -> object:
    """Convert a parameter such as a range or a pandas Series to a list, dict or array. Raise for any other value."""
    entry_name = path.removeprefix(_PARAMS_PATH_PREFIX).partition("/")[0]
    if callable(value):
        raise ValueError(
            f"Cannot save a model whose {entry_name} holds a callable, {value!r}: a model file holds no code, so that "
            "it is safe to load. Use a built-in choice, or pickle the model (a lambda needs cloudpickle)."
        )
    if path.startswith(_PARAMS_PATH_PREFIX) and not isinstance(value, np.ndarray):
        if isinstance(value, Mapping) or hasattr(value, "items"):
            return dict(value.items())
        if hasattr(value, "__array__"):
            return np.asarray(value)
        if isinstance(value, range | KeysView | ValuesView):
            return list(value)
    raise ValueError(
        f"Cannot save a model with a {type(value).__name__}, {value!r}, in its {entry_name}: restoring it would "
        "require code, and a model file holds none. Use strings or numbers, or pickle the model."
    )
