"""`Index`, the entry point of every search. It validates the arguments and selects the backend."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

import numpy as np

from knn_fast._metrics import Metric
from knn_fast._metrics.embedding import NoEmbeddingError
from knn_fast._metrics.registry import COMPILED_METRICS
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search import executor
from knn_fast._search.backends.base import Backend
from knn_fast._search.backends.dense import DenseBackend, PlanSource
from knn_fast._search.dense_dataset import prepare_dense_dataset
from knn_fast._search.filtered_executor import Executor, create_executor
from knn_fast._search.params import (
    BuildParams,
    SearchParams,
    make_knn_params,
    validate_algorithm,
    validate_search_params,
)
from knn_fast._search.planner.cost_model import DEFAULT_COEFFICIENTS, CostCoefficients
from knn_fast._search.planner.plan import Plan
from knn_fast._search.planner.planner import Planner
from knn_fast._search.reduction import (
    INITIAL_MAX_TIES,
    BatchReducer,
    CompleteFunc,
    ReduceFunc,
    SearchPass,
    get_initial_max_count,
)
from knn_fast._search.results import (
    ChunkCallback,
    PartialResult,
    QuerySelection,
    RaggedResult,
    RectangularResult,
    SearchResult,
    SearchStats,
    allocate_rectangular_result,
    concatenate_results,
)
from knn_fast._search.small_batch import SmallBatchSearch, unpack_result
from knn_fast._search.symmetric_search import is_symmetric_search_faster, search_symmetrically
from knn_fast._typing import Array, BoolArray, Float64Array, Int32Array, Int64Array, Matrix, ProgressCallback
from knn_fast._utils.float_environment import preserve_subnormals
from knn_fast._utils.limits import MAX_ROWS
from knn_fast._utils.validation import validate_param
lazy from knn_fast._search.backends.pairwise import PairwiseBackend
lazy from knn_fast._search.backends.sparse import SparseBackend

MAX_DENSE_COLUMNS = 10_000_000
DEFAULT_EXPECTED_K = 10
NO_SCALING = ColumnScaling()
MAX_UNSTREAMED_RADIUS_QUERIES = 16


class Index:
    """An exact search index. It owns a copy of the training rows, is immutable, and may be shared between threads.

    Rows outside the mask `eligible` keep their row ids, but are never returned as neighbors. `expected_k` affects only
    the choice of plan.

    `plan` overrides that choice for dense rows under a compiled metric. It is a plan that was made for the same rows,
    metric and scaling, or a function that takes the planner and returns one.
    """

    @preserve_subnormals
    def __init__(
        self,
        rows: Matrix,
        metric: Metric,
        scaling: ColumnScaling = NO_SCALING,
        *,
        algorithm: str = "auto",
        eligible: BoolArray | None = None,
        expected_k: int = DEFAULT_EXPECTED_K,
        n_jobs: int | None = None,
        plan: PlanSource | None = None,
    ) -> None:
        params = _make_build_params(rows, metric, scaling, algorithm, eligible, expected_k, n_jobs)
        self.row_count = self.live_count = int(rows.shape[0])
        self.column_count = int(rows.shape[1])
        self.eligible_count = len(params.eligible_row_ids)
        self.metric = metric
        self.scaling = scaling
        self.requested_algorithm = algorithm
        self.expected_k = expected_k
        self._eligible = None if eligible is None else eligible.copy()
        self._backend = _create_backend(rows, params, plan)
        self.algorithm = self._backend.algorithm

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        """Rebuild on unpickling, because the index layout depends on the instruction set."""
        rebuild = partial(
            type(self), algorithm=self.requested_algorithm, eligible=self._eligible, expected_k=self.expected_k
        )
        return rebuild, (self.get_rows(), self.metric, self.scaling)

    @property
    def plan(self) -> Plan | None:
        """The plan in use. It is None for sparse rows, and for a metric that the kernels do not compute."""
        return self._backend.plan if isinstance(self._backend, DenseBackend) else None

    def get_rows(self, row_ids: Int64Array | None = None) -> Matrix:
        """Return a copy of the given training rows, or of all. The dtype may be narrower than the input's."""
        return self._backend.get_rows(row_ids)

    def get_live_row_ids(self) -> Int64Array:
        """Return the ascending ids of the rows that have not been removed."""
        return np.arange(self.row_count)

    @cached_property
    def max_group_size(self) -> int:
        """The number of rows in the largest group of `find_representatives`, or a bound on it."""
        representatives = self._backend.representatives
        return 1 if representatives is None else int(np.bincount(representatives[representatives >= 0]).max())

    def find_representatives(self) -> Int32Array | None:
        """Return, by row id, a label that duplicates share, or -1 for an ineligible row. None if there are few."""
        return self._backend.representatives

    def validate_queries(self, queries: Matrix) -> None:
        """Raise the error that a search would raise for an invalid value."""
        self._backend.validate_queries(queries)

    def search(
        self,
        queries: Matrix | None,
        params: SearchParams,
        n_jobs: int | None = None,
        progress: ProgressCallback | None = None,
        stats: SearchStats | None = None,
        max_count: int | None = None,
    ) -> SearchResult:
        """Return the neighbors of each query. The result is rectangular if `params` fixes their number.

        If `queries` is None, each training row is a query and is excluded from its own neighbors. With `include_ties`,
        a query that gets at least `max_count` neighbors may lack some of its ties.
        """
        params = self.validate_request(queries, params)
        backend = self._backend
        if type(backend) is DenseBackend and type(queries) is np.ndarray and progress is None and stats is None:
            small_search = backend.create_small_search(params, executor.MIN_PARALLEL_COST_NS, max_count, False)
            if small_search is not None and (small_result := small_search.search(queries)) is not None:
                return unpack_result(small_result)

        if queries is None and is_symmetric_search_faster(backend, params, n_jobs):
            return search_symmetrically(backend, params, n_jobs, progress, stats or SearchStats())

        options = executor.ExecutionOptions(
            max_count=max_count, merges_identical=params.fixed_neighbor_count is not None
        )
        batch_executor = create_executor(backend, queries, params, n_jobs, progress, options)
        query_count = self.row_count if queries is None else queries.shape[0]
        result: SearchResult
        if params.fixed_neighbor_count is None:
            result = _collect_ragged_result(batch_executor, query_count, n_jobs)
        else:
            result = allocate_rectangular_result(query_count, params.fixed_neighbor_count)
            batch_executor.fill_result(result)
        if stats is not None:
            batch_executor.add_stats(stats)
        return result

    def search_small_batch(self, queries: Array, params: SearchParams, n_jobs: int | None) -> SearchResult | None:
        """`search` with little overhead. Return None if the batch or one of its ties is large.

        It also returns None in flush-to-zero mode, so a caller may reduce the result in the current mode.
        """
        if type(self._backend) is not DenseBackend:
            return None
        small_search = self._create_small_search(self.validate_request(queries, params))
        result = None if small_search is None else small_search.search(queries)
        return None if result is None else unpack_result(result)

    def prepare_small_search(self, params: SearchParams) -> SmallBatchSearch | None:
        """Return a reusable `search_small_batch`, or None if there is none, or `params` must be validated per batch."""
        k, radius = params.k, params.radius
        if radius is None:
            is_valid = type(k) is int and 0 < k <= self.eligible_count
        else:
            is_valid = type(radius) is float and radius >= 0 and (k is None or (type(k) is int and k > 0))
        return self._create_small_search(params) if is_valid and params.row_filter is None else None

    def _create_small_search(self, params: SearchParams) -> SmallBatchSearch | None:
        backend = self._backend
        if type(backend) is not DenseBackend:
            return None
        max_count = None if params.k is None else params.k + INITIAL_MAX_TIES
        return backend.create_small_search(params, executor.MIN_PARALLEL_COST_NS, max_count, True)

    def search_rectangular(
        self, queries: Matrix | None, k: int, n_jobs: int | None = None, progress: ProgressCallback | None = None
    ) -> RectangularResult:
        """`search` for exactly `k` neighbors of each query."""
        result = self.search(queries, make_knn_params(k), n_jobs, progress)
        assert isinstance(result, RectangularResult)
        return result

    def search_ragged(
        self,
        queries: Matrix | None,
        params: SearchParams,
        n_jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> RaggedResult:
        """`search`, with the result in ragged form for any `params`."""
        return self.search(queries, params, n_jobs, progress).to_ragged()

    def stream(
        self,
        queries: Matrix | None,
        params: SearchParams,
        chunk_callback: ChunkCallback,
        n_jobs: int | None = None,
        progress: ProgressCallback | None = None,
        max_count: int | None = None,
    ) -> None:
        """`search` in bounded memory: pass each chunk's result to `chunk_callback`, on the thread that computed it."""
        params = self.validate_request(queries, params)
        options = executor.ExecutionOptions(max_count=max_count)
        create_executor(self._backend, queries, params, n_jobs, progress, options).stream_results(chunk_callback)

    def stream_unsorted(
        self, queries: Matrix | None, radius: float | Float64Array, chunk_callback: ChunkCallback, n_jobs: int | None
    ) -> None:
        """`stream` the rows within `radius`. The order of a query's neighbors depends on the index."""
        params = self.validate_request(queries, SearchParams(radius=radius))
        options = executor.ExecutionOptions(is_sorted=False)
        create_executor(self._backend, queries, params, n_jobs, None, options).stream_results(chunk_callback)

    def count_neighbors(self, queries: Matrix, radius: float | Float64Array, n_jobs: int | None = None) -> Int64Array:
        """Return the number of rows within `radius` of each query. A tree refines only those near the boundary."""
        params = self.validate_request(queries, SearchParams(radius=radius))
        counts = np.zeros(queries.shape[0], np.int64)

        def add_refined_counts(selection: QuerySelection, result: SearchResult) -> None:
            counts[selection] += np.diff(result.to_ragged().query_offsets)

        options = executor.ExecutionOptions(is_sorted=False, interior_counts=counts)
        create_executor(self._backend, queries, params, n_jobs, None, options).stream_results(add_refined_counts)
        return counts

    @preserve_subnormals
    def search_and_reduce(
        self,
        queries: Matrix | None,
        params: SearchParams,
        reduce_func: ReduceFunc,
        n_jobs: int | None = None,
        progress: ProgressCallback | None = None,
        complete_func: CompleteFunc | None = None,
    ) -> Array:
        """Apply `reduce_func` to each query's neighbors, one chunk at a time, so that memory stays bounded."""
        params = self.validate_request(queries, params)
        if type(queries) is np.ndarray and progress is None:
            result = self.search_small_batch(queries, params, n_jobs)
            if result is not None:
                return reduce_func(result if complete_func is None else complete_func(slice(0, len(queries)), result))
        if queries is not None and queries.shape[0] <= (MAX_UNSTREAMED_RADIUS_QUERIES if params.k is None else 1):
            if complete_func is None:
                return reduce_func(self.search(queries, params, n_jobs, progress))
            result = self.search(queries, params, n_jobs, progress, None, get_initial_max_count(params))
            return reduce_func(complete_func(slice(0, result.query_count), result))
        query_count = self.live_count if queries is None else queries.shape[0]
        reducer = BatchReducer(query_count, reduce_func, complete_func, progress)
        return reducer.compute_output(self._make_search_pass(queries, params, n_jobs), params, self.live_count)

    def _make_search_pass(self, queries: Matrix | None, params: SearchParams, n_jobs: int | None) -> SearchPass:
        def run_pass(
            chunk_callback: ChunkCallback, query_indices: Int64Array | None, max_count: int | None
        ) -> list[executor.SkippedQueries]:
            is_selected = None
            if query_indices is not None:
                is_selected = np.zeros(self.row_count if queries is None else queries.shape[0], bool)
                is_selected[query_indices] = True
            options = executor.ExecutionOptions(is_selected, max_count, merges_identical=is_selected is None)
            batch_executor = create_executor(self._backend, queries, params, n_jobs, None, options)
            batch_executor.stream_results(chunk_callback)
            return batch_executor.skipped_queries

        return run_pass

    def validate_request(self, queries: Matrix | None, params: SearchParams) -> SearchParams:
        """Return `params` in the types that the kernels take."""
        if queries is None:
            return validate_search_params(params, self, None)
        query_count, column_count = queries.shape
        if column_count != self.column_count:
            raise ValueError(f"The queries have {column_count} columns, but the training data has {self.column_count}")
        return validate_search_params(params, self, query_count)


def create_planner(
    rows: Array,
    metric: Metric,
    scaling: ColumnScaling = NO_SCALING,
    *,
    algorithm: str = "auto",
    expected_k: int = DEFAULT_EXPECTED_K,
    n_jobs: int | None = None,
    coefficients: CostCoefficients = DEFAULT_COEFFICIENTS,
) -> Planner:
    """Return the planner of an `Index` with the same arguments, for dense rows under a compiled metric."""
    params = _make_build_params(rows, metric, scaling, algorithm, None, expected_k, n_jobs)
    return Planner(prepare_dense_dataset(rows, params), params, coefficients)


def _make_build_params(
    rows: Matrix,
    metric: Metric,
    scaling: ColumnScaling,
    algorithm: str,
    eligible: BoolArray | None,
    expected_k: int,
    n_jobs: int | None,
) -> BuildParams:
    validate_algorithm(algorithm)
    validate_param("n_jobs", n_jobs)
    row_count, column_count = rows.shape
    if row_count == 0 or column_count == 0:
        raise ValueError(f"The training data needs at least one row and one column, but has shape {rows.shape}")
    if row_count > MAX_ROWS or (isinstance(rows, np.ndarray) and column_count > MAX_DENSE_COLUMNS):
        raise ValueError(
            f"The training data has shape {rows.shape}, which exceeds the limit of {MAX_ROWS:,} rows and "
            f"{MAX_DENSE_COLUMNS:,} dense columns. Shard the rows with knn_fast.dask, or use a sparse matrix."
        )
    eligible_row_ids = np.arange(row_count, dtype=np.int32)
    if eligible is not None:
        eligible_row_ids = eligible_row_ids[eligible]
    if len(eligible_row_ids) == 0:
        raise ValueError("Every training row has a weight of zero")
    return BuildParams(metric, scaling, algorithm, eligible_row_ids, expected_k, n_jobs)


def _create_backend(rows: Matrix, params: BuildParams, plan: PlanSource | None) -> Backend:
    if params.metric.name not in COMPILED_METRICS:
        return PairwiseBackend(rows, params)
    if not isinstance(rows, np.ndarray):
        return SparseBackend(rows, params)
    try:
        dataset = prepare_dense_dataset(rows, params)
    except NoEmbeddingError:
        return PairwiseBackend(rows, params)
    return DenseBackend(dataset, params, plan)


def _collect_ragged_result(batch_executor: Executor, query_count: int, n_jobs: int | None) -> RaggedResult:
    parts: list[PartialResult] = []

    def append_part(selection: QuerySelection, result: SearchResult) -> None:
        parts.append(PartialResult(selection, result.to_ragged()))

    batch_executor.stream_results(append_part)
    return concatenate_results(parts, query_count, n_jobs)
