"""The canonical order of the training rows, which depends on their contents and not on their positions.

Every sample and part is a seeded random draw from this order, so shuffling the rows changes none. The order itself is
not random: equal rows are adjacent and sorted by target, so a prefix or a stride of it would be a biased sample.
"""

import numpy as np
from numpy.typing import NDArray

from knn_fast._prediction import Targets
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix

type UInt64Array = NDArray[np.uint64]

BLOCK_VALUES = 2**15  # hashed at a time, so that the temporary arrays stay in the cache
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_row_order(
    rows: Matrix, targets: Targets, row_weights: Float64Array | None, group_ids: Int64Array | None = None
) -> Int64Array:
    """Return the row ids sorted by the hash of the encoded row, and then by target, weight and group.

    Weights are compared and not hashed, because the rounding of balanced class weights depends on the row order.
    """
    hashes = hash_rows(rows)
    row_order = hashes.argsort()
    sorted_hashes = hashes[row_order]
    equals_next = sorted_hashes[:-1] == sorted_hashes[1:]
    is_tied = np.zeros(len(hashes), bool)
    is_tied[1:] = equals_next
    is_tied[:-1] |= equals_next
    tied_ids = row_order[is_tied]
    keys = [key[tied_ids] for key in (group_ids, row_weights, *targets.get_array().T, hashes) if key is not None]
    row_order[is_tied] = tied_ids[np.lexsort(keys)]
    return row_order


def order_row_ids(row_order: Int64Array, row_ids: Int64Array | None, row_weights: Float64Array | None) -> Int64Array:
    """Return the entries of `row_order` that have a positive weight and are in `row_ids`, unless that is None."""
    is_selected = np.full(len(row_order), row_ids is None)
    if row_ids is not None:
        is_selected[row_ids] = True
    if row_weights is not None:
        is_selected &= row_weights > 0
    return np.asarray(row_order[is_selected[row_order]])


def sample_row_ids(row_ids: Int64Array, max_count: int, generator: np.random.Generator) -> Int64Array:
    """Return at most `max_count` of `row_ids`, in random order."""
    return generator.choice(row_ids, min(len(row_ids), max_count), replace=False)


def hash_rows(rows: Matrix) -> UInt64Array:
    """Return a multilinear hash of each row. A zero adds nothing to it, so dense and sparse rows agree."""
    if not isinstance(rows, np.ndarray):
        sums = np.cumulative_sum(_hash_values(rows.data) * _hash_columns(rows.indices), include_initial=True)
        return np.asarray(np.diff(sums[rows.indptr]))
    hashes = np.empty(len(rows), np.uint64)
    multipliers = _hash_columns(np.arange(rows.shape[1]))
    block_size = max(BLOCK_VALUES // rows.shape[1], 1)
    for start in range(0, len(rows), block_size):
        hashes[start : start + block_size] = _hash_values(rows[start : start + block_size]) @ multipliers
    return hashes


def _hash_values(values: Array) -> UInt64Array:
    canonical_values = np.fmin(values, np.inf, dtype=np.float64)  # NaN has many bit patterns
    canonical_values += 0.0  # replaces -0.0
    words = canonical_values.view(np.uint64)
    words ^= words >> 32
    words *= HASH_MULTIPLIER
    words ^= words >> 29
    return words


def _hash_columns(column_indices: Array) -> UInt64Array:
    """Return an odd multiplier for each index."""
    return _hash_values(np.sqrt(column_indices + np.pi)) | 1
