"""Locates the first NaN, infinite or too large value in an input, and reports it by row and column."""

import math
from typing import NamedTuple, Never

import numpy as np

from knn_fast._metrics.params import MAX_DIFFERENCE
from knn_fast._metrics.registry import COMPILED_METRICS
from knn_fast._preprocessing import ColumnScaling
from knn_fast._typing import Array, BoolArray, Float64Array

TRAINING_INPUT_NAME = "the training data"
QUERY_INPUT_NAME = "the queries"

_MAX_LATITUDE_DEGREES = 90


class ValueValidator(NamedTuple):
    """Each array has one entry for each column, or a single entry for all columns.

    The methods raise a ValueError that names `input_name` and counts rows from `first_row`. They are slow, so callers
    first run a cheaper test.
    """

    scaling: ColumnScaling
    metric_label: str
    max_magnitude: Float64Array
    rejects_nan: BoolArray

    def validate_dense(self, rows: Array, input_name: str, first_row: int) -> None:
        value_index = _find_invalid_value(rows, self.max_magnitude, self.rejects_nan)
        if value_index is not None:
            row, column = divmod(value_index, rows.shape[1])
            self._raise_error(float(rows[row, column]), input_name, first_row + row, column)

    def validate_csr(self, row_offsets: Array, columns: Array, values: Array, input_name: str, first_row: int) -> None:
        max_magnitude = self.max_magnitude.take(columns, mode="clip")
        rejects_nan = self.rejects_nan.take(columns, mode="clip")
        value_index = _find_invalid_value(values, max_magnitude, rejects_nan)
        if value_index is not None:
            row = int(row_offsets.searchsorted(value_index, "right")) - 1
            self._raise_error(float(values[value_index]), input_name, first_row + row, int(columns[value_index]))

    def _raise_error(self, value: float, input_name: str, row: int, column: int) -> Never:
        location = f"{self.scaling.describe_column(column)} of {input_name} (row {row})"
        max_magnitude = float(self.max_magnitude.take(column, mode="clip"))
        raise ValueError(_describe_invalid_value(value, location, self.metric_label, max_magnitude))


def _find_invalid_value(values: Array, max_magnitude: Float64Array, rejects_nan: BoolArray) -> int | None:
    """Return the flat index of the first invalid value."""
    is_invalid = (np.isnan(values) & rejects_nan) | (values > max_magnitude) | (values < -max_magnitude)
    return int(is_invalid.argmax()) if is_invalid.any() else None


def _describe_invalid_value(value: float, location: str, metric_label: str, max_magnitude: float) -> str:
    if math.isnan(value):
        if any(metric.kind == metric_label and metric.input_kind == "mixed" for metric in COMPILED_METRICS.values()):
            remedy = 'Impute it, or use an estimator, such as NearestNeighbors, with scale="minmax".'
        else:
            remedy = f"The {metric_label} metric does not support missing values: impute it."
        return f"Input contains NaN in {location}. {remedy}"
    if math.isinf(value):
        return f"Input contains infinity in {location}. Replace it with a finite number."
    if metric_label == "haversine":
        message = f"Input contains {value:g} in {location}, but haversine takes latitude and longitude"
        if max_magnitude >= _MAX_LATITUDE_DEGREES:
            return (
                f"{message} of at most 90 and 360 degrees. If the longitude comes first, set the metric parameter "
                "latitude_column to 1."
            )
        return (
            f"{message}, in that order, in radians. Convert degrees with numpy.radians, or set the metric parameter "
            "unit to 'degrees'."
        )
    return (
        f"Input contains {value:g} in {location}, a value too large to square safely (the limit is "
        f"{MAX_DIFFERENCE:g}, after scaling). Scale the data down."
    )
