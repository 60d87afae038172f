"""A self-query that compares most pairs of rows once, and not once in each direction.

Each row first gets a radius that probably contains its k neighbors. A pair within the smaller of its two radii is also
within the larger. So it suffices that each row searches, within its radius, the rows with smaller radii, and that every
pair it finds counts for both. A row then has all rows within its radius. The few that have fewer than k of them are
searched again in the ordinary way, so the radii affect only the time.
"""

import math
from threading import Lock

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.backends.base import Backend
from knn_fast._search.backends.dense import DenseBackend
from knn_fast._search.executor import BatchExecutor, ExecutionOptions
from knn_fast._search.params import SearchParams
from knn_fast._search.planner.plan import ScanPlan
from knn_fast._search.results import (
    QuerySelection,
    RectangularResult,
    SearchResult,
    SearchStats,
    allocate_rectangular_result,
)
from knn_fast._search.row_filter import RowFilter, RowMask
from knn_fast._typing import Float64Array, ProgressCallback
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast._utils.threads import get_thread_count

SYMMETRIC_METRICS = frozenset(["euclidean", "sqeuclidean", "manhattan", "cosine", "correlation"])
ROWS_PER_SAMPLE_ROW = 16
RADIUS_MARGIN_DEVIATIONS = 2.3  # about one row in a hundred gets a radius that is too small
# Rows are searched in batches of similar radii, each against itself and the earlier ones.
MIN_BATCH_COUNT = 8
MAX_BATCH_COUNT = 16
MIN_BATCH_ROWS_PER_THREAD = 1536
MIN_SCAN_COST_RATIO = 2.5  # to the cost of refining all rows within a radius
MIN_THREAD_COST_NS_PER_EDGE = 150  # so that threads seldom wait to insert their edges
NO_ROW_ID = np.iinfo(np.int64).max


def _choose_sample_rank(k: int) -> int:
    """Return a number that the sample rows among a row's k neighbors seldom reach. Their count is about Poisson."""
    mean = k / ROWS_PER_SAMPLE_ROW
    return math.ceil(mean + RADIUS_MARGIN_DEVIATIONS * math.sqrt(mean) + 0.5)


def _count_batches(row_count: int, n_jobs: int | None) -> int:
    return min(row_count // (MIN_BATCH_ROWS_PER_THREAD * get_thread_count(n_jobs)), MAX_BATCH_COUNT)


def _is_index_suitable(backend: DenseBackend) -> bool:
    """Distances must be bit-identical in both directions, and a mask must save the scan of the rows that it rejects."""
    plan, metric = backend.plan, backend.metric_params
    if not isinstance(plan, ScanPlan) or metric.kind not in SYMMETRIC_METRICS or metric.has_categorical_or_nan:
        return False
    if backend.representatives is not None or backend.eligible_count < len(backend.stored_row_ids):
        return False
    is_plain_scan = plan.partitioner is None and not (plan.is_norm_sorted or plan.space.has_projection)
    return is_plain_scan and not plan.space.embedding_spec.bit_distance


def is_symmetric_search_faster(backend: Backend, params: SearchParams, n_jobs: int | None) -> bool:
    """Return whether `search_symmetrically` applies to a self-query with `params`, and saves time."""
    k = params.k
    if k is None or params.is_restricted or params.include_ties:
        return False
    if not isinstance(backend, DenseBackend) or not _is_index_suitable(backend):
        return False
    edge_count = ROWS_PER_SAMPLE_ROW * _choose_sample_rank(k)
    scan_ns = backend.estimate_query_cost(1)
    refinement_ns = backend.estimate_query_cost(edge_count) - scan_ns
    return (
        _count_batches(backend.eligible_count, n_jobs) >= MIN_BATCH_COUNT
        and scan_ns >= MIN_SCAN_COST_RATIO * refinement_ns
        and scan_ns >= MIN_THREAD_COST_NS_PER_EDGE * edge_count * get_thread_count(n_jobs)
    )


def _estimate_radii(backend: Backend, k: int, n_jobs: int | None, stats: SearchStats) -> Float64Array:
    """Return each row's distance to a neighbor of small rank in a sample of the rows."""
    row_count = backend.eligible_count
    sample = kernels.sample_stratified(np.arange(row_count, dtype=np.int32), row_count // ROWS_PER_SAMPLE_ROW)
    is_sampled = np.zeros(row_count, bool)
    is_sampled[sample] = True
    params = SearchParams(_choose_sample_rank(k), row_filter=RowFilter(RowMask(is_sampled)), pads_result=True)
    radii = np.empty(row_count)

    def store_radii(selection: QuerySelection, neighbors: SearchResult) -> None:
        radii[selection] = neighbors.distances[:, -1]

    executor = BatchExecutor(backend, None, params, n_jobs, None)
    executor.stream_results(store_radii)
    executor.add_stats(stats)
    return radii


@preserve_subnormals
def search_symmetrically(
    backend: Backend, params: SearchParams, n_jobs: int | None, progress: ProgressCallback | None, stats: SearchStats
) -> RectangularResult:
    """Return the `params.k` nearest other rows of every training row, and add the work to `stats`."""
    assert params.k is not None
    row_count = backend.eligible_count
    radii = _estimate_radii(backend, params.k, n_jobs, stats)
    graph = allocate_rectangular_result(row_count, params.k)
    graph.distances.fill(np.inf)
    graph.row_ids.fill(NO_ROW_ID)
    reverse_radii = np.full(row_count, -np.inf)  # within a batch, each row finds its own pairs
    is_allowed = np.zeros(row_count, bool)
    lock = Lock()

    def insert_edges(selection: QuerySelection, edges: SearchResult) -> None:
        assert not isinstance(selection, slice)
        distances, row_ids, query_offsets = edges.to_ragged()
        with lock:
            kernels.insert_graph_edges(
                graph.distances, graph.row_ids, selection, distances, row_ids, query_offsets, reverse_radii
            )

    for batch_row_ids in np.array_split(radii.argsort(), _count_batches(row_count, n_jobs)):
        is_selected = np.zeros(row_count, bool)
        is_selected[batch_row_ids] = True
        is_allowed = is_allowed | is_selected
        radius_params = SearchParams(radius=radii, row_filter=RowFilter(RowMask(is_allowed)))
        options = ExecutionOptions(is_selected, is_sorted=False)
        executor = BatchExecutor(backend, None, radius_params, n_jobs, progress, options)
        executor.stream_results(insert_edges)
        executor.add_stats(stats)
        reverse_radii[batch_row_ids] = radii[batch_row_ids]

    is_incomplete = graph.row_ids[:, -1] == NO_ROW_ID
    if is_incomplete.any():
        executor = BatchExecutor(backend, None, params, n_jobs, None, ExecutionOptions(is_incomplete))
        executor.fill_result(graph)
        executor.add_stats(stats)
    return graph
