"""Covariance matrices and their inverses, bit-identical on every processor and for any partitioning of the rows.

BLAS and LAPACK choose their summation order by processor. So matrix products are taken only of small integers, where
every order is exact (the Ozaki scheme), and the inverse uses only elementwise operations.
"""

import numpy as np

from knn_fast._typing import Array, Float64Array, Int64Array

_DIGIT_BITS = 16  # a sum of 2**30 products of two digits fits in int64, and a block's sum in float64
_DIGIT_COUNT = 3
_BLOCK_ROWS = 4096


class SingularMatrixError(np.linalg.LinAlgError):
    def __init__(self, column: int) -> None:
        super().__init__(f"The covariance matrix is singular: column {column} depends linearly on earlier columns.")
        self.column = column


def sum_digit_products(rows: Array, mean: Float64Array, max_deviation: Float64Array) -> Int64Array:
    """Return the Gram matrix of the fixed-point digits of `(rows - mean) / max_deviation`. It is additive over rows."""
    products = np.zeros((_DIGIT_COUNT * len(mean),) * 2, np.int64)
    for start in range(0, len(rows), _BLOCK_ROWS):
        # NaN and infinity are replaced only to permit the cast. The index reports them with their location.
        remainders = np.nan_to_num((rows[start : start + _BLOCK_ROWS] - mean) / max_deviation).clip(-1, 1) / 2
        digits = []
        for _ in range(_DIGIT_COUNT):
            remainders *= 2**_DIGIT_BITS
            digits.append(np.rint(remainders))
            remainders -= digits[-1]
        digit_matrix = np.hstack(digits)
        products += (digit_matrix.T @ digit_matrix).astype(np.int64)
    return products


def combine_digit_products(products: Int64Array) -> Float64Array:
    """Return a positive multiple of the Gram matrix of the values whose digits `sum_digit_products` multiplied."""
    column_count = len(products) // _DIGIT_COUNT
    blocks = products.reshape(_DIGIT_COUNT, column_count, _DIGIT_COUNT, column_count)
    gram_matrix = np.zeros((column_count, column_count))
    for i, j in np.ndindex(_DIGIT_COUNT, _DIGIT_COUNT):
        gram_matrix += np.ldexp(blocks[i, :, j].astype(np.float64), -_DIGIT_BITS * (i + j))
    return gram_matrix


def invert_matrix(matrix: Float64Array, min_pivot: float = 0) -> Float64Array:
    """Return the inverse, by Gauss-Jordan elimination in place with partial pivoting."""
    inverse = matrix.copy()
    row_order = np.arange(len(matrix))
    update = np.empty_like(inverse)
    for column in range(len(matrix)):
        pivot_row = column + int(np.abs(inverse[column:, column]).argmax())
        pivot = inverse[pivot_row, column]
        if not abs(pivot) > min_pivot:
            raise SingularMatrixError(column)
        inverse[[column, pivot_row]] = inverse[[pivot_row, column]]
        row_order[[column, pivot_row]] = row_order[[pivot_row, column]]
        multipliers = inverse[:, column].copy()
        multipliers[column] = 0
        inverse[:, column] = 0
        inverse[column, column] = 1
        inverse[column] /= pivot
        inverse -= np.multiply(multipliers[:, None], inverse[column], out=update)
    return inverse.take(row_order.argsort(), axis=1)
