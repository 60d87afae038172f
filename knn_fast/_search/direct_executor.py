"""Runs a few queries under a selective mask: a direct scan reads the allowed rows, and skips the index."""

from dataclasses import dataclass, field

import numpy as np

from knn_fast._search import direct
from knn_fast._search.backends.base import Backend
from knn_fast._search.backends.dense import DenseBackend
from knn_fast._search.executor import ExecutionOptions, SkippedQueries
from knn_fast._search.params import SearchParams
from knn_fast._search.planner.plan import ScanPlan
from knn_fast._search.results import ChunkCallback, RectangularResult, SearchResult, SearchStats
from knn_fast._search.row_filter import RowMask
from knn_fast._typing import Array, Matrix, ProgressCallback
from knn_fast._utils.float_environment import preserve_subnormals

MAX_RESULT_NEIGHBORS = 1 << 18  # the batch is one chunk
MASK_READ_NS_PER_ROW = 0.1
SCATTERED_READ_NS_PER_BYTE = 0.04


@dataclass(slots=True)
class DirectExecutor:
    """Has the interface of `BatchExecutor`."""

    backend: DenseBackend
    kind: str
    mask: RowMask
    queries: Array
    params: SearchParams
    n_jobs: int | None
    progress: ProgressCallback | None
    max_count: int | None
    scan_cost_ns: float
    skipped_queries: list[SkippedQueries] = field(default_factory=list)  # stays empty
    stats: SearchStats = field(default_factory=SearchStats)

    @preserve_subnormals
    def fill_result(self, result: RectangularResult) -> None:
        """Write each query's k entries to its row of `result`."""
        scan_result = self._run_scan()
        result.distances[:] = scan_result.distances
        result.row_ids[:] = scan_result.row_ids

    @preserve_subnormals
    def stream_results(self, chunk_callback: ChunkCallback) -> None:
        """Pass the result of the whole batch to `chunk_callback`."""
        chunk_callback(slice(0, len(self.queries)), self._run_scan())

    def add_stats(self, stats: SearchStats) -> None:
        stats.scanned_count += self.stats.scanned_count
        stats.refined_count += self.stats.refined_count

    def _run_scan(self) -> SearchResult:
        backend = self.backend
        row_ids = backend.list_eligible_rows(self.mask.is_allowed)
        queries = backend.convert_queries(self.queries)
        result = direct.search_directly(
            backend.stored_rows,
            self.kind,
            queries,
            self.params,
            self.n_jobs,
            self.scan_cost_ns,
            backend.get_storage_positions(row_ids),
            row_ids,
            max_count=self.max_count,
            stats=self.stats,
        )
        if result is None:
            backend.validate_queries(queries)
            raise AssertionError("a query was rejected by the kernel but passed validation")
        if self.progress is not None:
            self.progress(len(queries))
        return result


def create_direct_executor(
    backend: Backend,
    queries: Matrix | None,
    params: SearchParams,
    n_jobs: int | None,
    progress: ProgressCallback | None,
    options: ExecutionOptions,
) -> DirectExecutor | None:
    """Return None unless the scan supports the search, and is estimated to be faster than `backend` itself."""
    k, row_filter = params.k, params.row_filter
    if type(backend) is not DenseBackend or type(queries) is not np.ndarray or options.is_selected is not None:
        return None
    if k is None or row_filter is None or row_filter.mask is None or row_filter.row_keys is not None:
        return None
    mask, kind = row_filter.mask, backend.direct_kind
    query_count, allowed_count = len(queries), mask.allowed_count
    neighbor_count = (options.max_count or allowed_count) if params.include_ties else k
    if kind is None or allowed_count == 0 or not 0 < query_count * neighbor_count <= MAX_RESULT_NEIGHBORS:
        return None
    scan_cost_ns = direct.estimate_scan_cost(backend.stored_rows, allowed_count, query_count)
    scan_cost_ns += SCATTERED_READ_NS_PER_BYTE * allowed_count * backend.stored_rows.strides[0]
    if not is_scan_faster(backend, mask, k, query_count, scan_cost_ns):
        return None
    return DirectExecutor(backend, kind, mask, queries, params, n_jobs, progress, options.max_count, scan_cost_ns)


def is_scan_faster(backend: DenseBackend, mask: RowMask, k: int, query_count: int, scan_cost_ns: float) -> bool:
    row_count = len(mask.is_allowed)
    fraction = mask.allowed_count / row_count
    excess_cost_ns = min(
        max(query_count * backend.estimate_filter_excess_cost(k, fraction), _estimate_index_read_cost(backend)),
        backend.estimate_gather_cost(query_count, mask.allowed_count),
    )
    index_cost_ns = query_count * backend.estimate_query_cost(k) * fraction + excess_cost_ns
    return scan_cost_ns + MASK_READ_NS_PER_ROW * row_count < index_cost_ns


def _estimate_index_read_cost(backend: DenseBackend) -> float:
    """Return the nanoseconds to read the codes that every query needs. A query's cost assumes a batch shares them."""
    plan = backend.plan
    if not isinstance(plan, ScanPlan) or plan.partitioner is not None:
        return 0
    if plan.space.embedding_spec.bit_distance or backend.representatives is not None:
        return 0
    return direct.LOAD_BYTE_NS * backend.eligible_count * plan.space.dims
