"""Filter-and-refine search of dense rows under a compiled metric."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.arithmetic import ceil_div
from knn_fast._search.backends.base import (
    ASSUMED_RADIUS_K,
    SUBSET_OVERHEAD_NS,
    Backend,
    QueryAssignment,
    QueryChunk,
    QueryWindow,
    estimate_rejection_cost,
)
from knn_fast._search.dense_dataset import DenseDataset, compute_validated_ranges, prepare_dense_dataset
from knn_fast._search.direct import get_direct_kind
from knn_fast._search.duplicates import find_query_representatives
from knn_fast._search.invalid_values import QUERY_INPUT_NAME
from knn_fast._search.kernel_arrays import to_kernel_array
from knn_fast._search.params import BuildParams, SearchParams
from knn_fast._search.planner.dense_build import BuiltIndex, assign_partitions, build_dense_index
from knn_fast._search.planner.plan import Plan, ScanPlan, TreePlan
from knn_fast._search.planner.planner import Planner
from knn_fast._search.small_batch import SmallBatchSearch
from knn_fast._typing import Int32Array, Int64Array, Matrix

type PlanSource = Plan | Callable[[Planner], Plan]

MIN_SORTED_TREE_QUERIES = 256
MIN_WINDOW_SIZE = 8192
MIN_WINDOW_QUERIES_PER_PARTITION = 64
NEIGHBOR_OVERHEAD_NS = 20  # each neighbor costs this, plus about a nanosecond for each column
MAX_VALIDATED_VALUES = 1 << 18  # in one block of queries

MAX_FOREST_DIMS = 32  # with more, a quantized scan of each group is faster than a tree
FOREST_QUERY_NS_PER_DIM = 100
BUILD_ROW_OVERHEAD_NS = 30
BUILD_NS_PER_COLUMN = 2
EXCLUDED_REGION_NS_PER_ROW = 0.01
MIN_GATHER_QUERY_DIMS = 512  # queries times dimensions, from which a scan gathers the codes of a mask's rows
MASK_READ_NS_PER_ROW = 1
GATHER_NS_PER_DIM = 0.5


class DenseBackend(Backend):
    supports_query_order = True

    def __init__(self, dataset: DenseDataset, params: BuildParams, plan: PlanSource | None = None) -> None:
        super().__init__(params, len(dataset.rows))
        if plan is None:
            plan = Planner(dataset, params).choose_plan()
        elif callable(plan):
            plan = plan(Planner(dataset, params))
        built = build_dense_index(plan, dataset.rows, dataset.indexed_row_ids, dataset.representatives, params.n_jobs)
        if built.compiled.has_invalid_values and not dataset.is_validated:
            compute_validated_ranges(dataset.rows, dataset.validator, params.n_jobs)

        self.representatives = dataset.representatives
        self._validator = dataset.validator
        self._neighbor_cost_ns = NEIGHBOR_OVERHEAD_NS + int(dataset.rows.shape[1])
        self._set_index(plan, built)
        self.metric_params = dataset.metric_params

    def _set_index(self, plan: Plan, built: BuiltIndex) -> None:
        self.plan: Plan = plan
        self.algorithm = plan.algorithm
        self.supports_forest = isinstance(plan, TreePlan) or plan.space.dims <= MAX_FOREST_DIMS
        self.uses_partitions_without_k = not isinstance(plan, TreePlan)  # a radius is its own initial threshold
        self.stored_rows = built.stored_rows
        self.stored_row_ids = built.stored_row_ids
        self._compiled = built.compiled
        self._last_small_search: tuple[object, SmallBatchSearch | None] = None, None  # with its arguments
        self._partitioner = built.query_partitioner
        self._first_lists = built.first_lists
        self._query_cost_ns = plan.query_cost_ns
        self.min_window_size, self.group_size, self.max_stripe_count = 0, 1, 1
        if self._partitioner is not None:
            partition_count = self._partitioner.partition_count
            self.min_window_size = max(MIN_WINDOW_QUERIES_PER_PARTITION * partition_count, MIN_WINDOW_SIZE)
        self.uses_assigned_partitions = not (isinstance(plan, ScanPlan) and plan.uses_cell_bounds)
        if isinstance(plan, ScanPlan):
            self.group_size = self._compiled.get_group_size(self._build_params.expected_k)
            if plan.partitioner is None:
                self.max_stripe_count = built.partition_count

    def get_rows(self, row_ids: Int64Array | None) -> Matrix:
        positions = self._storage_positions if row_ids is None else self._storage_positions[row_ids]
        return self.stored_rows.take(positions, axis=0)

    def get_storage_positions(self, row_ids: Int32Array) -> Int32Array:
        return self._storage_positions.take(row_ids)

    @property
    def direct_kind(self) -> str | None:
        """The kind of distance, if a direct scan of `stored_rows` computes it."""
        return get_direct_kind(self._build_params.metric, self._build_params.scaling)

    @cached_property
    def _storage_positions(self) -> Int32Array:
        """The inverse permutation of `stored_row_ids`."""
        positions = np.empty_like(self.stored_row_ids)
        positions[self.stored_row_ids] = np.arange(len(positions), dtype=np.int32)
        return positions

    def estimate_query_cost(self, k: int | None) -> float:
        return self._query_cost_ns + (k or ASSUMED_RADIUS_K) * self._neighbor_cost_ns

    def create_subset(self, row_ids: Int32Array, n_jobs: int | None) -> Backend:
        plan = self.plan
        if isinstance(plan, ScanPlan) and plan.partitioner is None and self.representatives is None:
            # A tree or lists would not be faster for fewer rows, so planning again would only take time.
            k = self._build_params.expected_k
            plan = plan._replace(
                query_cost_ns=plan.query_cost_ns * len(row_ids) / self.eligible_count,
                is_norm_sorted=plan.is_norm_sorted
                and kernels.should_use_norm_buckets(len(row_ids), plan.space.dims, k),
            )
            return self._build_subset(plan, row_ids, n_jobs)
        params = self._build_params._replace(eligible_row_ids=np.arange(len(row_ids), dtype=np.int32), n_jobs=n_jobs)
        dataset = prepare_dense_dataset(self.get_rows(row_ids.astype(np.int64)), params)
        return DenseBackend(dataset, params)._renumber_rows(row_ids)

    def create_forest(self, row_ids: Int32Array, partition_offsets: Int64Array, n_jobs: int | None) -> Backend:
        plan = TreePlan(self.plan.space, query_cost_ns=FOREST_QUERY_NS_PER_DIM * self.plan.space.dims)
        return self._build_subset(plan, row_ids, n_jobs, partition_offsets)

    def _build_subset(
        self, plan: Plan, row_ids: Int32Array, n_jobs: int | None, forest_offsets: Int64Array | None = None
    ) -> Backend:
        """Index every one of `row_ids`, duplicates included, under a plan in this backend's space."""
        rows, positions = self.stored_rows, self._storage_positions.take(row_ids)
        source_row_ids = self.stored_row_ids
        if plan.space.has_projection:  # the build projects all of its source rows
            rows, source_row_ids = rows.take(positions, axis=0), row_ids
            positions = np.arange(len(row_ids), dtype=np.int32)
        subset = copy(self)
        subset._set_index(
            plan, build_dense_index(plan, rows, positions, None, n_jobs, forest_offsets, stores_all_rows=False)
        )
        return subset._renumber_rows(source_row_ids)

    def _renumber_rows(self, row_ids: Int32Array) -> Self:
        """Make the search return `row_ids[i]` for row i. The compiled index shares `stored_row_ids`."""
        self.stored_row_ids[:] = row_ids.take(self.stored_row_ids)
        self.representatives = None
        return self

    def estimate_subset_build_cost(self, row_count: int) -> float:
        row_cost_ns = BUILD_ROW_OVERHEAD_NS + BUILD_NS_PER_COLUMN * int(self.stored_rows.shape[1])
        return SUBSET_OVERHEAD_NS + row_count * row_cost_ns

    def estimate_filter_excess_cost(self, k: int | None, allowed_fraction: float) -> float:
        if not isinstance(self.plan, TreePlan):
            return super().estimate_filter_excess_cost(k, allowed_fraction)
        # A mask that excludes a whole region makes the queries inside it visit a part of all its rows.
        region_cost_ns = EXCLUDED_REGION_NS_PER_ROW * self.eligible_count * (1 - allowed_fraction) ** 2
        return estimate_rejection_cost(k, allowed_fraction) + region_cost_ns

    def estimate_gather_cost(self, query_count: int, allowed_count: int) -> float:
        plan = self.plan
        if (
            not isinstance(plan, ScanPlan)
            or plan.partitioner is not None
            or plan.masks_all_queries
            or plan.space.embedding_spec.bit_distance
            or self.representatives is not None
            or query_count * plan.space.dims < MIN_GATHER_QUERY_DIMS
        ):
            return np.inf
        group_cost_ns = MASK_READ_NS_PER_ROW * self.eligible_count + GATHER_NS_PER_DIM * plan.space.dims * allowed_count
        return ceil_div(query_count, self.group_size) * group_cost_ns

    def validate_queries(self, queries: Matrix) -> None:
        block_size = max(MAX_VALIDATED_VALUES // queries.shape[1], 1)
        for start in range(0, queries.shape[0], block_size):
            block = self.convert_queries(queries[start : start + block_size])
            if not kernels.is_within_magnitude(block, float(self._validator.max_magnitude.min())):
                self._validator.validate_dense(block, QUERY_INPUT_NAME, start)

    def convert_queries(self, queries: Matrix) -> Matrix:
        return to_kernel_array(queries if isinstance(queries, np.ndarray) else queries.toarray())

    def find_identical_queries(self, queries: Matrix, k: int | None, n_jobs: int | None) -> Int32Array | None:
        return find_query_representatives(queries, self.estimate_query_cost(k), n_jobs)

    def uses_partitions(self, request: kernels.KernelRequest, chunk_size: int) -> bool:
        return not self._compiled.prefers_nearest_row_scan(request, chunk_size)

    def assign_queries(
        self, queries: Matrix, n_jobs: int | None, root_partitions: Int32Array | None = None
    ) -> QueryAssignment | None:
        partitioner = self._partitioner
        is_small_tree_batch = isinstance(self.plan, TreePlan) and len(queries) < MIN_SORTED_TREE_QUERIES
        if partitioner is None or (is_small_tree_batch and root_partitions is None):
            return None
        keys = assign_partitions(partitioner, self.plan.space, queries, n_jobs, root_partitions=root_partitions)
        if self._first_lists is None:
            return QueryAssignment(keys, partitioner.partition_count)
        lists = self._first_lists[keys]
        return QueryAssignment(lists, int(self._first_lists[-1]) + 1)

    def search_chunk(self, window: QueryWindow, chunk: QueryChunk, writer: kernels.ResultWriter) -> None:
        try:
            self._compiled.search(
                window.request,
                window.queries,
                writer,
                chunk.start,
                chunk.stop,
                window.query_order,
                window.assigned_partitions,
                chunk.row_stripe,
                chunk.stripe_count,
            )
        except kernels.InvalidQueryError as error:
            query_index = error.args[0]
        else:
            return
        # Outside the handler, so that the user's traceback does not show the internal error.
        query = window.queries[query_index : query_index + 1]
        self._validator.validate_dense(query, QUERY_INPUT_NAME, window.start + query_index)
        raise AssertionError(f"query {window.start + query_index} was rejected by the kernel but passed validation")

    def create_small_search(
        self, params: SearchParams, max_cost_ns: float, max_count: int | None, rejects_truncated: bool
    ) -> SmallBatchSearch | None:
        """Return a search for batches that cost less than `max_cost_ns`, or None if `params` has a selective filter."""
        row_filter = params.row_filter
        if row_filter is not None and not row_filter.is_permissive:
            return None
        is_reusable = row_filter is None and params.flush_callback is None and not isinstance(params.radius, np.ndarray)
        key = params, max_cost_ns, max_count, rejects_truncated
        last_key, small_search = self._last_small_search
        if is_reusable and key == last_key:
            return small_search
        query_limit = max_cost_ns / self.estimate_query_cost(params.k)
        small_search = SmallBatchSearch(self._compiled, params, query_limit, max_count, rejects_truncated)
        if is_reusable:
            self._last_small_search = key, small_search
        return small_search
