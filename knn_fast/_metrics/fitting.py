"""The metric parameters that `fit` derives from the training data. They are stored, so `load` never derives them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Protocol

import numpy as np

from knn_fast._metrics.registry import Metric
from knn_fast._preprocessing import ColumnScaling, TableEncoder
from knn_fast._preprocessing.scaling import compute_constant_range, find_constant_columns
from knn_fast._typing import BoolArray, Float64Array, Matrix
from knn_fast._utils.float_environment import preserve_subnormals
lazy from knn_fast._metrics.covariance import (
    SingularMatrixError,
    combine_digit_products,
    invert_matrix,
    sum_digit_products,
)
lazy from knn_fast._metrics.haversine import is_longitude_first
lazy from knn_fast._metrics.params import get_matrix_param
lazy from knn_fast._preprocessing.statistics import ColumnStatistics, compute_matrix_statistics

_MIN_CORRELATION_PIVOT = 1e-12  # below this, what earlier columns leave unexplained is rounding error


class PartitionMapper(Protocol):
    def __call__[ResultT](self, function: Callable[[Matrix], ResultT], /) -> Sequence[ResultT]:
        """Apply `function` to each partition of the encoded training rows."""


def fit_metric(metric: Metric, encoder: TableEncoder, rows: Matrix) -> Metric:
    """Return `metric` with the parameters that depend on the training data. Estimated ones are estimated again."""
    return fit_partitioned_metric(metric, encoder, lambda function: [function(rows)])


@preserve_subnormals
def fit_partitioned_metric(metric: Metric, encoder: TableEncoder, map_partitions: PartitionMapper) -> Metric:
    """`fit_metric` for rows in several partitions. The result does not depend on the partitioning."""
    params = metric.params
    needs_estimate = metric.is_estimated or not params
    if metric.name == "seuclidean" and needs_estimate:
        return metric._replace(params={"V": _estimate_variances(encoder, map_partitions)}, is_estimated=True)
    if metric.name == "mahalanobis" and needs_estimate:
        return metric._replace(params={"VI": _estimate_inverse_covariance(encoder, map_partitions)}, is_estimated=True)
    if metric.name == "mahalanobis" and "VI" not in params:
        covariance = get_matrix_param(metric, "V", encoder.column_count)
        return metric._replace(params=params | {"VI": invert_matrix(covariance)})
    needs_order = metric.name == "haversine" and "latitude_column" not in params
    if needs_order and is_longitude_first(encoder.scaling.column_names):
        return metric._replace(params=params | {"latitude_column": 1})
    return metric


def _estimate_variances(encoder: TableEncoder, map_partitions: PartitionMapper) -> Float64Array:
    """Return the sample variances of the scaled columns. A categorical or constant column gets 1."""
    statistics = _merge_statistics(map_partitions(partial(compute_matrix_statistics, with_moments=True)))
    is_constant = find_constant_columns(statistics.minimum, statistics.maximum)
    with np.errstate(all="ignore"):
        scale_factor = _get_scale_factor(encoder)
        constant_range = compute_constant_range(statistics.minimum * scale_factor, statistics.maximum * scale_factor)
        variances = np.square(np.where(is_constant, constant_range, _compute_sample_std(statistics) * scale_factor))
    # An infinite variance comes from a value that the index rejects, with its location.
    is_estimated = np.isfinite(variances) & _find_used_numeric_columns(encoder.scaling, len(variances))
    return np.where(is_estimated, variances, 1)


def _estimate_inverse_covariance(encoder: TableEncoder, map_partitions: PartitionMapper) -> Float64Array:
    """Return the inverse sample covariance of the scaled columns. A constant or unused column is left uncorrelated."""
    statistics = _merge_statistics(map_partitions(_compute_dense_statistics))
    assert statistics.moments is not None
    minimum, maximum = statistics.minimum, statistics.maximum
    is_used = _find_used_numeric_columns(encoder.scaling, len(minimum)) & ~find_constant_columns(minimum, maximum)
    mean = np.array([moments.compute_mean_and_std()[0] for moments in statistics.moments])
    max_deviation = np.where(is_used, np.maximum(maximum - mean, mean - minimum), 1)
    products = reduce(np.add, map_partitions(partial(sum_digit_products, mean=mean, max_deviation=max_deviation)))

    columns = np.flatnonzero(is_used)
    gram_matrix = combine_digit_products(products)[np.ix_(columns, columns)]
    norms = np.sqrt(gram_matrix.diagonal())
    try:
        inverse_correlation = invert_matrix(gram_matrix / norms / norms[:, None], _MIN_CORRELATION_PIVOT)
    except SingularMatrixError as error:
        column = encoder.scaling.describe_column(int(columns[error.column]))
        raise ValueError(
            f"Cannot estimate the mahalanobis matrix: in the training data {column} is a linear combination of earlier "
            "columns. Drop it, or use metric='seuclidean'."
        ) from None
    with np.errstate(all="ignore"):
        scale_factor = _get_scale_factor(encoder)
        std = (_compute_sample_std(statistics) * scale_factor)[columns]
        constant_range = compute_constant_range(minimum * scale_factor, maximum * scale_factor)
        inverse_covariance = np.diag(1 / np.square(constant_range))
        inverse_covariance[np.ix_(columns, columns)] = inverse_correlation / std / std[:, None]
    return inverse_covariance


def _compute_dense_statistics(rows: Matrix) -> ColumnStatistics:
    if not isinstance(rows, np.ndarray):
        raise ValueError("Metric 'mahalanobis' not valid for sparse input")
    return compute_matrix_statistics(rows, with_moments=True)


def _merge_statistics(partition_statistics: Sequence[ColumnStatistics]) -> ColumnStatistics:
    return reduce(ColumnStatistics.merge, partition_statistics)


def _compute_sample_std(statistics: ColumnStatistics) -> Float64Array:
    """Return the standard deviations with n - 1 degrees of freedom, as SciPy estimates them."""
    assert statistics.moments is not None
    counts = np.array([moments.value_count for moments in statistics.moments])
    population_std = np.array([moments.compute_mean_and_std()[1] for moments in statistics.moments])
    return np.asarray(population_std * np.sqrt(counts / np.maximum(counts - 1, 1)))


def _get_scale_factor(encoder: TableEncoder) -> Float64Array | float:
    """Return the column factors without the feature weights, which standardization must not cancel."""
    factor, weights = encoder.scaling.factor, encoder.feature_weights
    if factor is None:
        return 1.0
    return factor if weights is None else factor / np.where(weights > 0, weights, 1)


def _find_used_numeric_columns(scaling: ColumnScaling, column_count: int) -> BoolArray:
    is_used = np.ones(column_count, bool) if scaling.factor is None else scaling.factor > 0
    return is_used if scaling.categorical_mask is None else is_used & ~scaling.categorical_mask
