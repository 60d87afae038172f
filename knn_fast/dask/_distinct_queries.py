"""A sharded vote with ties searches only the distinct queries, because each may have as many ties as there are rows."""

from itertools import pairwise

import numpy as np

from knn_fast._search import compute_offsets, find_distinct_rows
from knn_fast._typing import Int64Array, Matrix
from knn_fast.dask._graph import Arrays
from knn_fast.dask._query import PartitionQuery
from knn_fast.dask._shard_result import ShardResult, exclude_self_matches, reduce_result

MAX_BLOCK_NEIGHBORS = 1 << 20


def should_merge_queries(query: PartitionQuery) -> bool:
    params = query.search_params
    is_same_for_all_queries = params.row_filter is None and not isinstance(params.radius, np.ndarray)
    return params.include_ties and query.reduction is not None and is_same_for_all_queries


def split_distinct_queries(queries: Matrix) -> tuple[Matrix, Int64Array]:
    """Return the distinct queries, and the index among them of each query."""
    first_indices, inverse = find_distinct_rows(queries)
    return queries if len(first_indices) == len(inverse) else queries[first_indices], inverse


def finalize_distinct_result(result: ShardResult, inverse: Int64Array, query: PartitionQuery) -> Arrays:
    """Return the predictions of all queries, given the merged result of the distinct ones."""
    assert query.reduction is not None
    return query.reduction.finalize(reduce_result(result, query.reduction)[inverse])


def finalize_distinct_self_query(
    result: ShardResult, inverse: Int64Array, query: PartitionQuery, row_start: int
) -> Arrays:
    """The same for the training rows from `row_start`. Each excludes itself, so they are reduced in blocks."""
    assert query.reduction is not None
    assert result.query_offsets is not None
    block_numbers = compute_offsets(np.diff(result.query_offsets)[inverse])[:-1] // MAX_BLOCK_NEIGHBORS
    block_starts = np.flatnonzero(np.diff(block_numbers)) + 1
    blocks = []
    for start, stop in pairwise([0, *block_starts.tolist(), len(inverse)]):
        block = exclude_self_matches(result.select_queries(inverse[start:stop]), query.search_params, row_start + start)
        blocks.append(reduce_result(block, query.reduction))
    return query.reduction.finalize(np.concatenate(blocks))
