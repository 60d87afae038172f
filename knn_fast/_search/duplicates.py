"""Detection of byte-identical rows.

Duplicates are at equal distances, so no bound prunes them. Only one representative of each group is indexed, and its
duplicates are added to a result with it. Identical queries have the same result, so only one of them is searched.
"""

from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.counting_sort import sort_by_key
from knn_fast._search.kernel_arrays import to_kernel_array
from knn_fast._typing import Array, Int32Array, Int64Array, Matrix
from knn_fast._utils.threads import map_ranges, run_tasks

MIN_SAMPLE_COLLISIONS = 32  # with fewer, duplicates are too rare to slow a search
MIN_FULL_HASH_COST_NS = 2000  # of one query, plus a nanosecond for each of its bytes
HASH_ROW_OVERHEAD_BYTES = 32
FIRST_VALUE_BYTES = 8  # the cost of testing one, as the bytes that a copy of equal duration would move
HASH_BUCKET_ROWS = 1 << 16
MAX_HASH_BUCKETS = 257
HASH_BUCKET_SHIFT = 16  # selects a bucket by the upper half of a hash


class StorageOrder(NamedTuple):
    row_ids: Int32Array
    """Every row: the indexed ones, then their duplicates, then the ineligible ones."""
    duplicate_offsets: Int32Array | None
    """The boundaries of each indexed row's duplicates in `row_ids`."""


def has_many_duplicates(rows: Array, row_ids: Int32Array | None = None) -> bool:
    """Estimate from a sample whether the average row of `row_ids`, or of all rows, has several duplicates there."""
    return kernels.count_sample_collisions(rows, row_ids) >= MIN_SAMPLE_COLLISIONS


def find_representatives(rows: Array, row_ids: Int32Array, n_jobs: int | None) -> Int32Array | None:
    """Return `group_identical_rows`, or None if a sample shows few duplicates."""
    return group_identical_rows(rows, row_ids, n_jobs) if has_many_duplicates(rows, row_ids) else None


def find_query_representatives(queries: Array, query_cost_ns: float, n_jobs: int | None) -> Int32Array | None:
    """Map each query to an identical one that maps to itself. Return None if that would cost more than it saves."""
    if query_cost_ns > MIN_FULL_HASH_COST_NS + queries[0].nbytes or has_many_duplicates(queries):
        return group_identical_rows(queries, np.arange(len(queries), dtype=np.int32), n_jobs)
    # A zero vector or an all-missing row can tie with every row, so even a few that the sample misses are expensive.
    is_suspect = np.empty(len(queries), bool)

    def test_first_values(query_range: slice) -> None:
        first_values = queries[query_range, 0].copy()
        is_suspect[query_range] = (first_values == 0) | (first_values != first_values)

    map_ranges(test_first_values, len(queries), FIRST_VALUE_BYTES, n_jobs)
    suspects = np.flatnonzero(is_suspect)
    suspect_queries = queries[suspects]
    if len(suspects) < 2 or not has_many_duplicates(suspect_queries):
        return None
    indices = np.arange(len(queries), dtype=np.int32)
    indices[suspects] = suspects[group_identical_rows(suspect_queries, indices[: len(suspects)], n_jobs)]
    return indices


def group_identical_rows(rows: Array, row_ids: Int32Array, n_jobs: int | None) -> Int32Array:
    """Map each row of `row_ids` to the first of them with the same bytes, and other rows to -1."""
    hashes = np.empty(len(rows), np.uint32)

    def hash_range(row_range: slice) -> None:
        kernels.hash_rows(rows[row_range], hashes[row_range])

    map_ranges(hash_range, len(rows), rows[0].nbytes + HASH_ROW_OVERHEAD_BYTES, n_jobs)

    # Equal rows have equal hashes, so the buckets can be processed independently.
    bucket_count = min(len(row_ids) // HASH_BUCKET_ROWS + 1, MAX_HASH_BUCKETS)
    buckets = (hashes[row_ids] >> HASH_BUCKET_SHIFT) % bucket_count
    by_bucket = sort_by_key(buckets.astype(np.int32), bucket_count, n_jobs)
    sorted_row_ids = row_ids[by_bucket.order]
    representatives = np.full(len(rows), -1, np.int32)

    def process_bucket(bucket: int) -> None:
        start, stop = by_bucket.key_offsets[bucket : bucket + 2]
        kernels.find_representatives(rows, hashes, sorted_row_ids[start:stop], representatives)

    run_tasks(process_bucket, bucket_count, n_jobs)
    return representatives


def find_distinct_rows(rows: Matrix) -> tuple[Int64Array, Int64Array]:
    """Return the first index of each group of identical rows, and each row's group, as `np.unique` does.

    Of sparse rows, only the empty ones are grouped.
    """
    representatives = np.arange(rows.shape[0], dtype=np.int32)
    if not isinstance(rows, np.ndarray):
        empty_indices = np.flatnonzero(np.diff(rows.indptr) == 0)
        representatives[empty_indices] = empty_indices[:1]
    elif len(rows):
        representatives = group_identical_rows(to_kernel_array(rows), representatives, 1)
    is_first = representatives == np.arange(len(representatives))
    return np.flatnonzero(is_first), is_first.cumsum()[representatives] - 1


def select_indexed_rows(eligible_row_ids: Int32Array, representatives: Int32Array | None) -> Int32Array:
    """Return the eligible rows that are not duplicates of an earlier one."""
    if representatives is None:
        return eligible_row_ids
    return eligible_row_ids[representatives[eligible_row_ids] == eligible_row_ids]


def compute_storage_order(
    indexed_row_ids: Int32Array, row_count: int, representatives: Int32Array | None
) -> StorageOrder:
    indexed_count = len(indexed_row_ids)
    if indexed_count == row_count:
        return StorageOrder(indexed_row_ids, None)
    # Rows that are not indexed get the position `indexed_count`. The extra entry serves the representative -1.
    positions = np.full(row_count + 1, indexed_count, np.int32)
    positions[indexed_row_ids] = np.arange(indexed_count)
    other_row_ids = np.flatnonzero(positions[:-1] == indexed_count).astype(np.int32)
    if representatives is None:
        return StorageOrder(np.concatenate([indexed_row_ids, other_row_ids]), None)
    by_representative = sort_by_key(positions[representatives[other_row_ids]], indexed_count + 1, 1)
    row_ids = np.concatenate([indexed_row_ids, other_row_ids[by_representative.order]])
    duplicate_offsets = by_representative.key_offsets[:-1] + indexed_count
    return StorageOrder(row_ids, duplicate_offsets.astype(np.int32))
