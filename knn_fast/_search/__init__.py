"""Exact neighbor search: plans and builds an index, and runs batches of queries through it on threads."""

from knn_fast._search.duplicates import find_distinct_rows
from knn_fast._search.index import Index, create_planner
from knn_fast._search.params import (
    SearchParams,
    convert_radius,
    make_knn_params,
    make_radius_params,
    validate_search_params,
)
from knn_fast._search.protocol import SearchIndex
from knn_fast._search.reduction import ReduceFunc, get_initial_max_count
from knn_fast._search.results import (
    ChunkCallback,
    QuerySelection,
    RaggedResult,
    RectangularResult,
    SearchResult,
    SearchStats,
    compute_offsets,
    has_truncated_query,
    make_empty_result,
    merge_results,
    select_finite_neighbors,
    select_queries,
)
from knn_fast._search.row_filter import MISSING_KEY, RowFilter, RowKeys, RowMask
from knn_fast._search.small_batch import PackedResult, SmallBatchSearch, unpack_result

__all__ = [
    "MISSING_KEY",
    "ChunkCallback",
    "Index",
    "PackedResult",
    "QuerySelection",
    "RaggedResult",
    "RectangularResult",
    "ReduceFunc",
    "RowFilter",
    "RowKeys",
    "RowMask",
    "SearchIndex",
    "SearchParams",
    "SearchResult",
    "SearchStats",
    "SmallBatchSearch",
    "compute_offsets",
    "convert_radius",
    "create_planner",
    "find_distinct_rows",
    "get_initial_max_count",
    "has_truncated_query",
    "make_empty_result",
    "make_knn_params",
    "make_radius_params",
    "merge_results",
    "select_finite_neighbors",
    "select_queries",
    "unpack_result",
    "validate_search_params",
]
