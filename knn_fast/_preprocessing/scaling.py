"""Per-column scaling and feature weights, in the form in which the search applies them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from knn_fast._preprocessing.column_data import EXACT_INTEGER_LIMIT
from knn_fast._preprocessing.distributions import ColumnDistributions, fit_distributions
from knn_fast._typing import BoolArray, Float64Array, Int64Array
lazy from knn_fast._preprocessing.statistics import ColumnStatistics

# A range up to these fractions of a column's magnitude is the rounding error of a few arithmetic operations.
_FLOAT64_NOISE = 16 * 2.0**-52
_FLOAT32_NOISE = 4 * 2.0**-23
_MAX_FLOAT32_NOISE = 2.0**-10  # exact float64 values, such as 1000000.25 and 1000000.5, can be close float32 values too
_MAX_SCALED_NOISE = 2.0**-20
# Cancellation among float64 values of ordinary size leaves a few units of their last bit.
_MIN_RESIDUE, _MAX_RESIDUE = 2.0**-64, 2.0**-36
_RESIDUE_BITS = 5

type ColumnLabels = tuple[str | int, ...]
"""For each column its name or, if it has none, its index in the input."""


def describe_column(column_index: int, column_names: ColumnLabels | None) -> str:
    """Return the text that identifies a column in an error message."""
    return f"column {column_index}" if column_names is None else f"column {column_names[column_index]!r}"


class ColumnScaling(NamedTuple):
    """How the difference between two rows is computed in each column. The default is unscaled numeric columns.

    Each field has one entry per column. Scaling and feature weights are a single factor on the difference, not on the
    values, so rows keep their dtype and equal integer differences stay exactly equal.
    """

    factor: Float64Array | None = None
    """A numeric difference is ``|x - q| * factor``. A categorical one is ``factor`` if the codes differ, else 0."""

    origin: Float64Array | None = None
    """The value that scaling maps to 0. Only angular metrics use it: they compare ``(x - origin) * factor``."""

    categorical_mask: BoolArray | None = None
    """True for columns of category codes. Without `distributions`, NaN there differs from every value."""

    missing_distance: Float64Array | None = None
    """The numeric difference, including the factor, if either value is NaN. None or NaN makes NaN input an error."""

    column_names: ColumnLabels | None = None
    """For error messages."""

    distributions: ColumnDistributions | None = None
    """For missing="expected", which derives each difference from these. `missing_distance` then only permits NaN."""

    def describe_column(self, column_index: int) -> str:
        """Return the text that identifies a column in an error message."""
        return describe_column(column_index, self.column_names)


class VectorGroups(NamedTuple):
    """The matrix columns of each vector column. They share one divisor, which preserves the vector's geometry."""

    column_slices: list[slice]
    metric_name: str

    def compute_norm(self, divisors: Float64Array) -> float:
        """Return the shared divisor, with which a vector adds about as much to a distance as one scaled number."""
        if self.metric_name in ("manhattan", "gower"):
            return math.fsum(divisors)
        return float(divisors.max()) if self.metric_name == "chebyshev" else math.hypot(*divisors)


def needs_statistics(scale: str | None, metric_name: str) -> bool:
    """Return whether the scaling depends on the training values. Hamming distance tests only for equality."""
    return scale is not None and metric_name != "hamming"


def find_constant_columns(minimum: Float64Array, maximum: Float64Array) -> BoolArray:
    """Return the mask of the columns whose range is 0 or rounding error, as between 0.3 and 0.1 + 0.2.

    It depends only on the values, and not on their dtype, which may differ between partitions and after encoding.
    """
    with np.errstate(all="ignore"):
        value_range = maximum - minimum
        magnitude = np.maximum(-minimum, maximum)
        is_float32 = (minimum.astype(np.float32) == minimum) & (maximum.astype(np.float32) == maximum)
        float32_noise = np.minimum(_FLOAT32_NOISE * magnitude, _MAX_FLOAT32_NOISE)
        max_noise = np.where(is_float32, float32_noise, 0).clip(_FLOAT64_NOISE * magnitude)
        is_exact_integer = (minimum % 1 == 0) & (maximum % 1 == 0) & (magnitude <= EXACT_INTEGER_LIMIT)
        is_residue = _is_cancellation_residue(minimum) & _is_cancellation_residue(maximum)
    return is_residue | ~(value_range > np.where(is_exact_integer, 0, max_noise))


def _is_cancellation_residue(values: Float64Array) -> BoolArray:
    """Return the mask of zeros and of values such as 0.1 + 0.2 - 0.3. A tiny measurement has more significant bits."""
    magnitudes = np.abs(values)
    mantissas, _ = np.frexp(magnitudes)
    has_few_bits = np.ldexp(mantissas, _RESIDUE_BITS) % 1 == 0
    return np.asarray((magnitudes == 0) | (has_few_bits & (magnitudes >= _MIN_RESIDUE) & (magnitudes <= _MAX_RESIDUE)))


def compute_constant_range(minimum: Float64Array, maximum: Float64Array) -> Float64Array:
    """Return the range to assume for a constant column: 1, or more if its rounding error would still be significant."""
    return np.fmax((maximum - minimum) / _MAX_SCALED_NOISE, 1)


def fit_scaling(
    identity_scaling: ColumnScaling,
    scale: str,
    feature_weights: Float64Array,
    statistics: ColumnStatistics | None,
    vectors: VectorGroups,
) -> ColumnScaling:
    """Return `identity_scaling` with `scale` fitted to `statistics`, which is None unless `needs_statistics`."""
    if statistics is None:
        return identity_scaling._replace(missing_distance=feature_weights)
    # Categorical columns are not scaled. Neither are columns without values, which may be numeric or categorical.
    is_scaled = ~np.isnan(statistics.minimum)
    if identity_scaling.categorical_mask is not None:
        is_scaled &= ~identity_scaling.categorical_mask
    minimum = np.where(is_scaled, statistics.minimum, 0) + 0.0  # adding 0.0 converts -0.0 to 0.0
    maximum = np.where(is_scaled, statistics.maximum, 0) + 0.0
    infinite_columns = np.flatnonzero(np.isinf(minimum) | np.isinf(maximum))
    if len(infinite_columns):
        column_index = int(infinite_columns[0])
        raise ValueError(f"Input contains infinity in {identity_scaling.describe_column(column_index)}.")

    with np.errstate(all="ignore"):
        is_constant = find_constant_columns(minimum, maximum)
        value_range = np.where(is_constant, compute_constant_range(minimum, maximum), maximum - minimum)
        if scale == "minmax":
            origin, divisor = minimum, value_range
        elif scale == "minmax_symmetric":
            origin, divisor = minimum + value_range / 2, value_range / 2
        else:
            assert statistics.moments is not None
            origin, std = np.array([moments.compute_mean_and_std() for moments in statistics.moments]).T
            divisor = np.where(is_constant, value_range, std)
        origin = np.where(is_scaled, origin, 0)
        divisor = np.where(is_scaled, divisor, 1)
        for columns in vectors.column_slices:
            origin[columns] = 0
            if not is_constant[columns].all():  # then the range that is assumed for a constant column would dominate
                value_range[columns] *= ~is_constant[columns]
                divisor[columns] *= ~is_constant[columns]
            divisor[columns] = vectors.compute_norm(divisor[columns])
        factor = feature_weights / divisor
        missing_distance = feature_weights * (value_range / divisor)
    overflowing_columns = np.flatnonzero(~np.isfinite(factor) | ~np.isfinite(missing_distance))
    if len(overflowing_columns):
        column_index = int(overflowing_columns[0])
        raise ValueError(
            f"Cannot scale {identity_scaling.describe_column(column_index)}: with its range, {minimum[column_index]} "
            f"to {maximum[column_index]}, scale={scale!r} overflows float64."
        )
    return identity_scaling._replace(factor=factor, origin=origin, missing_distance=missing_distance)


def add_distributions(
    scaling: ColumnScaling, statistics: ColumnStatistics | None, category_counts: Mapping[int, Int64Array]
) -> ColumnScaling:
    """Return `scaling` under missing="expected". It is unchanged if no column can have a missing value."""
    if statistics is not None and statistics.moments is not None:
        assert scaling.factor is not None
        # A numeric column without values has no distribution. It would add the same amount to every distance.
        has_no_values = np.isnan(statistics.minimum)
        has_no_values[list(category_counts)] = False
        distributions = fit_distributions(len(has_no_values), statistics, category_counts)
        return scaling._replace(factor=np.where(has_no_values, 0, scaling.factor), distributions=distributions)
    if scaling.categorical_mask is None:
        return scaling
    return scaling._replace(distributions=fit_distributions(len(scaling.categorical_mask), None, category_counts))
