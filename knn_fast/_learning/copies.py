"""Finds rows that were copied, for example by a join or by oversampling, as opposed to equal by coincidence.

A copy predicts its original perfectly, which says nothing about new rows, so copies are held out together. A row that
recurs by coincidence, as in a table of a few categories, will also recur among new rows, and is a legitimate neighbor.
"""

import numpy as np

from knn_fast._prediction import Targets
from knn_fast._search.duplicates import group_identical_rows
from knn_fast._typing import Array, CsrMatrix, Float64Array, Int64Array, Matrix

MAX_COPY_COUNT = 100  # a more frequent row is a common value
MAX_MEAN_MULTIPLICITY = 10  # rows for each distinct row; above it, the columns are discrete
MAX_EXPECTED_COINCIDENCES = 0.1  # the expected number of equal rows, if the columns were independent
MIN_TARGET_AGREEMENT = 0.9  # the fraction of suspected copies that must have the target of their original


def find_originals(rows: Matrix, targets: Targets, row_order: Int64Array, n_jobs: int | None) -> Int64Array | None:
    """Map each copy to its first occurrence in `row_order`, and other rows to themselves. None means no copies."""
    row_ids = np.arange(rows.shape[0])
    keys = np.ascontiguousarray(rows if isinstance(rows, np.ndarray) else _project_sparse_rows(rows))
    first_ids = group_identical_rows(keys.view(np.uint8), row_order.astype(np.int32), n_jobs).astype(np.int64)
    multiplicities = np.bincount(first_ids, minlength=len(row_ids))
    repeated_ids = np.flatnonzero((multiplicities > 1) & (multiplicities <= MAX_COPY_COUNT))
    if not len(repeated_ids) or len(row_ids) > MAX_MEAN_MULTIPLICITY * np.count_nonzero(multiplicities):
        return None

    if isinstance(rows, np.ndarray):
        expected_counts = _estimate_dense_coincidences(rows, repeated_ids)
    else:
        expected_counts = _estimate_sparse_coincidences(rows, repeated_ids)
    is_original = np.zeros(len(row_ids), bool)
    is_original[repeated_ids] = expected_counts < MAX_EXPECTED_COINCIDENCES
    is_copy = is_original[first_ids] & (first_ids != row_ids)
    values = targets.get_array()
    has_same_target = (values[is_copy] == values[first_ids[is_copy]]).all(axis=1)
    if not is_copy.any() or has_same_target.mean() < MIN_TARGET_AGREEMENT:
        return None
    return np.where(is_copy, first_ids, row_ids)


def _project_sparse_rows(rows: CsrMatrix) -> Float64Array:
    """Return two random linear combinations of each row, which are equal only for equal rows, almost surely."""
    return np.asarray(rows @ np.random.default_rng(0).random((rows.shape[1], 2)))


def _estimate_dense_coincidences(rows: Array, row_ids: Int64Array) -> Float64Array:
    """Return upper bounds, which are exact unless all are below `MAX_EXPECTED_COINCIDENCES`."""
    expected_counts = np.full(len(row_ids), float(len(rows)))
    for column in rows.T:
        expected_counts *= _count_occurrences(column[row_ids], column) / len(rows)
        if expected_counts.max() < MAX_EXPECTED_COINCIDENCES:
            break
    return expected_counts


def _estimate_sparse_coincidences(rows: CsrMatrix, row_ids: Int64Array) -> Float64Array:
    """Return upper bounds: an entry recurs no more often than its column is nonzero, or its value occurs anywhere."""
    row_count, column_count = rows.shape
    entries = rows[row_ids]
    column_counts = np.bincount(rows.indices, minlength=column_count)[entries.indices]
    frequencies = np.minimum(column_counts, _count_occurrences(entries.data, rows.data)) / row_count
    entry_rows = np.arange(len(row_ids)).repeat(np.diff(entries.indptr))
    return np.asarray(row_count * np.exp(np.bincount(entry_rows, np.log(frequencies), len(row_ids))))


def _count_occurrences(values: Array, population: Array) -> Array:
    population = np.sort(population)
    return population.searchsorted(values, "right") - population.searchsorted(values, "left")
