"""pandas periods, which Parquet stores as integer counts of a frequency since 1970."""

import json
import re

import numpy as np
import pyarrow as pa

_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
_FIRST_WEEK_START = -10  # Week 0 of the frequency W-SUN starts on 1969-12-22.
_NUMPY_UNITS = {"M": "M", "D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_NUMPY_UNITS |= {"H": "h", "T": "m", "S": "s"}  # As pandas wrote them before version 2.2.


def get_period_frequency(field: pa.Field) -> str | None:
    """Return the frequency of a period column. Arrow has a type for it only once pandas has registered one."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def convert_periods(periods: pa.Array, frequency: str, name: str) -> pa.Array:
    """Return the start of each period of the column `name`."""
    ordinals = periods.storage if isinstance(periods, pa.ExtensionArray) else periods
    match re.sub(r"^\d+", "", frequency).split("-"):  # A multiple, such as 2M, is also counted in the base unit.
        case ["Y" | "A" | "Q" as base, last_month]:
            unit, step, offset = "M", 3 if base == "Q" else 12, _MONTHS.index(last_month) + 1 - len(_MONTHS)
        case ["W", last_weekday]:
            unit, step, offset = "D", len(_WEEKDAYS), _FIRST_WEEK_START + _WEEKDAYS.index(last_weekday)
        case [base] if base in _NUMPY_UNITS:
            unit, step, offset = _NUMPY_UNITS[base], 1, 0
        case _:
            raise ValueError(
                f"Column {name!r} has the unsupported period frequency {frequency!r}. "
                "Save it as timestamps, or pass it to --ignore."
            )
    starts = (ordinals.fill_null(0).to_numpy() * step + offset).astype(f"datetime64[{unit}]")
    return pa.array(starts.astype("datetime64[us]"), mask=np.asarray(ordinals.is_null()))
