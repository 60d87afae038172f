"""The direct scan: a search that reads dense rows in place, for a batch that would not amortize an index."""

from functools import lru_cache

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._metrics import Metric
from knn_fast._metrics.params import build_metric_params, is_unscaled
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search.params import SearchParams
from knn_fast._search.results import RaggedResult, RectangularResult, SearchResult, SearchStats, merge_results
from knn_fast._typing import Array, Int32Array
from knn_fast._utils.threads import get_thread_count, run_tasks

# Approximate times on one core with AVX2. A pair is one query and one row.
LOAD_ROW_NS = 2
LOAD_BYTE_NS = 0.04
PAIR_NS = 0.12
PAIR_COLUMN_NS = 0.018
QUERY_NS = 200
NEIGHBOR_NS = 60
NEIGHBOR_COLUMN_NS = 0.5
INDEX_FIXED_NS = 300_000
INDEX_ROW_NS = 35
INDEX_VALUE_NS = 2

MIN_PARALLEL_COST_NS = 140_000  # for less work, waking a thread and merging its results saves no time
WORKER_DELAY_NS = 25_000  # a worker starts later than the caller, and waking a caller that waits for it is slow too
MAX_CACHED_METRICS = 16
MAX_QUERIES_PER_STRIPE = 256  # with more, a thread passes over its rows several times, so splitting them saves nothing
MIN_STRIPE_ROWS_PER_NEIGHBOR = 64  # each stripe refines its own k neighbors


def get_direct_kind(metric: Metric, scaling: ColumnScaling) -> str | None:
    """Return the kind of distance if the direct scan computes it, and None otherwise."""
    return metric.name if metric.name in kernels.DIRECT_METRIC_KINDS and is_unscaled(metric, scaling) else None


@lru_cache(MAX_CACHED_METRICS)
def get_direct_metric(kind: str, column_count: int) -> kernels.DirectMetric:
    """They are cached, because building one takes longer than a small search."""
    return kernels.DirectMetric(build_metric_params(Metric(kind, {}), ColumnScaling(), column_count))


def estimate_scan_cost(rows: Array, row_count: int, query_count: int) -> float:
    """Return the nanoseconds that a direct scan takes to filter `row_count` of `rows`."""
    column_count: int = rows.shape[1]
    load_ns = LOAD_ROW_NS + LOAD_BYTE_NS * column_count * rows.itemsize
    return row_count * (load_ns + query_count * (PAIR_NS + PAIR_COLUMN_NS * column_count))


def estimate_index_cost(row_count: int, column_count: int) -> float:
    """Return the nanoseconds that an index takes to build."""
    return INDEX_FIXED_NS + row_count * (INDEX_ROW_NS + INDEX_VALUE_NS * column_count)


def search_directly(
    rows: Array,
    kind: str,
    queries: Array,
    params: SearchParams,
    n_jobs: int | None,
    scan_cost_ns: float,
    selected_rows: Int32Array | None = None,
    row_ids: Int32Array | None = None,
    query_row_ids: Int32Array | None = None,
    max_count: int | None = None,
    stats: SearchStats | None = None,
) -> SearchResult | None:
    """Search `rows`, or only its `selected_rows`, whose ids are `row_ids`. Return None if a value is invalid.

    Both matrices are kernel arrays, and `params` is validated. It has a k, and its row filter is not applied.
    `query_row_ids` and `max_count` are as in `KernelRequest`. The caller has suspended flush-to-zero mode.
    """
    k, (query_count, column_count) = params.k, queries.shape
    assert k is not None
    scan = kernels.DirectScan(rows, get_direct_metric(kind, column_count), selected_rows, row_ids)
    request = kernels.KernelRequest(k, params.radius, params.include_ties, query_row_ids, max_count)
    cost_ns = scan_cost_ns + query_count * (QUERY_NS + k * (NEIGHBOR_NS + NEIGHBOR_COLUMN_NS * column_count))
    thread_count = 1
    if cost_ns > MIN_PARALLEL_COST_NS:
        thread_count = min(get_thread_count(n_jobs), int(cost_ns / MIN_PARALLEL_COST_NS) + 1)
    try:
        if thread_count > 1:
            row_count = len(rows if selected_rows is None else selected_rows)
            return _search_in_parallel(scan, request, queries, params, row_count, _split_work(cost_ns, thread_count))
        if params.fixed_neighbor_count is None:
            return _search_ragged(scan, request, queries, 0, 1)
        arrays = np.empty((query_count, k)), np.empty((query_count, k), np.int64)
        scan.search(request, queries, kernels.RectangularWriter(*arrays), 0, query_count)
        return tuple.__new__(RectangularResult, arrays)  # twice as fast as the generated constructor
    except kernels.InvalidQueryError, kernels.InvalidRowError:
        return None
    finally:
        if stats is not None:
            stats.add_request(request)


def _split_work(cost_ns: float, thread_count: int) -> list[float]:
    """Return the boundaries of the threads' shares, from 0 to 1. The first, which the caller takes, is the largest."""
    worker_share = cost_ns / (cost_ns + WORKER_DELAY_NS) / thread_count
    return [0, *(1 - worker_share * worker_count for worker_count in reversed(range(thread_count)))]


def _search_ragged(
    scan: kernels.DirectScan, request: kernels.KernelRequest, queries: Array, stripe_start: float, stripe_stop: float
) -> RaggedResult:
    writer = kernels.RaggedWriter(len(queries))
    scan.search(request, queries, writer, 0, len(queries), stripe_start, stripe_stop)
    return RaggedResult(*writer.get_arrays())


def _search_in_parallel(
    scan: kernels.DirectScan,
    request: kernels.KernelRequest,
    queries: Array,
    params: SearchParams,
    row_count: int,
    boundaries: list[float],
) -> SearchResult:
    """Give each thread a stripe of the rows if they are many, and otherwise a range of the queries."""
    query_count, k = len(queries), request.k
    thread_count = len(boundaries) - 1
    if params.fixed_neighbor_count is None:
        stripe_results: list[SearchResult] = []

        def search_ragged_stripe(row_stripe: int) -> None:
            stripe_results.append(_search_ragged(scan, request, queries, *boundaries[row_stripe : row_stripe + 2]))

        run_tasks(search_ragged_stripe, thread_count, thread_count, request.cancel)
        return merge_results(stripe_results, params)

    result = RectangularResult(np.empty((query_count, k)), np.empty((query_count, k), np.int64))
    has_many_rows = row_count >= MIN_STRIPE_ROWS_PER_NEIGHBOR * k * thread_count
    if query_count < thread_count or (has_many_rows and query_count <= MAX_QUERIES_PER_STRIPE):
        _search_stripes(scan, request, queries, result, boundaries)
        return result

    def search_range(range_index: int) -> None:
        start = int(query_count * boundaries[range_index])
        stop = int(query_count * boundaries[range_index + 1])
        writer = kernels.RectangularWriter(result.distances[start:], result.row_ids[start:])
        scan.search(request, queries, writer, start, stop)

    run_tasks(search_range, thread_count, thread_count, request.cancel)
    return result


def _search_stripes(
    scan: kernels.DirectScan,
    request: kernels.KernelRequest,
    queries: Array,
    result: RectangularResult,
    boundaries: list[float],
) -> None:
    """The scan's distances are finite, so a stripe's padding is ordered last, and can be merged like any neighbor."""
    query_count, k = result.row_ids.shape
    stripe_count = len(boundaries) - 1
    distances = np.empty((stripe_count, query_count, k))
    row_ids = np.empty((stripe_count, query_count, k), np.int64)

    def search_stripe(row_stripe: int) -> None:
        writer = kernels.RectangularWriter(distances[row_stripe], row_ids[row_stripe])
        scan.search(request, queries, writer, 0, query_count, boundaries[row_stripe], boundaries[row_stripe + 1])

    run_tasks(search_stripe, stripe_count, stripe_count, request.cancel)
    kernels.select_neighbors(
        kernels.KernelRequest(k),
        distances.swapaxes(0, 1).ravel(),
        row_ids.swapaxes(0, 1).ravel(),
        np.arange(0, distances.size + 1, stripe_count * k, dtype=np.int64),
        kernels.RectangularWriter(*result),
    )
