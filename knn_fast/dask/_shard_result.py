"""The nearest rows that one or more shards hold for a partition of the queries, and how such results merge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from knn_fast._model.state import FittedState
from knn_fast._prediction.tie_sums import PartialSums, SummedResult, TieAdder, TieSums, add_partial_sums
from knn_fast._preprocessing.constraint_columns import ConstraintColumns
from knn_fast._search import (
    QuerySelection,
    RaggedResult,
    RectangularResult,
    SearchParams,
    SearchResult,
    compute_offsets,
    merge_results,
    select_finite_neighbors,
    select_queries,
)
from knn_fast._search.results import PartialResult, concatenate_results
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast.dask._graph import Arrays, add_error_location
from knn_fast.dask._lazy_state import LazyState
from knn_fast.dask._query import PartitionQuery, Reduction, describe_query_partition, format_neighbors

type Payload = dict[Literal["row_ids", "targets", "row_weights"], Array]
"""Arrays with an entry for each neighbor, in the order of the flattened distances. Row ids are global."""


@dataclass(frozen=True, slots=True)
class ShardResult:
    """A search result whose neighbors carry what the output needs, because no worker has the targets of all rows."""

    distances: Float64Array
    query_offsets: Int64Array | None
    """None if `distances` is rectangular."""
    payload: Payload
    tie_sums: TieSums | None = None
    """If set, all distances are finite, and a query whose last tie is summed here may lack rows of that tie."""

    def to_search_result(self, row_ids: Int64Array) -> SearchResult:
        """Return these distances with the flat `row_ids`."""
        if self.query_offsets is None:
            return RectangularResult(self.distances, row_ids.reshape(self.distances.shape))
        return RaggedResult(self.distances, row_ids, self.query_offsets)

    def enumerate_neighbors(self, start: int = 0) -> SearchResult:
        """Return a result whose row ids are the indices into the payload, plus `start`."""
        return self.to_search_result(np.arange(start, start + self.distances.size, dtype=np.int64))

    def select_queries(self, query_indices: Int64Array) -> ShardResult:
        """Return the neighbors of the given queries, which may repeat."""
        return _gather_payload(select_queries(self.enumerate_neighbors().to_ragged(), query_indices), self.payload)


def search_shard(
    shard: LazyState,
    queries: Matrix | None,
    query_columns: ConstraintColumns = (),
    *,
    params: SearchParams,
    query: PartitionQuery,
    row_start: int | None,
    partition_index: int,
) -> ShardResult:
    """Search one shard. `row_start` is the global id of its first row, or None if the output needs no row ids.

    If `queries` is None, they are the shard's own rows, and each excludes itself.
    """
    state = shard.get_state()
    with add_error_location(describe_query_partition(partition_index)):
        if state.constraints is not None:
            params = state.constraints.restrict_search(params, None if queries is None else query_columns)
        tie_sums = None
        if query.sums_ties:
            result, tie_sums = _search_with_tie_sums(state, queries, params, query)
        else:
            result = state.index.search(queries, params, query.n_jobs)
    local_ids = result.row_ids.ravel()
    payload: Payload = {}
    if row_start is not None:
        payload["row_ids"] = local_ids + row_start
    if query.reduction is not None:
        assert state.targets is not None
        payload["targets"] = state.targets.get_array().take(local_ids, axis=0)
        if state.row_weights is not None:
            payload["row_weights"] = state.row_weights.take(local_ids)
    return ShardResult(result.distances, _get_query_offsets(result), payload, tie_sums)


def _search_with_tie_sums(
    state: FittedState, queries: Matrix | None, params: SearchParams, query: PartitionQuery
) -> tuple[SearchResult, TieSums | None]:
    assert query.reduction is not None
    query_count = state.count_queries(queries)
    query_indices = np.arange(query_count)
    parts: list[PartialResult] = []
    partial_sums: list[PartialSums] = []

    def append_part(selection: QuerySelection, result: SearchResult) -> None:
        parts.append(PartialResult(selection, select_finite_neighbors(result)))
        if isinstance(result, SummedResult):
            partial_sums.append((query_indices[selection], result.tie_sums))

    vote = query.reduction.bind_vote(state.targets, state.row_weights)
    state.stream(queries, params, append_part, query.n_jobs, None, [vote])
    tie_sums = add_partial_sums(partial_sums, query_count) if partial_sums else None
    return concatenate_results(parts, query_count, query.n_jobs), tie_sums


@preserve_subnormals
def merge_shard_results(*results: ShardResult, params: SearchParams, query: PartitionQuery) -> ShardResult:
    """Merge the results of consecutive shards. Among equal distances, payload indices are ordered as row ids are."""
    payload_offsets = compute_offsets(np.array([result.distances.size for result in results]))
    enumerated = [result.enumerate_neighbors(start) for result, start in zip(results, payload_offsets, strict=False)]
    payload = {name: np.concatenate([result.payload[name] for result in results]) for name in results[0].payload}
    merged = _gather_payload(merge_results(enumerated, params), payload)
    if all(result.tie_sums is None for result in results):
        return merged
    assert query.reduction is not None
    return replace(merged, tie_sums=_merge_tie_sums(results, _get_last_distances(merged), query.reduction))


def _merge_tie_sums(results: Sequence[ShardResult], tie_distances: Float64Array, reduction: Reduction) -> TieSums:
    """Sum the rows at `tie_distances` for each query of which some result has summed, and so may omit, such rows."""
    query_count = len(tie_distances)
    parts: list[PartialSums] = []
    is_summed = np.zeros((len(results), query_count), bool)
    for result_index, result in enumerate(results):
        if result.tie_sums is not None:
            is_summed[result_index] = (result.tie_sums.row_counts > 0) & (_get_last_distances(result) == tie_distances)
            query_indices = np.flatnonzero(is_summed[result_index])
            parts.append((query_indices, result.tie_sums.select_entries(query_indices)))
    for result, is_listed in zip(results, is_summed.any(axis=0) & ~is_summed, strict=True):
        neighbors = result.enumerate_neighbors().to_ragged()
        is_tied = neighbors.distances == np.where(is_listed, tie_distances, np.nan).repeat(
            np.diff(neighbors.query_offsets)
        )
        parts.append((np.arange(query_count), _make_adder(result, reduction).sum_selected_entries(neighbors, is_tied)))
    return add_partial_sums(parts, query_count)


def _get_last_distances(result: ShardResult) -> Float64Array:
    """Return each query's largest distance. The value for a query with no neighbors is arbitrary."""
    assert result.query_offsets is not None
    distances: Float64Array = np.append(result.distances, np.nan)
    return distances[result.query_offsets[1:] - 1]


def _make_adder(result: ShardResult, reduction: Reduction) -> TieAdder:
    targets = reduction.vote.targets.with_array(result.payload["targets"])
    return TieAdder(targets, result.payload.get("row_weights"), reduction.vote.needs_squares)


def exclude_self_matches(result: ShardResult, params: SearchParams, row_start: int) -> ShardResult:
    """Remove each query's own row. The queries are the training rows from `row_start`, searched with k + 1."""
    offsets = result.enumerate_neighbors().to_ragged().query_offsets
    query_row_ids = np.arange(len(offsets) - 1) + row_start
    is_other_row = result.payload["row_ids"] != np.repeat(query_row_ids, np.diff(offsets))
    remaining = RaggedResult(
        result.distances.ravel()[is_other_row], np.flatnonzero(is_other_row), compute_offsets(is_other_row)[offsets]
    )
    return _gather_payload(merge_results([remaining], params), result.payload)


def finalize_result(result: ShardResult, query: PartitionQuery) -> Arrays:
    """Return the output of the query method, given the merged result of all shards."""
    reduction = query.reduction
    if reduction is None:
        neighbors = result.to_search_result(result.payload["row_ids"])
        if query.search_params.pads_result and isinstance(neighbors, RaggedResult):
            neighbors = merge_results([neighbors], query.search_params)
        return format_neighbors(neighbors)
    return reduction.finalize(reduce_result(result, reduction))


@preserve_subnormals
def reduce_result(result: ShardResult, reduction: Reduction) -> Array:
    """Return one array row for each query, for `reduction.finalize`."""
    adder, neighbors = _make_adder(result, reduction), result.enumerate_neighbors()
    if result.tie_sums is not None:
        neighbors = adder.sum_large_ties(neighbors.to_ragged(), result.tie_sums)
    return reduction.bind_targets(adder.targets, adder.row_weights)(neighbors)


def _gather_payload(result: SearchResult, payload: Payload) -> ShardResult:
    """Return `result`, whose row ids are indices into `payload`, with the entries that they select."""
    indices = result.row_ids.ravel()
    selected = {name: values.take(indices, axis=0) for name, values in payload.items()}
    return ShardResult(result.distances, _get_query_offsets(result), selected)


def _get_query_offsets(result: SearchResult) -> Int64Array | None:
    return result.query_offsets if isinstance(result, RaggedResult) else None
