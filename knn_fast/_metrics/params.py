"""Combines a metric with a column scaling into the constants from which src/distance/ computes exact distances."""

import math
import sys
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knn_fast._metrics.haversine import Sphere, resolve_sphere
from knn_fast._metrics.registry import COMPILED_METRICS, BoundKind, Metric
from knn_fast._preprocessing import ColumnScaling
from knn_fast._preprocessing.distributions import ColumnDistributions
from knn_fast._typing import BoolArray, Float64Array

MAX_DIFFERENCE = 1e150  # its square, summed over millions of columns, is still finite
MAX_CACHED_PARAMS = 16
MAX_CACHED_COLUMNS = 4096
MIN_FACTOR_DIVISOR = 1e-157  # keeps MAX_DIFFERENCE / factor finite


class MetricParams(NamedTuple):
    """The kernels read these fields by name. Each 1-D array has one entry for each column."""

    kind: str
    bound: BoundKind | None
    factor: Float64Array
    origin: Float64Array
    categorical: BoolArray
    missing_distance: Float64Array
    """The difference if the query's value is NaN. NaN here makes NaN in a query or a row an error."""
    distributions: ColumnDistributions | None
    """These give the difference if only the row's value is NaN. If None, that is `missing_distance` too."""
    max_magnitude: Float64Array
    """The largest absolute value that cannot overflow the distance."""
    is_scaled: bool
    has_categorical_or_nan: bool
    """Whether the training rows need the general distance computation."""
    power: float
    divisor: float
    inverse_covariance: Float64Array | None
    sphere: Sphere


def build_metric_params(metric: Metric, scaling: ColumnScaling, column_count: int) -> MetricParams:
    """Validate a compiled metric against `scaling`, and multiply its weights into the column factors."""
    if is_unscaled(metric, scaling) and column_count <= MAX_CACHED_COLUMNS:
        return _get_unscaled_params(metric.name, column_count)
    return _compute_metric_params(metric, scaling, column_count)


def is_unscaled(metric: Metric, scaling: ColumnScaling) -> bool:
    """Return whether the distance depends only on the metric's name: all columns are unscaled numbers."""
    has_factors = scaling.factor is not None or scaling.origin is not None
    has_mixed_columns = scaling.categorical_mask is not None or scaling.missing_distance is not None
    return not (metric.params or has_factors or has_mixed_columns or scaling.distributions is not None)


@lru_cache(MAX_CACHED_PARAMS)
def _get_unscaled_params(metric_name: str, column_count: int) -> MetricParams:
    """Building them is a tenth of a small fit. Their arrays are shared, and so are read-only."""
    params = _compute_metric_params(Metric(metric_name, {}), ColumnScaling(), column_count)
    for value in params:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    return params


def _compute_metric_params(metric: Metric, scaling: ColumnScaling, column_count: int) -> MetricParams:
    definition = COMPILED_METRICS[metric.name]
    kind = definition.kind
    factor = np.ones(column_count) if scaling.factor is None else scaling.factor
    categorical = np.zeros(column_count, bool) if scaling.categorical_mask is None else scaling.categorical_mask
    missing_distance = scaling.missing_distance
    if missing_distance is None or definition.input_kind != "mixed":
        missing_distance = np.full(column_count, np.nan)
    if scaling.categorical_mask is not None and categorical.any():
        if definition.input_kind != "mixed":
            column = scaling.describe_column(int(categorical.argmax()))
            raise ValueError(
                f"The {metric.name} metric needs numbers, but {column} is categorical. "
                "Use euclidean, manhattan, gower or hamming."
            )
        missing_distance = np.where(categorical, factor, missing_distance)
    if definition.input_kind == "unscaled" and (factor != 1).any():
        raise ValueError(f"The {kind} metric takes neither scaling nor feature_weights")
    if kind == "nan_euclidean":
        missing_distance = np.zeros(column_count)
    if definition.compares_equality:
        categorical = np.ones(column_count, bool)

    power = float(metric.params.get("p", definition.power))
    total_weight = float(column_count)
    if "w" in metric.params:
        weights = _get_per_column_param(metric, "w", column_count)
        weight_factor = _compute_weight_factor(metric, weights, power)
        factor = factor * weight_factor
        missing_distance = missing_distance * weight_factor
        total_weight = float(weights.sum())
    if metric.name == "seuclidean":
        variances = _get_per_column_param(metric, "V", column_count)
        if not variances.all():
            column = scaling.describe_column(int(variances.argmin()))
            raise ValueError(f"V is 0 for {column}: seuclidean cannot divide by it")
        factor = factor / np.sqrt(variances)
        missing_distance = missing_distance / np.sqrt(variances)

    has_missing_rule = definition.input_kind == "mixed" and kind != "nan_euclidean" and not definition.compares_equality
    distributions = scaling.distributions if has_missing_rule else None
    if distributions is not None:  # the root mean square difference between two training rows
        mismatch_distance = np.sqrt(distributions.compute_mismatch_probabilities()) * factor
        pair_distance = np.where(categorical, mismatch_distance, distributions.std * factor * math.sqrt(2))
        missing_distance = np.where(np.isnan(missing_distance), np.nan, pair_distance)

    inverse_covariance = compute_inverse_covariance(metric, column_count) if kind == "mahalanobis" else None
    sphere = resolve_sphere(metric.params) if kind == "haversine" else Sphere()
    return MetricParams(
        kind=kind,
        bound=definition.bound,
        factor=factor,
        origin=np.zeros(column_count) if scaling.origin is None else scaling.origin,
        categorical=categorical,
        missing_distance=missing_distance,
        distributions=distributions,
        max_magnitude=_compute_max_magnitude(kind, factor, categorical, inverse_covariance, sphere),
        is_scaled=scaling.origin is not None or bool((factor != 1).any()),
        has_categorical_or_nan=bool(categorical.any()),
        power=power,
        divisor=total_weight if kind == "mean_abs_diff" else 1.0,
        inverse_covariance=inverse_covariance,
        sphere=sphere,
    )


def _compute_weight_factor(metric: Metric, weights: Float64Array, power: float) -> Float64Array:
    """Return the factors on the differences that give each summand its weight."""
    if power == math.inf:
        return (weights > 0).astype(np.float64)
    if power in (1, 2) or metric.uses_numpy_power:  # NumPy rounds the first two correctly
        return weights ** (1 / power)
    return np.array([weight ** (1 / power) for weight in weights])  # only NumPy's scalars always use the C library


def compute_inverse_covariance(metric: Metric, column_count: int) -> Float64Array:
    """Return the Mahalanobis matrix. `fit_metric` always sets "VI", but a format 1 model may have only "V"."""
    if "VI" in metric.params:
        return get_matrix_param(metric, "VI", column_count)
    return np.asarray(np.linalg.inv(get_matrix_param(metric, "V", column_count)), np.float64)


def get_matrix_param(metric: Metric, key: str, column_count: int) -> Float64Array:
    """Return the validated matrix `metric.params[key]`."""
    if key not in metric.params:
        raise ValueError("The mahalanobis metric needs metric_params={'VI': inverse covariance} or {'V': covariance}")
    matrix = np.atleast_2d(np.asarray(metric.params[key], np.float64))
    if matrix.shape != (column_count, column_count) or not np.isfinite(matrix).all():
        raise ValueError(
            f"metric_params[{key!r}] must be a finite {column_count} x {column_count} matrix, not {matrix.shape}"
        )
    return matrix


def _compute_max_magnitude(
    kind: str, factor: Float64Array, categorical: BoolArray, inverse_covariance: Float64Array | None, sphere: Sphere
) -> Float64Array:
    if kind == "haversine":
        if len(factor) != 2:
            raise ValueError(f"The haversine metric needs 2 columns, latitude and longitude, not {len(factor)}")
        return sphere.compute_max_magnitude()
    max_magnitude = np.where(categorical, sys.float_info.max, MAX_DIFFERENCE / np.maximum(factor, MIN_FACTOR_DIVISOR))
    if inverse_covariance is not None:  # the matrix also scales the differences
        max_magnitude /= np.sqrt(np.abs(inverse_covariance).sum(axis=0).clip(1))
    return max_magnitude


def _get_per_column_param(metric: Metric, key: str, column_count: int) -> Float64Array:
    if key not in metric.params:
        raise ValueError(f"The {metric.name} metric needs metric_params={{{key!r}: ...}}")
    values = np.asarray(metric.params[key], np.float64)
    if values.shape != (column_count,):
        raise ValueError(
            f"metric_params[{key!r}] needs one number for each of {column_count} columns, not {values.shape}"
        )
    if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise ValueError(f"metric_params[{key!r}] cannot contain negative, infinite or NaN values, or only zeros")
    return values
