"""The search for a vote with ties, in memory that does not grow with the size of a tie.

The search lists only the first rows of each large group of duplicates, whose sums are cached, and a limited number of
ties. A query that reaches the limit is searched again for the sums of its tie; see `_prediction/tie_sums.py`.
For sparse rows, `sparse_tie_scan.py` does that.
"""

from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from knn_fast._metrics import is_signed_metric
from knn_fast._prediction.tie_sums import (
    LARGE_GROUP_SIZE,
    PartialSums,
    TieAdder,
    TieSums,
    add_partial_sums,
)
from knn_fast._search import (
    ChunkCallback,
    Index,
    QuerySelection,
    RaggedResult,
    ReduceFunc,
    RowFilter,
    SearchParams,
    SearchResult,
    find_distinct_rows,
    get_initial_max_count,
    has_truncated_query,
)
from knn_fast._typing import Array, Float64Array, Int32Array, Int64Array, Matrix, ProgressCallback
from knn_fast._utils.threads import get_thread_count, run_tasks
lazy from knn_fast._model.sparse_tie_scan import SegmentTotals, SparseTieScan
lazy from knn_fast._search.sparse_ties import create_tie_listers

MAX_BLOCK_TIES = 1 << 13  # a query with more is searched alone, and its rows are summed as they are found
MAX_BLOCK_QUERIES = 32
# Summing the groups reads every row, so it waits until a query reaches the limit, unless the batch is large.
MAX_GROUPED_ROWS_PER_QUERY = 64
MIN_FILTERED_GROUP_QUERIES = 8  # sums under a filter are not cached, so fewer queries are faster without them

_CACHED_ADDERS: WeakKeyDictionary[Index, dict[bool, TieAdder]] = WeakKeyDictionary()  # by `has_squares`
_CACHED_TOTALS: WeakKeyDictionary[Index, dict[bool, tuple[TieAdder, SegmentTotals]]] = WeakKeyDictionary()


class TieSearch:
    """Searches for `queries`, or for the training rows if that is None. `params` has a k and includes ties."""

    def __init__(
        self, index: Index, queries: Matrix | None, params: SearchParams, adder: TieAdder, n_jobs: int | None
    ) -> None:
        self._index = index
        self._queries = queries
        self._n_jobs = n_jobs
        self._own_row_ids = index.get_live_row_ids() if queries is None else None
        self._lock = Lock()
        self._masked_totals: SegmentTotals = {}
        self._params = params = index.validate_request(queries, params)
        max_count = get_initial_max_count(params)
        assert max_count is not None
        self._max_count = max_count
        cached_adder = _get_cached_adder(index, adder) if params.row_filter is None else None
        self._adder = cached_adder or adder
        self._needs_groups = cached_adder is None and index.max_group_size >= LARGE_GROUP_SIZE
        self._query_count = query_count = index.live_count if queries is None else queries.shape[0]
        if query_count * MAX_GROUPED_ROWS_PER_QUERY >= index.row_count:
            self._sum_groups(query_count)
        self._params = _allow_omitted_rows(params, self._adder)

    def reduce_results(self, reduce_func: ReduceFunc, progress: ProgressCallback | None) -> Array:
        """`Index.search_and_reduce`, with summed ties."""
        index = self._index
        return index.search_and_reduce(self._queries, self._params, reduce_func, self._n_jobs, progress, self._sum_ties)

    def stream_results(self, chunk_callback: ChunkCallback, progress: ProgressCallback | None = None) -> None:
        """`Index.stream`, with summed ties."""

        def forward_chunk(selection: QuerySelection, result: SearchResult) -> None:
            chunk_callback(selection, self._sum_ties(selection, result))

        self._index.stream(self._queries, self._params, forward_chunk, self._n_jobs, progress, self._max_count)

    def _sum_groups(self, query_count: int) -> None:
        """Give the adder the sums of the large groups of duplicates, if they apply to `query_count` queries."""
        row_filter = self._params.row_filter
        if not self._needs_groups or (row_filter is not None and query_count < MIN_FILTERED_GROUP_QUERIES):
            return
        self._needs_groups = False
        representatives = self._index.find_representatives()
        if representatives is not None and row_filter is not None:
            representatives = _split_groups(representatives, row_filter)
        if representatives is not None:
            self._adder = self._adder.add_large_groups(representatives)
        if row_filter is None:
            _CACHED_ADDERS.setdefault(self._index, {})[self._adder.has_squares] = self._adder

    def _sum_ties(self, selection: QuerySelection, result: SearchResult) -> RaggedResult:
        assert isinstance(result, RaggedResult)
        known_sums = None
        if has_truncated_query(result, self._max_count):
            truncated = np.flatnonzero(np.diff(result.query_offsets) >= self._max_count)
            query_indices = truncated + selection.start if isinstance(selection, slice) else selection[truncated]
            tie_distances = result.distances[result.query_offsets[truncated + 1] - 1]
            sums = self._sum_truncated_ties(query_indices, tie_distances, result.query_count)
            known_sums = add_partial_sums([(truncated, sums)], result.query_count)
        own_row_ids = None if self._own_row_ids is None else self._own_row_ids[selection]
        return self._adder.sum_large_ties(result, known_sums, own_row_ids)

    def _sum_truncated_ties(self, query_indices: Int64Array, tie_distances: Float64Array, chunk_size: int) -> TieSums:
        """Search for each distinct query once. In a self-query that finds the query's own row, which is subtracted."""
        own_row_ids = None if self._own_row_ids is None else self._own_row_ids[query_indices]
        queries = self._index.get_rows(own_row_ids) if self._queries is None else self._queries[query_indices]
        params = self._params._replace(radius=None)
        identities: list[Array] = [find_distinct_rows(queries)[1], tie_distances]
        row_filter = params.row_filter
        if row_filter is not None and row_filter.row_keys is not None:
            keys = row_filter.row_keys.keys if row_filter.query_keys is None else row_filter.query_keys
            query_keys = keys[query_indices if own_row_ids is None else own_row_ids]
            params = params._replace(row_filter=row_filter._replace(query_keys=query_keys))
            identities.append(query_keys)
        first_indices, inverse = find_distinct_rows(np.column_stack(identities))
        with self._lock:
            self._sum_groups(len(first_indices))
            adder = self._adder

        params = _allow_omitted_rows(params, adder).select_queries(first_indices)
        listed_row_ids = None if own_row_ids is None else adder.get_listed_row_ids(own_row_ids)
        queries, tie_distances = queries[first_indices], tie_distances[first_indices]
        listers = create_tie_listers(self._index, params)
        scan: _TieScan | SparseTieScan
        if listers is None:
            scan = _TieScan(self._index, queries, params, tie_distances, adder, listed_row_ids)
            with self._lock:  # one chunk at a time, because each uses all threads
                sums = scan.compute_sums(self._n_jobs)
        else:
            totals = _get_cached_totals(self._index, adder) if row_filter is None else self._masked_totals
            scan = SparseTieScan(listers, queries, tie_distances, adder, listed_row_ids, totals)
            # Other chunks occupy the other threads, except in an updated model, whose blocks are consecutive.
            is_only_chunk = chunk_size == self._query_count or listers[0].row_ids is not None
            sums = scan.compute_sums(self._n_jobs if is_only_chunk else 1)
        sums = sums.select_entries(inverse)
        if own_row_ids is None or listed_row_ids is None:
            return sums
        tied = np.flatnonzero(scan.are_rows_tied(inverse, listed_row_ids))
        own_sums = adder._replace(large_groups=None).sum_rows(own_row_ids[tied], np.arange(len(tied) + 1))
        return add_partial_sums([(np.arange(len(inverse)), sums), (tied, own_sums.negate())], len(inverse))


class _TieScan:
    """Sums the rows at exactly `tie_distances[i]` from query i. `are_rows_tied` can then test `watched_row_ids`."""

    def __init__(
        self,
        index: Index,
        queries: Matrix,
        params: SearchParams,
        tie_distances: Float64Array,
        adder: TieAdder,
        watched_row_ids: Int64Array | None,
    ) -> None:
        assert params.k is not None
        self._index = index
        self._queries = queries
        # A function can return negative distances, but a search accepts no negative radius for it.
        radii = tie_distances if is_signed_metric(index.metric.name) else np.maximum(tie_distances, 0)
        self._params = params._replace(k=params.k + 1, radius=radii)  # the query's own row may be nearer than the tie
        self._max_count = params.k + MAX_BLOCK_TIES
        self._tie_distances = tie_distances
        self._adder = adder
        self._watched_row_ids = watched_row_ids
        self._watched_pairs = [np.empty(0, np.int64)]
        self._parts: list[PartialSums] = []
        self._truncated_indices: list[int] = []

    def compute_sums(self, n_jobs: int | None) -> TieSums:
        query_count = len(self._tie_distances)
        block_count = max(min(get_thread_count(n_jobs), query_count), -(-query_count // MAX_BLOCK_QUERIES))
        blocks = np.array_split(np.arange(query_count), block_count)
        run_tasks(lambda block_index: self._sum_block(blocks[block_index]), block_count, n_jobs)
        truncated = self._truncated_indices
        run_tasks(lambda task_index: self._sum_one_query(truncated[task_index]), len(truncated), n_jobs)
        return add_partial_sums(self._parts, query_count)

    def are_rows_tied(self, query_indices: Int64Array, row_ids: Int64Array) -> Array:
        return np.isin(self._encode_pairs(query_indices, row_ids), np.concatenate(self._watched_pairs))

    def _sum_block(self, query_indices: Int64Array) -> None:
        params = self._params.select_queries(query_indices)
        result = self._index.search(self._queries[query_indices], params, 1, max_count=self._max_count).to_ragged()
        is_truncated = np.diff(result.query_offsets) >= self._max_count
        self._truncated_indices += query_indices[is_truncated].tolist()
        tie_distances = np.where(is_truncated, np.nan, self._tie_distances[query_indices])
        self._parts.append((query_indices, self._sum_tied_rows(query_indices, tie_distances, result)))

    def _sum_one_query(self, query_index: int) -> None:
        query_indices = np.array([query_index])
        parts = []

        def add_rows(distances: Float64Array, row_ids: Int64Array) -> None:
            result = RaggedResult(distances, row_ids, np.array([0, len(row_ids)]))
            sums = self._sum_tied_rows(query_indices, self._tie_distances[query_indices], result)
            parts.append((np.zeros(1, np.int64), sums))
            parts[:] = [(np.zeros(1, np.int64), add_partial_sums(parts, 1))]

        params = self._params.select_queries(query_indices)
        params = params._replace(k=None, include_ties=False, flush_callback=add_rows)
        remainder = self._index.search(self._queries[query_indices], params, 1)
        add_rows(remainder.distances, remainder.row_ids)
        self._parts.append((query_indices, parts[0][1]))

    def _sum_tied_rows(self, query_indices: Int64Array, tie_distances: Float64Array, result: RaggedResult) -> TieSums:
        neighbor_counts = np.diff(result.query_offsets)
        is_tied = result.distances == tie_distances.repeat(neighbor_counts)
        if self._watched_row_ids is not None:
            is_watched = is_tied & np.isin(result.row_ids, self._watched_row_ids)
            pair_queries = query_indices.repeat(neighbor_counts)[is_watched]
            self._watched_pairs.append(self._encode_pairs(pair_queries, result.row_ids[is_watched]))
        return self._adder.sum_selected_entries(result, is_tied)

    def _encode_pairs(self, query_indices: Int64Array, row_ids: Int64Array) -> Int64Array:
        return query_indices * self._index.row_count + row_ids


def _get_cached_adder(index: Index, adder: TieAdder) -> TieAdder | None:
    cached = _CACHED_ADDERS.get(index, {}).get(adder.has_squares)
    return cached if cached is not None and _has_same_terms(cached, adder) else None


def _get_cached_totals(index: Index, adder: TieAdder) -> SegmentTotals:
    entries = _CACHED_TOTALS.setdefault(index, {})
    entry = entries.get(adder.has_squares)
    if entry is None or not _has_same_terms(entry[0], adder):
        entry = entries[adder.has_squares] = adder, {}
    return entry[1]


def _has_same_terms(first: TieAdder, second: TieAdder) -> bool:
    return first.targets is second.targets and first.row_weights is second.row_weights


def _split_groups(representatives: Int32Array, row_filter: RowFilter) -> Int32Array | None:
    """Split groups of duplicates so that the rows of a group that qualify for a query are exactly one part.

    A row that the mask rejects gets the representative -1. Return None if a relation allows no such split.
    """
    mask, row_keys, _ = row_filter
    is_allowed = representatives >= 0 if mask is None else (representatives >= 0) & mask.is_allowed
    if row_keys is not None:
        if any(relation != "equal" for relation in row_keys.relations):
            return None
        first_row_ids, parts = find_distinct_rows(np.column_stack([representatives, row_keys.keys]))
        representatives = first_row_ids[parts].astype(np.int32)
    return np.where(is_allowed, representatives, -1)


def _allow_omitted_rows(params: SearchParams, adder: TieAdder) -> SearchParams:
    return params if adder.large_groups is None else params._replace(large_group_size=LARGE_GROUP_SIZE)
