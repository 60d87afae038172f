"""Each column's contribution to a distance: its summand in the metric's sum, as a fraction of that sum.

All functions take pairs: row i of `rows` is compared with row i of `queries`.
"""

from collections.abc import Callable

import numpy as np

from knn_fast._metrics.params import MetricParams
from knn_fast._metrics.registry import ContributionKind
from knn_fast._typing import Array, Float64Array


def compute_contributions(kind: ContributionKind, params: MetricParams, rows: Array, queries: Array) -> Float64Array:
    """Return an array of shape (pairs, columns). Each array row sums to 1, or is all 0 for an exact match."""
    summands = _SUMMAND_FUNCTIONS[kind](params, rows.astype(np.float64), queries.astype(np.float64))
    return _divide_rows(summands, summands.sum(axis=1))


def _divide_rows(values: Float64Array, divisors: Float64Array) -> Float64Array:
    """Divide each array row by its divisor. A divisor of 0 gives zeros."""
    return np.asarray(values / np.where(divisors == 0, np.inf, divisors)[:, None])


def _normalize_by_maximum(values: Float64Array) -> Float64Array:
    """Scale each array row to a maximum magnitude of 1.

    Contributions are invariant to this scaling, and after it the largest power can neither overflow nor underflow.
    """
    return _divide_rows(values, np.abs(values).max(axis=1))


def _compute_normalized_differences(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    differences = np.where(params.categorical, rows != queries, np.abs(rows - queries)) * params.factor
    is_missing = np.isnan(rows) | np.isnan(queries)
    if is_missing.any():
        differences = np.where(is_missing, _compute_missing_differences(params, queries), differences)
    return _normalize_by_maximum(differences)


def _compute_missing_differences(params: MetricParams, queries: Float64Array) -> Float64Array:
    """Return each column's difference between a query and a row, if either value is NaN."""
    distributions = params.distributions
    if distributions is None:
        return params.missing_distance
    differences = np.hypot((queries - distributions.mean) * params.factor, distributions.std * params.factor)
    for column in np.flatnonzero(params.categorical).tolist():
        frequencies = distributions.get_frequencies(column)
        codes = queries[:, column]
        is_known = (codes >= 0) & (codes < len(frequencies))
        match_probabilities = np.zeros(len(codes))
        match_probabilities[is_known] = frequencies[codes[is_known].astype(np.intp)]
        differences[:, column] = np.sqrt(1 - match_probabilities) * params.factor[column]
    return np.where(np.isnan(queries), params.missing_distance, differences)


def _compute_power_summands(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    return np.asarray(_compute_normalized_differences(params, rows, queries) ** params.power)


def _compute_maximum_summands(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    """Return 1 for the columns that attain the maximum difference, and 0 for the others."""
    return np.floor(_compute_normalized_differences(params, rows, queries))


def _compute_unit_vectors(params: MetricParams, rows: Float64Array) -> Float64Array:
    vectors = (rows - params.origin) * params.factor
    if params.kind == "correlation":
        vectors = vectors - vectors[:, :1]  # so that a constant row becomes exactly zero
        vectors -= vectors.mean(axis=1, keepdims=True)
    vectors = _normalize_by_maximum(vectors)
    return _divide_rows(vectors, np.linalg.norm(vectors, axis=1))


def _compute_angular_summands(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    """One minus the cosine is half the squared Euclidean distance between the unit vectors."""
    return np.square(_compute_unit_vectors(params, rows) - _compute_unit_vectors(params, queries))


def _compute_mahalanobis_summands(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    assert params.inverse_covariance is not None
    differences = _normalize_by_maximum((rows - queries) * params.factor)
    return np.asarray(differences * (differences @ params.inverse_covariance))


def _compute_haversine_summands(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    latitude = params.sphere.latitude_column
    longitude = 1 - latitude
    rows, queries = rows * params.sphere.radians_per_unit, queries * params.sphere.radians_per_unit
    summands = np.square(np.sin((rows - queries) / 2))
    summands[:, longitude] *= np.cos(rows[:, latitude]) * np.cos(queries[:, latitude])
    return np.asarray(summands)


def _compute_binary_summands(params: MetricParams, rows: Float64Array, queries: Float64Array) -> Float64Array:
    return np.asarray((rows != 0) != (queries != 0), np.float64)


_SUMMAND_FUNCTIONS: dict[ContributionKind, Callable[[MetricParams, Float64Array, Float64Array], Float64Array]] = {
    "power": _compute_power_summands,
    "maximum": _compute_maximum_summands,
    "angular": _compute_angular_summands,
    "mahalanobis": _compute_mahalanobis_summands,
    "haversine": _compute_haversine_summands,
    "binary": _compute_binary_summands,
}
