"""The (query, row) pairs of a radius search, in SciPy's containers. Each is ordered by query index, then by row id."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._optional import import_optional
from knn_fast._search import RaggedResult, compute_offsets
from knn_fast._typing import Array, Float64Array, Int32Array, Int64Array
from knn_fast._utils.threads import get_thread_count, map_ranges, run_tasks
from knn_fast.spatial._point_set import PointSet, SearchOptions, repeat_query_indices

# A pair's key has the query index above the row id, so that sorting integers sorts the pairs.
ROW_ID_BITS = 32
ROW_ID_MASK = (1 << ROW_ID_BITS) - 1
MIN_KEYS_PER_THREAD = 1 << 16
SORT_BYTES_PER_PAIR = 64  # the cost of sorting, as the bytes that a copy of equal duration would move

ENTRY_DTYPE = np.dtype([("i", np.intp), ("j", np.intp), ("v", np.float64)], align=True)
MATRIX_OUTPUT_TYPES = ("dok_array", "coo_array", "dok_matrix", "coo_matrix", "dict", "ndarray")


class _PartnerChunk(NamedTuple):
    """For each of some queries, neighbors whose row ids exceed the query's."""

    query_indices: Int64Array
    partners: Int32Array
    ranges: Int32Array
    """Where they lie among all partners of each query. Earlier chunks have those of its other periodic images."""


def find_neighbor_lists(
    point_set: PointSet, queries: Float64Array, radius: float | Float64Array, options: SearchOptions
) -> list[list[int]]:
    """Return the row ids within `radius` of each query."""
    if len(queries) == 1:  # for a short list, array operations would cost more than the search
        row_ids: list[int] = []
        point_set.stream_within(queries, radius, lambda _, found: row_ids.extend(found.row_ids.tolist()), options)
        return [sorted(row_ids)]
    key_chunks = [np.empty(0, np.int64)]

    def add_chunk(query_indices: Int64Array, neighbors: RaggedResult) -> None:
        key_chunks.append(_make_keys(query_indices, neighbors))

    point_set.stream_within(queries, radius, add_chunk, options)
    keys = _merge_keys(key_chunks, options.n_jobs)
    offsets = keys.searchsorted(np.arange(len(queries) + 1) << ROW_ID_BITS).tolist()
    keys &= ROW_ID_MASK
    return [keys[start:stop].tolist() for start, stop in pairwise(offsets)]


def find_unique_pairs(point_set: PointSet, radius: float, options: SearchOptions) -> Int64Array:
    """Return the pairs (i, j) of points within `radius` that have i < j, as an array with two columns."""
    point_count = len(point_set.points)
    partner_counts = np.zeros(point_count, np.int32)
    chunks: list[_PartnerChunk] = []

    def add_chunk(query_indices: Int64Array, neighbors: RaggedResult) -> None:
        selected = kernels.select_partners(query_indices, neighbors.query_offsets, neighbors.row_ids, partner_counts)
        chunks.append(_PartnerChunk(query_indices, *selected))

    point_set.stream_within(None, radius, add_chunk, options)
    offsets = compute_offsets(partner_counts)
    pair_count = int(offsets[-1])
    if pair_count == 0:
        return np.empty((0, 2), np.int64)
    all_partners = kernels.allocate_huge_page_array((pair_count,), np.int32)
    n_jobs = options.n_jobs if pair_count > MIN_KEYS_PER_THREAD else 1

    def scatter_chunk(chunk_index: int) -> None:
        kernels.scatter_partners(*chunks[chunk_index], offsets, all_partners)

    run_tasks(scatter_chunk, len(chunks), n_jobs)
    chunks.clear()
    pairs = kernels.allocate_huge_page_array((pair_count, 2), np.int64)

    def write_range(row_range: slice) -> None:
        kernels.write_sorted_pairs(all_partners, offsets, row_range.start, row_range.stop, pairs)

    map_ranges(write_range, point_count, SORT_BYTES_PER_PAIR * pair_count // point_count + 1, n_jobs)
    return pairs


def find_matrix_entries(point_set: PointSet, queries: Float64Array, radius: float, options: SearchOptions) -> Array:
    """Return a record of `ENTRY_DTYPE` for each pair within `radius`."""
    chunks = [(np.empty(0, np.int64), np.empty(0))]

    def add_chunk(query_indices: Int64Array, neighbors: RaggedResult) -> None:
        chunks.append((_make_keys(query_indices, neighbors), neighbors.distances))

    point_set.stream_within(queries, radius, add_chunk, options)
    keys, distances = map(np.concatenate, zip(*chunks, strict=True))
    chunks.clear()
    order = keys.argsort()
    keys = keys[order]
    entries = np.empty(len(keys), ENTRY_DTYPE)
    entries["i"] = keys >> ROW_ID_BITS
    entries["j"] = keys & ROW_ID_MASK
    entries["v"] = distances[order]
    return entries


def convert_matrix_entries(entries: Array, shape: tuple[int, int], output_type: str) -> object:
    """Return `entries` in the container that one of `MATRIX_OUTPUT_TYPES` names."""
    if output_type == "ndarray":
        return entries
    if output_type == "dict":
        return {(i, j): distance for i, j, distance in entries.tolist()}
    sparse = import_optional("scipy.sparse", "sparse")
    coo_class = sparse.coo_array if output_type.endswith("array") else sparse.coo_matrix
    matrix = coo_class((entries["v"], (entries["i"], entries["j"])), shape=shape, copy=True)
    matrix.has_canonical_format = True
    return matrix.todok() if output_type.startswith("dok") else matrix


def _make_keys(query_indices: Int64Array, neighbors: RaggedResult) -> Int64Array:
    return repeat_query_indices(query_indices << ROW_ID_BITS, neighbors) | neighbors.row_ids


def _merge_keys(key_chunks: list[Int64Array], n_jobs: int | None) -> Int64Array:
    """Return all keys in ascending order, and free the chunks."""
    keys = np.concatenate(key_chunks)
    key_chunks.clear()
    part_count = min(get_thread_count(n_jobs), len(keys) // MIN_KEYS_PER_THREAD + 1)
    _sort_in_parallel(keys, part_count)
    return keys


def _sort_in_parallel(keys: Int64Array, thread_count: int) -> None:
    """Quicksort's top levels, in place. NumPy releases the GIL while it partitions and sorts."""
    if thread_count == 1:
        keys.sort()
        return
    left_count = thread_count // 2
    split = len(keys) * left_count // thread_count
    keys.partition(split)
    halves = (keys[:split], left_count), (keys[split:], thread_count - left_count)
    run_tasks(lambda half_index: _sort_in_parallel(*halves[half_index]), len(halves), len(halves))
