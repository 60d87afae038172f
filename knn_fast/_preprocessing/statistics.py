"""Column minima, maxima and moments that are bit-identical for any order and partitioning of the rows.

The moments are exact, and are held in Python integers.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._typing import Array, CsrMatrix, Float64Array, Matrix

_FRACTION_BITS = 1074  # every float64 is an integer multiple of 2**-1074
_BLOCK_ROWS = 2**16
_BLOCK_COLUMNS = 8  # one cache line of a float64 row
_REDUCTION_ROW_LENGTH = 1024


class ExactMoments(NamedTuple):
    """Exact sums over a column's finite values, in fixed point."""

    value_count: int = 0
    total: int = 0
    """In units of 2**-1074."""
    sum_of_squares: int = 0
    """In units of 2**-2148."""

    def merge(self, other: ExactMoments) -> ExactMoments:
        return ExactMoments(
            self.value_count + other.value_count, self.total + other.total, self.sum_of_squares + other.sum_of_squares
        )

    def compute_mean_and_std(self) -> tuple[float, float]:
        divisor = max(self.value_count, 1) << _FRACTION_BITS
        scaled_std = math.isqrt(self.value_count * self.sum_of_squares - self.total**2)
        return self.total / divisor, scaled_std / divisor


class ColumnStatistics(NamedTuple):
    """Each field has one entry per column. The minimum and maximum of a column without values are NaN."""

    minimum: Float64Array
    maximum: Float64Array
    moments: tuple[ExactMoments, ...] | None

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        moments = None
        if self.moments is not None and other.moments is not None:
            moments = tuple(map(ExactMoments.merge, self.moments, other.moments, strict=True))
        return ColumnStatistics(np.fmin(self.minimum, other.minimum), np.fmax(self.maximum, other.maximum), moments)


def compute_column_statistics(columns: Iterable[Array], with_moments: bool) -> ColumnStatistics:
    """Return the statistics of 1-D arrays, which may differ in length."""
    minima, maxima, moments = [], [], []
    for column in columns:
        minima.append(np.fmin.reduce(column) if len(column) else np.nan)
        maxima.append(np.fmax.reduce(column) if len(column) else np.nan)
        if with_moments:
            moments.append(_compute_moments(column))
    return ColumnStatistics(
        np.array(minima, np.float64), np.array(maxima, np.float64), tuple(moments) if with_moments else None
    )


def compute_matrix_statistics(matrix: Matrix, with_moments: bool) -> ColumnStatistics:
    """Return the statistics of the columns of a dense or sparse matrix."""
    row_count, column_count = matrix.shape
    if row_count == 0:
        return compute_column_statistics([np.empty(0)] * column_count, with_moments)
    if isinstance(matrix, np.ndarray):
        moments = tuple(_compute_dense_moments(matrix)) if with_moments else None
        return ColumnStatistics(_reduce_rows(np.fmin, matrix), _reduce_rows(np.fmax, matrix), moments)
    minimum = matrix.min(axis=0).toarray().ravel().astype(np.float64)
    maximum = matrix.max(axis=0).toarray().ravel().astype(np.float64)
    return ColumnStatistics(minimum, maximum, tuple(_compute_sparse_moments(matrix)) if with_moments else None)


def _reduce_rows(ufunc: np.ufunc, matrix: Array) -> Float64Array:
    row_count, column_count = matrix.shape
    rows_per_group = _REDUCTION_ROW_LENGTH // column_count
    if matrix.flags.c_contiguous and 1 < rows_per_group < row_count:
        # NumPy's reduction has a fixed cost per row, so groups of short rows are first reduced as one long row.
        grouped_row_count = row_count - row_count % rows_per_group
        partial_result = ufunc.reduce(matrix[:grouped_row_count].reshape(-1, rows_per_group * column_count))
        matrix = np.concatenate([partial_result.reshape(rows_per_group, column_count), matrix[grouped_row_count:]])
    return np.asarray(ufunc.reduce(matrix), np.float64)


def _compute_sparse_moments(matrix: CsrMatrix) -> Iterator[ExactMoments]:
    csc_matrix = matrix.tocsc()
    for stored_values in np.split(csc_matrix.data, csc_matrix.indptr[1:-1]):
        implicit_zeros = ExactMoments(value_count=matrix.shape[0] - len(stored_values))
        yield _compute_moments(stored_values).merge(implicit_zeros)


def _compute_moments(column: Array) -> ExactMoments:
    return next(_compute_dense_moments(column[:, None]))


def _compute_dense_moments(matrix: Array) -> Iterator[ExactMoments]:
    for first_column in range(0, matrix.shape[1], _BLOCK_COLUMNS):
        columns = matrix[:, first_column : first_column + _BLOCK_COLUMNS]
        moments = [ExactMoments()] * columns.shape[1]
        for start in range(0, len(columns), _BLOCK_ROWS):
            block = np.require(columns[start : start + _BLOCK_ROWS], np.float64, "A")
            block_moments = map(ExactMoments._make, kernels.compute_exact_moments(block))
            moments = list(map(ExactMoments.merge, moments, block_moments, strict=True))
        yield from moments
