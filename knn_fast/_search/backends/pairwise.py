"""Brute-force search over distances that the kernels do not compute: precomputed, from a callable, or from SciPy."""

import sys
from copy import copy
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._metrics.params import compute_inverse_covariance
from knn_fast._metrics.registry import SCIPY_METRICS, MetricFunction
from knn_fast._optional import import_optional
from knn_fast._search.backends.base import Backend, QueryChunk, QueryWindow
from knn_fast._search.invalid_values import QUERY_INPUT_NAME, TRAINING_INPUT_NAME, ValueValidator
from knn_fast._search.kernel_arrays import copy_rows
from knn_fast._search.params import NON_TREE_ALGORITHMS, BuildParams
from knn_fast._search.results import compute_offsets
from knn_fast._typing import CsrMatrix, Float64Array, Int32Array, Int64Array, Matrix

MAX_BLOCK_VALUES = 1 << 18
MAX_CDIST_OPERATIONS = 1 << 20  # in one call of cdist, which Ctrl-C cannot interrupt
VALUE_COST_NS = 2.0
MIN_CDIST_SUBSET_ROWS = 128


class _Candidates(NamedTuple):
    """Unsorted distances for a block of queries, in the layout that `kernels.select_neighbors` takes."""

    distances: Float64Array
    row_ids: Int64Array
    """One for each distance, or one list that all queries share."""
    query_offsets: Int64Array


class PairwiseBackend(Backend):
    """Evaluates every pair, because the distance need not even satisfy the triangle inequality."""

    def __init__(self, rows: Matrix, params: BuildParams) -> None:
        _validate_build_params(rows, params)
        super().__init__(params, rows.shape[0])
        self._metric = params.metric
        self._scaling = params.scaling
        self._is_precomputed = params.metric.name == "precomputed"
        self.supports_subsets = not self._is_precomputed  # the input is as large as the work of a search
        self.min_subset_rows = MIN_CDIST_SUBSET_ROWS if params.metric.function is None else 1
        self._eligible_row_ids = params.eligible_row_ids.astype(np.int64)
        # A function that takes `missing_values`, as the imputer's does, handles NaN itself.
        self._accepts_nan = params.metric.function is not None and "missing_values" in params.metric.params
        rejects_nan = np.full(1, not self._accepts_nan)
        self._validator = ValueValidator(
            params.scaling, params.metric.name, np.full(1, sys.float_info.max), rejects_nan
        )

        row_count, column_count = rows.shape
        is_dense = isinstance(rows, np.ndarray)
        block_size = max(MAX_BLOCK_VALUES // column_count, 1) if is_dense else row_count
        for start in range(0, row_count, block_size):
            self._validate_values(rows[start : start + block_size], TRAINING_INPUT_NAME, start)
        self.stored_rows = copy_rows(rows, rows.dtype, params.n_jobs) if is_dense else rows.copy()
        self.stored_row_ids = np.arange(row_count, dtype=np.int32)
        self._is_every_row_eligible = len(self._eligible_row_ids) == row_count
        if not self._is_precomputed:
            eligible_rows = self.stored_rows if self._is_every_row_eligible else rows[self._eligible_row_ids]
            self._scaled_rows = self._scale_rows(eligible_rows)

    def get_rows(self, row_ids: Int64Array | None) -> Matrix:
        return self.stored_rows.copy() if row_ids is None else self.stored_rows[row_ids]

    def estimate_query_cost(self, k: int | None) -> float:
        if self._metric.function is not None:
            return 0  # selects one thread: the function holds the GIL, and need not be thread-safe
        values_per_row = 1 if self._is_precomputed else self.stored_rows.shape[1]
        return VALUE_COST_NS * len(self._eligible_row_ids) * values_per_row

    def create_subset(self, row_ids: Int32Array, n_jobs: int | None) -> Backend:
        subset = copy(self)
        subset._eligible_row_ids = row_ids.astype(np.int64)
        subset._is_every_row_eligible = False
        subset._scaled_rows = self._scale_rows(self.stored_rows[row_ids])
        return subset

    def estimate_subset_build_cost(self, row_count: int) -> float:
        return 0  # one query costs more

    def validate_queries(self, queries: Matrix) -> None:
        self._validate_values(self.convert_queries(queries), QUERY_INPUT_NAME, 0)

    def convert_queries(self, queries: Matrix) -> Matrix:
        if self._is_precomputed or self._metric.function is not None or isinstance(queries, np.ndarray):
            return queries
        return queries.toarray()

    def search_chunk(self, window: QueryWindow, chunk: QueryChunk, writer: kernels.ResultWriter) -> None:
        request = window.request
        is_graph = self._is_precomputed and not isinstance(window.queries, np.ndarray)
        block_size = chunk.stop - chunk.start if is_graph else max(MAX_BLOCK_VALUES // len(self._eligible_row_ids), 1)
        for start in range(chunk.start, chunk.stop, block_size):
            _raise_if_cancelled(request)
            queries = window.queries[start : min(start + block_size, chunk.stop)]
            self._validate_values(queries, QUERY_INPUT_NAME, window.start + start)
            candidates = self._read_graph(queries) if is_graph else self._compute_candidates(queries, request)
            min_neighbor_count = kernels.select_neighbors(
                request, candidates.distances, candidates.row_ids, candidates.query_offsets, writer, start
            )
            if is_graph and min_neighbor_count < request.k and not request.is_restricted:
                required_count = request.k + 1 if request.is_self_query else request.k
                raise ValueError(  # scikit-learn's wording
                    f"{required_count} neighbors per samples are required, but some samples have only "
                    f"{np.diff(candidates.query_offsets).min()}. "
                    "Decrease number of neighbors used or recompute the graph with more."
                )

    def _validate_values(self, rows: Matrix, input_name: str, first_row: int) -> None:
        values = rows if isinstance(rows, np.ndarray) else rows.data
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            if isinstance(rows, np.ndarray):
                self._validator.validate_dense(rows, input_name, first_row)
            else:
                self._validator.validate_csr(rows.indptr, rows.indices, values, input_name, first_row)
        if self._is_precomputed and values.size and values.min() < 0:
            raise ValueError("Negative values in data passed to precomputed distance matrix.")

    def _scale_rows(self, rows: Matrix) -> Matrix:
        scaling = self._scaling
        scipy_metric = SCIPY_METRICS.get(self._metric.name)
        if scipy_metric is not None and scipy_metric.is_boolean:
            return rows != 0
        if scaling.factor is None:
            if isinstance(rows, np.ndarray) and rows.dtype != np.float64:
                return copy_rows(rows, np.dtype(np.float64))
            return rows.astype(np.float64, copy=False)
        if not isinstance(rows, np.ndarray):
            return rows.multiply(scaling.factor).tocsr()
        shifted_rows = rows if scaling.origin is None else rows - scaling.origin
        return shifted_rows * scaling.factor

    def _read_graph(self, graph: CsrMatrix) -> _Candidates:
        """In a precomputed sparse graph, only the stored entries are candidates."""
        distances = graph.data.astype(np.float64)
        row_ids = graph.indices.astype(np.int64)
        if self._is_every_row_eligible:
            return _Candidates(distances, row_ids, graph.indptr.astype(np.int64))
        is_eligible = np.isin(row_ids, self._eligible_row_ids)
        return _Candidates(distances[is_eligible], row_ids[is_eligible], compute_offsets(is_eligible)[graph.indptr])

    def _compute_candidates(self, queries: Matrix, request: kernels.KernelRequest) -> _Candidates:
        if self._is_precomputed:
            distances = queries if self._is_every_row_eligible else queries[:, self._eligible_row_ids]
        elif self._metric.function is None:
            distances = self._compute_scipy_distances(queries, request)
        else:
            distances = self._compute_callable_distances(queries, self._metric.function)
        query_offsets = np.arange(queries.shape[0] + 1, dtype=np.int64) * len(self._eligible_row_ids)
        flat_distances = np.ascontiguousarray(distances, np.float64).reshape(query_offsets[-1])
        return _Candidates(flat_distances, self._eligible_row_ids, query_offsets)

    def _compute_scipy_distances(self, queries: Matrix, request: kernels.KernelRequest) -> Float64Array:
        cdist = import_optional("scipy.spatial.distance", "sparse").cdist
        name = self._metric.name
        metric_params = self._metric.params
        if name == "mahalanobis":
            metric_params = {"VI": compute_inverse_covariance(self._metric, queries.shape[1])}
        scaled_queries = self._scale_rows(queries)
        block_size = max(MAX_CDIST_OPERATIONS // scaled_queries.size, 1)
        distances = np.empty((len(scaled_queries), len(self._scaled_rows)))
        for start in range(0, len(self._scaled_rows), block_size):
            _raise_if_cancelled(request)
            block = slice(start, start + block_size)
            distances[:, block] = cdist(scaled_queries, self._scaled_rows[block], name, **metric_params)
        if (distances >= 0).all():
            return distances
        if name == "mahalanobis":
            raise ValueError("A squared mahalanobis distance is negative: the matrix is not positive semi-definite")
        return np.nan_to_num(distances, nan=0.0, posinf=np.inf).clip(0)  # NaN is 0 / 0, between rows of zeros

    def _compute_callable_distances(self, queries: Matrix, function: MetricFunction) -> Float64Array:
        rows = _split_rows(self._scaled_rows)
        scaled_queries = _split_rows(self._scale_rows(queries))
        distances = np.array(
            [[function(query, row, **self._metric.params) for row in rows] for query in scaled_queries], np.float64
        )
        if self._accepts_nan:
            distances[np.isnan(distances)] = np.inf  # the rows have no column in common
        if not (distances >= 0).all():
            raise ValueError(f"The metric function returned {distances.min()}, but a distance must be 0 or more")
        return distances


def _validate_build_params(rows: Matrix, params: BuildParams) -> None:
    metric = params.metric
    if metric.name == "precomputed":
        if rows.shape[0] != rows.shape[1]:
            raise ValueError(f"Precomputed matrix must be square. Input is a {rows.shape[0]}x{rows.shape[1]} matrix.")
        if params.algorithm not in NON_TREE_ALGORITHMS:
            raise ValueError(
                f"Metric 'precomputed' not valid for algorithm {params.algorithm!r}: use 'auto' or 'brute'"
            )
    elif metric.function is None:
        if not isinstance(rows, np.ndarray):
            raise ValueError(f"Metric {metric.name!r} not valid for sparse input")
        categorical_mask = params.scaling.categorical_mask
        if categorical_mask is not None and categorical_mask.any():
            column = params.scaling.describe_column(int(categorical_mask.argmax()))
            raise ValueError(f"The {metric.name} metric needs numbers, but {column} is categorical")


def _raise_if_cancelled(request: kernels.KernelRequest) -> None:
    if request.is_cancelled:
        raise InterruptedError("the search was cancelled")


def _split_rows(rows: Matrix) -> list[Matrix]:
    """Sparse rows stay 2-D, which is how scikit-learn passes them to a callable."""
    if isinstance(rows, np.ndarray):
        return list(rows)
    return [rows[row : row + 1] for row in range(rows.shape[0])]
