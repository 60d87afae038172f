"""The steps of a dense build that precede planning: conversion, deduplication and the choice of an embedding."""

import math
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._metrics.embedding import ColumnRanges, Embedding, build_embedding, needs_column_ranges
from knn_fast._metrics.params import MetricParams, build_metric_params
from knn_fast._search.duplicates import find_representatives, select_indexed_rows
from knn_fast._search.invalid_values import TRAINING_INPUT_NAME, ValueValidator
from knn_fast._search.kernel_arrays import to_kernel_array
from knn_fast._search.params import BuildParams
from knn_fast._typing import Array, Float64Array, Int32Array
from knn_fast._utils.threads import run_tasks, split_range

EMBEDDING_SAMPLE_SIZE = 33
MAX_BUCKET_COUNT = 64
MAX_BYTE_COLUMN_BUCKET_COUNT = 8  # keeps the index of one-byte input small in proportion
RANGE_ROW_OVERHEAD_BYTES = 16


class DenseDataset(NamedTuple):
    rows: Array
    input_row_bytes: int
    """The size of a row before conversion to a kernel dtype."""
    indexed_row_ids: Int32Array
    representatives: Int32Array | None
    metric_params: MetricParams
    embedding: Embedding
    nan_fractions: Float64Array
    """For each column. It is empty if no row has NaN."""
    validator: ValueValidator
    is_validated: bool
    """If False, the index build checks each row as it copies it, which saves a pass."""


def prepare_dense_dataset(input_rows: Array, params: BuildParams) -> DenseDataset:
    rows = to_kernel_array(input_rows, params.n_jobs)
    column_count = rows.shape[1]
    metric_params = build_metric_params(params.metric, params.scaling, column_count)
    validator = ValueValidator(
        params.scaling, metric_params.kind, metric_params.max_magnitude, np.isnan(metric_params.missing_distance)
    )
    representatives = find_representatives(rows, params.eligible_row_ids, params.n_jobs)
    indexed_row_ids = select_indexed_rows(params.eligible_row_ids, representatives)

    sample = rows[kernels.sample_stratified(indexed_row_ids, EMBEDDING_SAMPLE_SIZE)].astype(np.float64)
    ranges = None
    nan_fractions = np.empty(0)
    if needs_column_ranges(metric_params) or not (np.abs(sample) <= metric_params.max_magnitude).all():
        ranges = compute_validated_ranges(rows, validator, params.n_jobs)
        if ranges.nan_count.any():
            nan_fractions = ranges.nan_count / len(rows)
            metric_params = metric_params._replace(has_categorical_or_nan=True)
    max_squared_norm = None
    if metric_params.bound == "augmented":
        max_squared_norm = _compute_max_squared_norm(rows, validator, params.n_jobs)
    max_bucket_count = MAX_BYTE_COLUMN_BUCKET_COUNT if input_rows.itemsize == 1 else MAX_BUCKET_COUNT
    return DenseDataset(
        rows=rows,
        input_row_bytes=input_rows.itemsize * column_count,
        indexed_row_ids=indexed_row_ids,
        representatives=representatives,
        metric_params=metric_params,
        embedding=build_embedding(metric_params, sample, ranges, max_bucket_count, max_squared_norm),
        nan_fractions=nan_fractions,
        validator=validator,
        is_validated=ranges is not None,
    )


def _compute_max_squared_norm(rows: Array, validator: ValueValidator, n_jobs: int | None) -> float:
    """Return the largest squared norm of a training row. If it is not finite, raise the error for an invalid value."""
    row_ranges = split_range(len(rows), rows[0].nbytes + RANGE_ROW_OVERHEAD_BYTES, n_jobs)
    maximums = np.empty(len(row_ranges))

    def measure_range(range_index: int) -> None:
        maximums[range_index] = kernels.compute_max_squared_norm(rows[row_ranges[range_index]])

    run_tasks(measure_range, len(row_ranges), n_jobs)
    max_squared_norm = float(maximums.max())
    if math.isinf(max_squared_norm):
        compute_validated_ranges(rows, validator, n_jobs)
    return max_squared_norm


def compute_validated_ranges(rows: Array, validator: ValueValidator, n_jobs: int | None) -> ColumnRanges:
    """Return the range of each column of the training rows, or raise a ValueError for the first invalid value."""
    row_ranges = split_range(len(rows), rows[0].nbytes + RANGE_ROW_OVERHEAD_BYTES, n_jobs)
    statistics = np.empty((len(ColumnRanges._fields), len(row_ranges), rows.shape[1]))

    def measure_range(range_index: int) -> None:
        statistics[:, range_index] = kernels.compute_column_ranges(rows[row_ranges[range_index]])

    run_tasks(measure_range, len(row_ranges), n_jobs)
    minimums, maximums, nan_counts = statistics
    is_too_large = np.maximum(-minimums, maximums) > validator.max_magnitude
    is_invalid = is_too_large | ((nan_counts > 0) & validator.rejects_nan)
    if is_invalid.any():
        row_range = row_ranges[is_invalid.any(axis=1).argmax()]
        validator.validate_dense(rows[row_range], TRAINING_INPUT_NAME, row_range.start)
    return ColumnRanges(minimums.min(axis=0), maximums.max(axis=0), nan_counts.sum(axis=0))
