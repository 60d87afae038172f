"""Search of sparse rows through an inverted index. Memory grows with the stored values, not with the columns."""

import math
from copy import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knn_fast._kernels import kernels
from knn_fast._metrics.params import MetricParams, build_metric_params
from knn_fast._metrics.registry import COMPILED_METRICS, SPARSE_METRIC_NAMES, SparseBoundKind
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search.arithmetic import ceil_div
from knn_fast._search.backends.base import ASSUMED_RADIUS_K, SUBSET_OVERHEAD_NS, Backend, QueryChunk, QueryWindow
from knn_fast._search.duplicates import (
    StorageOrder,
    compute_storage_order,
    find_representatives,
    group_identical_rows,
    select_indexed_rows,
)
from knn_fast._search.invalid_values import QUERY_INPUT_NAME, TRAINING_INPUT_NAME, ValueValidator
from knn_fast._search.kernel_arrays import DType
from knn_fast._search.params import BuildParams, validate_algorithm
from knn_fast._typing import Array, CsrMatrix, Float64Array, Int32Array, Int64Array, Matrix
from knn_fast._utils.threads import map_ranges

MAX_SEGMENT_ROWS = 1 << 14  # the most that a posting can address; each segment adds a fixed cost for each query term
MAX_SEGMENT_VALUES = 1 << 29  # a segment's offsets fit in 32 bits
FINGERPRINT_WORDS = 2
TYPICAL_VALUE_SAMPLE_SIZE = 64
MAX_TYPICAL_VALUE_EXPONENT = 400  # keeps its square finite and nonzero

# The cost of each pass, expressed as the bytes that a copy of equal duration would move.
COPY_BYTES_PER_ITEM = 8
BUILD_BYTES_PER_VALUE = 32

# The estimate of a query's time, which sets the number of threads.
QUERY_OVERHEAD_NS = 1000
NEIGHBOR_COST_NS = 200
ROW_COST_NS = 1 / 16
VALUE_COST_NS = 1 / 256
BUILD_NS_PER_VALUE = 10


class CsrArrays(NamedTuple):
    """CSR rows. The kernels read these fields by name."""

    row_offsets: Int64Array
    columns: Array  # int32 or int64
    values: Array  # float32 or float64


class SparseMetricParams(NamedTuple):
    """The kernels read these fields by name."""

    kind: str
    bound: SparseBoundKind
    factor: Float64Array | None
    divisor: float
    is_binarized: bool
    """The distance depends only on which values, or which differences, are zero."""
    typical_value: float
    """The unit of the embedding, which keeps its coordinates within the range of float32."""


class SparseBackend(Backend):
    def __init__(self, rows: CsrMatrix, params: BuildParams) -> None:
        _validate_build_params(params)
        row_count, column_count = rows.shape
        super().__init__(params, row_count)
        # Without weights all columns are alike, so one column's parameters serve for all.
        is_weighted = params.scaling.factor is not None or bool(params.metric.params)
        if is_weighted:
            dense_params = build_metric_params(params.metric, params.scaling, column_count)
        else:
            dense_params = build_metric_params(params.metric, ColumnScaling(), 1)
        self._validator = ValueValidator(
            params.scaling, f"sparse {params.metric.name}", dense_params.max_magnitude, rejects_nan=np.ones(1, bool)
        )
        self._safe_magnitude = float(dense_params.max_magnitude.min())

        arrays, fingerprints = self._copy_and_fingerprint(rows, params.n_jobs)
        scipy_arrays = arrays.values, arrays.columns, arrays.row_offsets.astype(arrays.columns.dtype)
        self.stored_rows = type(rows)(scipy_arrays, shape=rows.shape)
        self.stored_row_ids = np.arange(row_count, dtype=np.int32)
        representatives = find_representatives(fingerprints.view(np.uint8), params.eligible_row_ids, params.n_jobs)
        if representatives is not None:
            _separate_collisions(self.stored_rows, params.eligible_row_ids, representatives)
        self.representatives = representatives
        self._arrays = arrays
        self._max_row_terms = int(np.diff(arrays.row_offsets).max())
        self._metric_params = _build_sparse_params(params.metric.name, dense_params, is_weighted, arrays, column_count)
        indexed_row_ids = select_indexed_rows(params.eligible_row_ids, representatives)
        storage_order = compute_storage_order(indexed_row_ids, row_count, representatives)
        self._build_index(storage_order, len(indexed_row_ids), params.n_jobs)

    def _build_index(self, storage_order: StorageOrder, indexed_count: int, n_jobs: int | None) -> None:
        segment_offsets = _compute_segment_offsets(indexed_count, self._max_row_terms)
        self.compiled = kernels.SparseIndex(
            metric_params=self._metric_params,
            rows=self._arrays,
            column_count=self.stored_rows.shape[1],
            row_ids=storage_order.row_ids,
            duplicate_offsets=storage_order.duplicate_offsets,
            segment_offsets=segment_offsets,
            max_row_terms=self._max_row_terms,
        )

        def build_segments(segments: slice) -> None:
            for segment_index in range(segments.start, segments.stop):
                self.compiled.build_segment(segment_index)

        segment_count = len(segment_offsets) - 1
        value_count = self._estimate_value_count(len(storage_order.row_ids))
        map_ranges(build_segments, segment_count, BUILD_BYTES_PER_VALUE * value_count // segment_count, n_jobs)
        self.max_stripe_count = segment_count
        self._query_cost_ns = QUERY_OVERHEAD_NS + ROW_COST_NS * indexed_count + VALUE_COST_NS * value_count

    def _estimate_value_count(self, row_count: int) -> int:
        return len(self._arrays.values) * row_count // len(self.stored_row_ids)

    def create_subset(self, row_ids: Int32Array, n_jobs: int | None) -> Backend:
        """The subset shares the stored rows, and has its own inverted index."""
        representatives = None
        if self.representatives is not None:  # the subset's first row of each group represents it
            _, first_indices, groups = np.unique(self.representatives[row_ids], return_index=True, return_inverse=True)
            representatives = first_indices[groups].astype(np.int32)
        indexed_rows = select_indexed_rows(np.arange(len(row_ids), dtype=np.int32), representatives)
        order = compute_storage_order(indexed_rows, len(row_ids), representatives)
        subset = copy(self)
        subset._build_index(order._replace(row_ids=row_ids[order.row_ids]), len(indexed_rows), n_jobs)
        return subset

    def estimate_subset_build_cost(self, row_count: int) -> float:
        return SUBSET_OVERHEAD_NS + BUILD_NS_PER_VALUE * self._estimate_value_count(row_count)

    @property
    def is_angular(self) -> bool:
        """Whether rows without a common term are at distance 1."""
        return self._metric_params.bound == "cosine"

    def get_query_arrays(self, queries: Matrix) -> CsrArrays:
        return _slice_csr(self.convert_queries(queries), 0, queries.shape[0])

    def validate_queries(self, queries: Matrix) -> None:
        self._validate_values(self.get_query_arrays(queries), QUERY_INPUT_NAME, 0)

    def get_rows(self, row_ids: Int64Array | None) -> Matrix:
        return self.stored_rows.copy() if row_ids is None else self.stored_rows[row_ids]

    def estimate_query_cost(self, k: int | None) -> float:
        return self._query_cost_ns + NEIGHBOR_COST_NS * (k or ASSUMED_RADIUS_K)

    def convert_queries(self, queries: Matrix) -> Matrix:
        if not isinstance(queries, np.ndarray):
            return queries
        return type(self.stored_rows)(queries.astype(_choose_float_dtype(queries), copy=False))

    def find_identical_queries(self, queries: Matrix, k: int | None, n_jobs: int | None) -> Int32Array | None:
        indices = np.arange(queries.shape[0], dtype=np.int32)
        fingerprints = np.empty((len(indices), FINGERPRINT_WORDS), np.uint32)
        kernels.fingerprint_sparse_rows(_slice_csr(queries, 0, len(indices)), fingerprints)
        representatives = group_identical_rows(fingerprints.view(np.uint8), indices, n_jobs)
        _separate_collisions(queries, indices, representatives)
        return representatives

    def search_chunk(self, window: QueryWindow, chunk: QueryChunk, writer: kernels.ResultWriter) -> None:
        queries = _slice_csr(window.queries, chunk.start, chunk.stop)
        self._validate_values(queries, QUERY_INPUT_NAME, window.start + chunk.start)
        self.compiled.search(window.request, queries, writer, chunk.start, chunk.row_stripe, chunk.stripe_count)

    def _copy_and_fingerprint(self, rows: CsrMatrix, n_jobs: int | None) -> tuple[CsrArrays, NDArray[np.uint32]]:
        """Copy, validate and hash each range of rows while it is in the cache."""
        row_count = rows.shape[0]
        row_offsets = rows.indptr.astype(np.int64)
        value_count = int(row_offsets[-1])
        fits_int32 = max(*rows.shape, value_count) <= np.iinfo(np.int32).max
        columns = np.empty(value_count, np.int32 if fits_int32 else np.int64)
        values = np.empty(value_count, _choose_float_dtype(rows.data))
        fingerprints = np.empty((row_count, FINGERPRINT_WORDS), np.uint32)

        def copy_range(row_range: slice) -> None:
            offsets = row_offsets[row_range.start : row_range.stop + 1]
            value_range = slice(offsets[0], offsets[-1])
            columns[value_range] = rows.indices[value_range]
            values[value_range] = rows.data[value_range]
            block = CsrArrays(offsets - offsets[0], columns[value_range], values[value_range])
            self._validate_values(block, TRAINING_INPUT_NAME, row_range.start)
            kernels.fingerprint_sparse_rows(block, fingerprints[row_range])

        map_ranges(copy_range, row_count, COPY_BYTES_PER_ITEM * (row_count + value_count) // row_count, n_jobs)
        return CsrArrays(row_offsets, columns, values), fingerprints

    def _validate_values(self, rows: CsrArrays, input_name: str, first_row: int) -> None:
        if len(rows.values) and not kernels.is_within_magnitude(rows.values[None], self._safe_magnitude):
            self._validator.validate_csr(rows.row_offsets, rows.columns, rows.values, input_name, first_row)


def _validate_build_params(params: BuildParams) -> None:
    metric_name = params.metric.name
    scaling = params.scaling
    if COMPILED_METRICS[metric_name].sparse_bound is None:
        raise ValueError(
            f"Metric {metric_name!r} not valid for sparse input. Use one of: {', '.join(SPARSE_METRIC_NAMES)}"
        )
    validate_algorithm(params.algorithm, is_sparse=True)
    if scaling.categorical_mask is not None and scaling.categorical_mask.any():
        column = scaling.describe_column(int(scaling.categorical_mask.argmax()))
        raise ValueError(f"Sparse input must be numeric, but {column} is categorical")
    if metric_name == "cosine" and scaling.origin is not None and scaling.origin.any():
        column = scaling.describe_column(int((scaling.origin != 0).argmax()))
        raise ValueError(
            f"Under the cosine metric this scaling shifts the zeros of {column}, "
            "which would make sparse input dense. Pass scale=None, and feature_weights for a factor on each column."
        )


def _build_sparse_params(
    metric_name: str, dense_params: MetricParams, is_weighted: bool, rows: CsrArrays, column_count: int
) -> SparseMetricParams:
    definition = COMPILED_METRICS[metric_name]
    assert definition.sparse_bound is not None
    factor = np.array(dense_params.factor, np.float64) if dense_params.is_scaled and is_weighted else None
    is_unweighted_mean = dense_params.kind == "mean_abs_diff" and not is_weighted
    is_binarized = definition.bound == "binary" or definition.compares_equality
    return SparseMetricParams(
        kind=dense_params.kind,
        bound=definition.sparse_bound,
        factor=factor,
        divisor=float(column_count) if is_unweighted_mean else dense_params.divisor,
        is_binarized=is_binarized,
        typical_value=_estimate_typical_value(rows, factor, is_binarized),
    )


def _estimate_typical_value(rows: CsrArrays, factor: Float64Array | None, is_binarized: bool) -> float:
    """Return a power of two near the median magnitude of the nonzero, weighted values."""
    sample = slice(None, None, len(rows.values) // TYPICAL_VALUE_SAMPLE_SIZE + 1)
    values = rows.values[sample]
    magnitudes = (values != 0).astype(np.float64) if is_binarized else np.abs(values, dtype=np.float64)
    if factor is not None:
        magnitudes *= factor[rows.columns[sample]]
    magnitudes = np.sort(magnitudes[magnitudes > 0])
    if len(magnitudes) == 0:
        return 1.0
    _, exponent = math.frexp(magnitudes[len(magnitudes) // 2])
    return math.ldexp(1, min(max(exponent, -MAX_TYPICAL_VALUE_EXPONENT), MAX_TYPICAL_VALUE_EXPONENT))


def _separate_collisions(rows: CsrMatrix, row_ids: Int32Array, representatives: Int32Array) -> None:
    """Make each row its own representative if it shares only its fingerprint with the current one."""
    matched_row_ids = row_ids[representatives[row_ids] != row_ids]
    if len(matched_row_ids):
        mismatches = rows[matched_row_ids] != rows[representatives[matched_row_ids]]
        colliding_row_ids = matched_row_ids[np.diff(mismatches.indptr) > 0]
        representatives[colliding_row_ids] = colliding_row_ids


def _compute_segment_offsets(row_count: int, max_row_values: int) -> Int64Array:
    max_segment_rows = max(min(MAX_SEGMENT_ROWS, MAX_SEGMENT_VALUES // (max_row_values + 1)), 1)
    segment_count = ceil_div(row_count, max_segment_rows)
    return np.arange(segment_count + 1, dtype=np.int64) * row_count // segment_count


def _choose_float_dtype(values: Array) -> DType:
    return np.dtype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)


def _slice_csr(rows: CsrMatrix, start: int, stop: int) -> CsrArrays:
    row_offsets = rows.indptr[start : stop + 1].astype(np.int64)
    value_range = slice(row_offsets[0], row_offsets[-1])
    columns = np.require(rows.indices[value_range], None, ["C", "A"])
    values = np.require(rows.data[value_range], _choose_float_dtype(rows.data), ["C", "A"])
    return CsrArrays(row_offsets - row_offsets[0], columns, values)
