"""Search results, and their concatenation and merging. Each query's neighbors are sorted by (distance, row id)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_fast._kernels import kernels, reduction
from knn_fast._search.params import SearchParams
from knn_fast._typing import Array, Float64Array, Int64Array
from knn_fast._utils.threads import run_tasks

MAX_SERIAL_COPY_NEIGHBORS = 1 << 16


class RaggedResult(NamedTuple):
    """1-D arrays, in which query i has the entries from `query_offsets[i]` to `query_offsets[i + 1]`."""

    distances: Float64Array
    row_ids: Int64Array
    query_offsets: Int64Array

    @property
    def query_count(self) -> int:
        return len(self.query_offsets) - 1

    def to_ragged(self) -> Self:
        return self


class RectangularResult(NamedTuple):
    """Arrays of shape (query_count, k)."""

    distances: Float64Array
    row_ids: Int64Array

    @property
    def query_count(self) -> int:
        return len(self.row_ids)

    def to_ragged(self) -> RaggedResult:
        query_count, k = self.row_ids.shape
        query_offsets = np.arange(query_count + 1, dtype=np.int64) * k
        return RaggedResult(self.distances.ravel(), self.row_ids.ravel(), query_offsets)


type SearchResult = RectangularResult | RaggedResult

type QuerySelection = slice | Int64Array
"""The indices, in their batch, of the queries of a result."""

type ChunkCallback = Callable[[QuerySelection, SearchResult], None]


class PartialResult(NamedTuple):
    selection: QuerySelection
    result: RaggedResult


class SearchStats:
    """Counts of the work done, summed over all queries of the searches that were given this object."""

    def __init__(self) -> None:
        self.scanned_count = 0
        """Rows whose lower bound was computed."""
        self.refined_count = 0
        """Rows whose exact distance was computed."""
        self.node_bound_count = 0
        """Lower bounds computed for tree nodes and inverted lists."""

    def add_request(self, request: kernels.KernelRequest) -> None:
        self.scanned_count += request.scanned_count
        self.refined_count += request.refined_count
        self.node_bound_count += request.node_bound_count


def allocate_rectangular_result(query_count: int, k: int) -> RectangularResult:
    distances = kernels.allocate_huge_page_array((query_count, k), np.float64)
    row_ids = kernels.allocate_huge_page_array((query_count, k), np.int64)
    return RectangularResult(distances, row_ids)


def make_empty_result(query_count: int, neighbor_count: int | None) -> SearchResult:
    """Return the result of queries that have no neighbors: `neighbor_count` entries of padding, or none."""
    if neighbor_count is None:
        return RaggedResult(np.empty(0), np.empty(0, np.int64), np.zeros(query_count + 1, np.int64))
    shape = query_count, neighbor_count
    return RectangularResult(np.full(shape, np.inf), np.full(shape, -1, np.int64))


def collect_result(
    write_neighbors: Callable[[kernels.ResultWriter], object], query_count: int, neighbor_count: int | None
) -> SearchResult:
    """Return what `write_neighbors` writes: `neighbor_count` for each query, or any number if that is None."""
    if neighbor_count is None:
        writer = kernels.RaggedWriter(query_count)
        write_neighbors(writer)
        return RaggedResult(*writer.get_arrays())
    result = allocate_rectangular_result(query_count, neighbor_count)
    write_neighbors(kernels.RectangularWriter(result.distances, result.row_ids))
    return result


def compute_offsets(sizes: Array) -> Int64Array:
    """Return the CSR-style boundaries of consecutive ranges with the given sizes."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def has_truncated_query(result: SearchResult, max_count: int) -> bool:
    """Return whether a query may lack some of its ties, because it reached the `max_count` of its search."""
    if len(result.row_ids) < max_count or type(result) is not RaggedResult:
        return False
    return reduction.get_max_neighbor_count(result.query_offsets) >= max_count


def select_queries(result: RaggedResult, query_indices: Array) -> RaggedResult:
    """Return the neighbors of the given queries, which may repeat."""
    starts = result.query_offsets[query_indices]
    neighbor_counts = result.query_offsets[1:][query_indices] - starts
    query_offsets = compute_offsets(neighbor_counts)
    entries = np.arange(query_offsets[-1]) + np.repeat(starts - query_offsets[:-1], neighbor_counts)
    return RaggedResult(result.distances[entries], result.row_ids[entries], query_offsets)


def exclude_rows(result: RaggedResult, row_ids: Int64Array) -> RaggedResult:
    """Remove `row_ids[i]` from the neighbors of query i."""
    is_kept = result.row_ids != row_ids.repeat(np.diff(result.query_offsets))
    query_offsets = compute_offsets(is_kept)[result.query_offsets]
    return RaggedResult(result.distances[is_kept], result.row_ids[is_kept], query_offsets)


def select_finite_neighbors(result: SearchResult) -> RaggedResult:
    """Return `result` without its entries at infinite distance."""
    distances, row_ids, query_offsets = result.to_ragged()
    is_finite = distances < np.inf
    return RaggedResult(distances[is_finite], row_ids[is_finite], compute_offsets(is_finite)[query_offsets])


def concatenate_results(parts: Sequence[PartialResult], query_count: int, n_jobs: int | None) -> RaggedResult:
    """Combine `parts` in query order. A query in several parts gets their neighbors one after another, unsorted."""
    neighbor_counts = np.zeros(query_count, np.int64)
    preceding_counts = []
    for part in parts:
        preceding_counts.append(neighbor_counts[part.selection].copy())
        neighbor_counts[part.selection] += np.diff(part.result.query_offsets)
    query_offsets = compute_offsets(neighbor_counts)
    distances = np.empty(query_offsets[-1])
    row_ids = np.empty(query_offsets[-1], np.int64)

    def scatter_part(part_index: int) -> None:
        part = parts[part_index]
        source = part.result
        target_offsets = query_offsets[:-1][part.selection] + preceding_counts[part_index]
        kernels.scatter_ragged(
            source.distances, source.row_ids, source.query_offsets, target_offsets, distances, row_ids
        )

    run_tasks(scatter_part, len(parts), n_jobs if len(row_ids) > MAX_SERIAL_COPY_NEIGHBORS else 1)
    return RaggedResult(distances, row_ids, query_offsets)


def merge_results(results: Sequence[SearchResult], params: SearchParams) -> SearchResult:
    """Merge results for the same queries over disjoint sets of rows. Each may hold fewer than k neighbors."""
    query_count = results[0].query_count
    if query_count == 1:  # several times as fast as the general concatenation
        distances = np.concatenate([result.distances for result in results], axis=None)
        row_ids = np.concatenate([result.row_ids for result in results], axis=None)
        candidates = RaggedResult(distances, row_ids, np.array([0, len(row_ids)], np.int64))
    else:
        parts = [PartialResult(slice(None), result.to_ragged()) for result in results]
        candidates = concatenate_results(parts, query_count, 1)
    radius = np.inf if params.k is None else None  # every candidate is already within its radius
    request = kernels.KernelRequest(params.k, radius, params.include_ties)

    def select_neighbors(writer: kernels.ResultWriter) -> None:
        kernels.select_neighbors(request, candidates.distances, candidates.row_ids, candidates.query_offsets, writer)

    return collect_result(select_neighbors, query_count, params.fixed_neighbor_count)
