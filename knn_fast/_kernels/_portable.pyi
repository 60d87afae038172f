# The Python interface of src/kernels.pyx. The variants for all instruction sets have the same one.

from collections.abc import Callable, Sequence
from typing import Protocol, Self, disjoint_base, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from knn_fast._typing import Array, BoolArray, Float32Array, Float64Array, Int32Array, Int64Array

type _UInt32Array = NDArray[np.uint32]

# The records that the kernels read by attribute. knn_fast._metrics and knn_fast._search define and document them.

class _ColumnDistributions(Protocol):
    @property
    def mean(self) -> Float64Array: ...
    @property
    def std(self) -> Float64Array: ...
    @property
    def category_offsets(self) -> Int64Array: ...
    @property
    def category_frequencies(self) -> Float64Array: ...

class _MetricParams(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def factor(self) -> Float64Array: ...
    @property
    def origin(self) -> Float64Array: ...
    @property
    def categorical(self) -> BoolArray: ...
    @property
    def missing_distance(self) -> Float64Array: ...
    @property
    def distributions(self) -> _ColumnDistributions | None: ...
    @property
    def max_magnitude(self) -> Float64Array: ...
    @property
    def is_scaled(self) -> bool: ...
    @property
    def has_categorical_or_nan(self) -> bool: ...
    @property
    def power(self) -> float: ...
    @property
    def divisor(self) -> float: ...
    @property
    def inverse_covariance(self) -> Float64Array | None: ...

class _OneHot(Protocol):
    @property
    def column(self) -> int: ...
    @property
    def bucket_count(self) -> int: ...
    @property
    def first_extra_coordinate(self) -> int: ...
    @property
    def missing_bucket(self) -> int: ...
    @property
    def minimum(self) -> float: ...
    @property
    def maximum(self) -> float: ...
    @property
    def value(self) -> float: ...
    @property
    def frequencies(self) -> Float64Array | None: ...

class _Imputation(Protocol):
    @property
    def values(self) -> Float64Array: ...
    @property
    def variances(self) -> Float64Array: ...

class _Embedding(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def dims(self) -> int: ...
    @property
    def is_l2(self) -> bool: ...
    @property
    def transform(self) -> str: ...
    @property
    def distance_scale(self) -> float: ...
    @property
    def preserves_order(self) -> bool: ...
    @property
    def center(self) -> Float64Array: ...
    @property
    def weight(self) -> Float64Array: ...
    @property
    def clamp(self) -> Float64Array: ...
    @property
    def missing_penalty(self) -> Float64Array: ...
    @property
    def max_missing_contribution(self) -> Float64Array: ...
    @property
    def one_hot(self) -> Sequence[_OneHot]: ...
    @property
    def imputation(self) -> _Imputation | None: ...
    @property
    def difference_scale(self) -> float: ...
    @property
    def whitening(self) -> Float64Array | None: ...
    @property
    def bit_distance(self) -> float: ...
    @property
    def embedding_relative_error(self) -> float: ...
    @property
    def embedding_absolute_error(self) -> float: ...
    @property
    def distance_rounding_error(self) -> float: ...

class _CsrArrays(Protocol):
    @property
    def row_offsets(self) -> Int64Array: ...
    @property
    def columns(self) -> Array: ...
    @property
    def values(self) -> Array: ...

class _SparseMetricParams(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def bound(self) -> str: ...
    @property
    def factor(self) -> Float64Array | None: ...
    @property
    def divisor(self) -> float: ...
    @property
    def is_binarized(self) -> bool: ...
    @property
    def typical_value(self) -> float: ...

# src/core
def count_true(mask: BoolArray) -> int: ...
def list_true(mask: BoolArray) -> Int32Array: ...
def allocate_huge_page_array(shape: tuple[int, ...], dtype: DTypeLike) -> Array: ...
def hash_rows(rows: Array, hashes: _UInt32Array) -> None: ...
def generate_uniforms(count: int) -> Float64Array: ...
def count_keys(keys: Int32Array, shift: int, counts: Int64Array) -> None: ...
def scatter_by_key(keys: Int32Array, shift: int, start: int, cursors: Int64Array, order: Int32Array) -> None: ...
def sort_buckets(
    keys: Int32Array, shift: int, bucket_offsets: Int64Array, order: Int32Array, key_stops: Int64Array
) -> None: ...

# src/dataset

def is_within_magnitude(rows: Array, max_magnitude: float) -> bool: ...
def compute_exact_moments(rows: Float64Array) -> list[tuple[int, int, int]]: ...
def compute_max_squared_norm(rows: Array) -> float: ...
def compute_column_ranges(rows: Array) -> Float64Array: ...
def find_representatives(
    rows: Array, hashes: _UInt32Array, row_ids: Int32Array, representatives: Int32Array
) -> None: ...
def sample_stratified(row_ids: Int32Array, sample_size: int) -> Int32Array: ...
def count_sample_collisions(rows: Array, row_ids: Int32Array | None) -> int: ...

# src/embedding

def multiply_matrices(left: Float32Array, right: NDArray[np.floating]) -> Float32Array: ...
def orthonormalize_rows(vectors: NDArray[np.floating]) -> Float64Array: ...

@final
class FilterSpace:
    def __init__(
        self,
        metric_params: _MetricParams,
        embedding: _Embedding,
        basis: Float32Array | None = None,
        origin: Float32Array | None = None,
    ) -> None: ...
    @property
    def dims(self) -> int: ...
    @property
    def has_projection(self) -> bool: ...
    @property
    def embedding_spec(self) -> _Embedding: ...
    def project_rows(
        self, rows: Array, out: Float32Array, residual_norms: Float32Array, row_ids: Int32Array
    ) -> None: ...

# src/results

@final
class KernelRequest:
    def __new__(
        cls,
        k: int | None,
        radius: float | Float64Array | None = None,
        include_ties: bool = False,
        query_row_ids: Int32Array | None = None,
        max_count: int | None = None,
    ) -> Self: ...
    @property
    def k(self) -> int: ...
    @property
    def is_self_query(self) -> bool: ...
    @property
    def is_cancelled(self) -> bool: ...
    @property
    def scanned_count(self) -> int: ...
    @property
    def refined_count(self) -> int: ...
    @property
    def node_bound_count(self) -> int: ...
    @property
    def is_restricted(self) -> bool: ...
    def set_conditions(
        self,
        mask: BoolArray | None,
        relations: tuple[str, ...],
        row_keys: Int32Array | None,
        query_keys: Int32Array | None,
    ) -> None: ...
    def truncate_large_groups(self, large_group_size: int) -> None: ...
    def set_flush_callback(self, flush_callback: Callable[[Float64Array, Int64Array], object]) -> None: ...
    def skip_sort(self, interior_counts: Int64Array | None = None) -> None: ...
    def cancel(self) -> None: ...

@disjoint_base
class ResultWriter: ...

@final
class RectangularWriter(ResultWriter):
    def __new__(cls, distances: Float64Array, row_ids: Int64Array, is_indexed_by_query: bool = False) -> Self: ...

@final
class PackedWriter(ResultWriter):
    def __new__(cls, query_count: int) -> Self: ...
    @property
    def data(self) -> bytearray: ...
    @property
    def max_neighbor_count(self) -> int: ...
    def get_arrays(self) -> tuple[Float64Array, Int64Array, Int64Array]: ...

@final
class RaggedWriter(ResultWriter):
    def __new__(cls, query_count: int) -> Self: ...
    def get_arrays(self) -> tuple[Float64Array, Int64Array, Int64Array]: ...

def insert_graph_edges(
    graph_distances: Float64Array,
    graph_row_ids: Int64Array,
    query_row_ids: Int64Array,
    distances: Float64Array,
    row_ids: Int64Array,
    query_offsets: Int64Array,
    reverse_radii: Float64Array,
) -> None: ...
def select_neighbors(
    request: KernelRequest,
    distances: Float64Array,
    row_ids: Int64Array,
    query_offsets: Int64Array,
    writer: ResultWriter,
    first_query_index: int = 0,
) -> int: ...
def select_partners(
    query_ids: Int64Array, query_offsets: Int64Array, row_ids: Int64Array, partner_counts: Int32Array
) -> tuple[Int32Array, Int32Array]: ...
def scatter_partners(
    query_ids: Int64Array, partners: Int32Array, ranges: Int32Array, offsets: Int64Array, target: Int32Array
) -> None: ...
def write_sorted_pairs(partners: Int32Array, offsets: Int64Array, start: int, stop: int, pairs: Int64Array) -> None: ...
def scatter_ragged(
    distances: Float64Array,
    row_ids: Int64Array,
    query_offsets: Int64Array,
    target_offsets: Int64Array,
    target_distances: Float64Array,
    target_row_ids: Int64Array,
) -> None: ...

# src/search

class InvalidQueryError(ValueError): ...

@disjoint_base
class DenseIndex:
    uses_nearest_row_scan: bool
    def __init__(
        self,
        *,
        space: FilterSpace,
        source_rows: Array,
        projected_rows: Array,
        stored_rows: Array,
        row_ids: Int32Array,
        partition_offsets: Int64Array,
        has_ball_bounds: bool,
        uses_small_k_refinement: bool,
    ) -> None: ...
    @property
    def has_invalid_values(self) -> bool: ...
    def prefers_nearest_row_scan(self, request: KernelRequest, query_count: int) -> bool: ...
    def get_group_size(self, k: int) -> int: ...
    def build_partition(self, partition: int) -> None: ...
    def finish_build(self, duplicate_offsets: Int32Array | None) -> None: ...
    def search(
        self,
        request: KernelRequest,
        queries: Array,
        writer: ResultWriter,
        start: int,
        stop: int,
        query_order: Int32Array | None = None,
        assigned_partitions: Int32Array | None = None,
        row_stripe: int = 0,
        stripe_count: int = 1,
    ) -> None: ...

# src/direct

MAX_DIRECT_COLUMNS: int
DIRECT_METRIC_KINDS: frozenset[str]

class InvalidRowError(ValueError): ...

@final
class DirectMetric:
    def __new__(cls, spec: _MetricParams) -> Self: ...

@final
class DirectScan:
    def __new__(
        cls,
        rows: Array,
        metric: DirectMetric,
        selected_rows: Int32Array | None = None,
        row_ids: Int32Array | None = None,
    ) -> Self: ...
    def search(
        self,
        request: KernelRequest,
        queries: Array,
        writer: ResultWriter,
        start: int,
        stop: int,
        stripe_start: float = 0.0,
        stripe_stop: float = 1.0,
    ) -> None: ...

# src/partition

SAMPLE_ROWS_PER_PARTITION: int

@disjoint_base
class Partitioner:
    @property
    def partition_count(self) -> int: ...
    def assign_partitions(self, space: FilterSpace, rows: Array, is_projected: bool, keys: Int32Array) -> None: ...

@final
class KDPartitioner(Partitioner):
    def __init__(self, sample: Float32Array) -> None: ...

@final
class CentroidPartitioner(Partitioner):
    def __init__(self, centroids: Float32Array, axes: Int64Array, dims: int) -> None: ...

@final
class CellBounds:
    def __init__(self, partitioner: Partitioner, min_gaps: Float32Array) -> None: ...

def assign_cells(partitioner: Partitioner, space: FilterSpace, rows: Array, cells: Int32Array) -> Float32Array: ...
def assign_kmeans_seeds(points: Float32Array, uniform_samples: Float64Array, min_seed_count: int) -> Int32Array: ...

# src/tree

@final
class TreeIndex(DenseIndex):
    def __init__(
        self,
        *,
        space: FilterSpace,
        source_rows: Array,
        projected_rows: Array,
        stored_rows: Array,
        row_ids: Int32Array,
        partition_offsets: Int64Array,
        has_ball_bounds: bool,
        uses_small_k_refinement: bool,
        uses_packets: bool,
        top_split_count: int,
        max_residual_norm: float,
        is_forest: bool = False,
    ) -> None: ...
    def create_leaf_partitioner(
        self, top_partitioner: Partitioner | None, first_partitions: Int32Array
    ) -> KDPartitioner: ...

# src/scan

MAX_NORM_SORTED_LIST_ROWS: int

def should_use_norm_buckets(row_count: int, dims: int, effective_k: int) -> bool: ...

@disjoint_base
class ScanIndex(DenseIndex):
    def __init__(
        self,
        *,
        space: FilterSpace,
        source_rows: Array,
        projected_rows: Array,
        stored_rows: Array,
        row_ids: Int32Array,
        partition_offsets: Int64Array,
        has_ball_bounds: bool,
        uses_small_k_refinement: bool,
        has_box_bounds: bool,
        needs_rotation: bool,
        has_shared_center: bool,
        is_norm_sorted: bool,
        uses_shared_refinement: bool,
        max_residual_norms: Float32Array,
        masks_all_queries: bool,
        uses_int16_codes: bool,
    ) -> None: ...

@final
class CellScanIndex(ScanIndex):
    def __init__(
        self, *, cell_bounds: CellBounds, list_cells: Int32Array, uses_cascade: bool, **scan_arguments: object
    ) -> None: ...

# src/sparse

def fingerprint_sparse_rows(rows: _CsrArrays, fingerprints: _UInt32Array) -> None: ...

@final
class SparseIndex:
    segment_count: int
    def __init__(
        self,
        *,
        metric_params: _SparseMetricParams,
        rows: _CsrArrays,
        column_count: int,
        row_ids: Int32Array,
        duplicate_offsets: Int32Array | None,
        segment_offsets: Int64Array,
        max_row_terms: int,
    ) -> None: ...
    def build_segment(self, segment_index: int) -> None: ...
    def list_tied_rows(
        self, request: KernelRequest, queries: _CsrArrays, start_pair: int, stop_pair: int, max_row_count: int
    ) -> tuple[Int64Array, Int64Array, BoolArray]: ...
    def list_segment_rows(self, request: KernelRequest, segment_index: int) -> Int64Array: ...
    def search(
        self,
        request: KernelRequest,
        queries: _CsrArrays,
        writer: ResultWriter,
        first_query_index: int = 0,
        row_stripe: int = 0,
        stripe_count: int = 1,
    ) -> None: ...
