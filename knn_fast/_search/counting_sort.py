"""A parallel, stable counting sort of integer keys."""

from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.arithmetic import ceil_div
from knn_fast._search.results import compute_offsets
from knn_fast._typing import Int32Array, Int64Array
from knn_fast._utils.threads import map_ranges, run_tasks, split_range

MIN_ITEMS_PER_COUNTER = 8  # each range has a counter for every key, so many keys limit the number of ranges
SORT_BYTES_PER_ITEM = 16  # the cost of one phase, as the bytes that a copy of equal duration would move
# More keys are sorted in two passes. The prefix sums of the first pass are serial, and its writes go to every bucket.
MAX_SINGLE_PASS_KEYS = 2048
BUCKET_BITS = 8


class KeyOrder(NamedTuple):
    order: Int32Array
    """The permutation that sorts the keys."""
    key_offsets: Int64Array
    """The boundaries of each key's items in `order`."""


def sort_by_key(keys: Int32Array, key_count: int, n_jobs: int | None) -> KeyOrder:
    if key_count <= MAX_SINGLE_PASS_KEYS:
        return _sort_by_bucket(keys, 0, key_count, n_jobs)
    shift = (key_count - 1).bit_length() - BUCKET_BITS
    bucket_count = ceil_div(key_count, 1 << shift)
    order, bucket_offsets = _sort_by_bucket(keys, shift, bucket_count, n_jobs)
    key_offsets = np.zeros((bucket_count << shift) + 1, np.int64)
    key_stops = key_offsets[1:].reshape(bucket_count, -1)

    def sort_buckets(buckets: slice) -> None:
        kernels.sort_buckets(keys, shift, bucket_offsets[buckets.start :], order, key_stops[buckets])

    map_ranges(sort_buckets, bucket_count, SORT_BYTES_PER_ITEM * len(keys) // bucket_count, n_jobs)
    return KeyOrder(order, key_offsets[: key_count + 1])


def _sort_by_bucket(keys: Int32Array, shift: int, bucket_count: int, n_jobs: int | None) -> KeyOrder:
    max_ranges = len(keys) // (MIN_ITEMS_PER_COUNTER * bucket_count)
    ranges = split_range(len(keys), SORT_BYTES_PER_ITEM, n_jobs, max_ranges)
    counts = np.zeros((len(ranges), bucket_count), np.int64)

    def count_range(range_index: int) -> None:
        kernels.count_keys(keys[ranges[range_index]], shift, counts[range_index])

    run_tasks(count_range, len(ranges), n_jobs)
    bucket_offsets = compute_offsets(counts.sum(axis=0))
    cursors = bucket_offsets[:-1] + counts.cumsum(axis=0) - counts
    order = kernels.allocate_huge_page_array((len(keys),), np.int32)

    def scatter_range(range_index: int) -> None:
        item_range = ranges[range_index]
        kernels.scatter_by_key(keys[item_range], shift, item_range.start, cursors[range_index], order)

    run_tasks(scatter_range, len(ranges), n_jobs)
    return KeyOrder(order, bucket_offsets)
