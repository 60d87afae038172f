"""Builds a compiled dense index from a plan: assigns the rows to partitions, then builds those in parallel."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple, TypedDict

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.arithmetic import ceil_div, round_up
from knn_fast._search.counting_sort import sort_by_key
from knn_fast._search.duplicates import compute_storage_order
from knn_fast._search.planner.plan import Plan, ScanPlan, TreePlan
from knn_fast._typing import Array, Float32Array, Int32Array, Int64Array
from knn_fast._utils.threads import get_thread_count, map_ranges

MAX_LIST_ROWS = 4096  # so that the lists divide evenly among threads
MIN_LIST_ROWS = 1024
TARGET_LIST_COUNT = 8
MIN_NORM_SORTED_LIST_COUNT = 4
CODE_BYTES_PER_LIST_PAIR = 1 << 18
MAX_SMALL_INDEX_LIST_PAIRS = 4
# Lists of whole bit-sliced blocks, or of whole tiles, need no padding in any instruction set.
BIT_BLOCK_ROW_MULTIPLE = 512
TILE_ROW_MULTIPLE = 32
STORAGE_PADDING_VALUES = 16  # a vector load may read past the last row

# The cost of each pass, expressed as the bytes that a copy of equal duration would move.
ROW_OVERHEAD_BYTES = 32
PROJECTION_BYTES_PER_DIM = 8
ASSIGNMENT_BYTES_PER_DIM = 16
BUILD_BYTES_PER_DIM = 8
BUILD_ROW_OVERHEAD_BYTES = 100


class BuiltIndex(NamedTuple):
    compiled: kernels.DenseIndex
    stored_rows: Array
    stored_row_ids: Int32Array
    query_partitioner: kernels.Partitioner | None
    first_lists: Int32Array | None
    """In a scan index, the first inverted list for each key of `query_partitioner`."""
    partition_count: int


class ProjectedRows(NamedTuple):
    points: Float32Array
    residual_norms: Float32Array
    """An upper bound on the norm of the component that the projection discards."""


class _PartitionLayout(NamedTuple):
    partition_offsets: Int64Array
    partition_keys: Int32Array
    first_partitions: Int32Array
    """For each partitioner key. A key without rows gets an adjacent key's partition."""


class _DenseIndexArguments(TypedDict):
    space: kernels.FilterSpace
    source_rows: Array
    projected_rows: Array
    stored_rows: Array
    row_ids: Int32Array
    partition_offsets: Int64Array
    has_ball_bounds: bool
    uses_small_k_refinement: bool


def project_rows(
    space: kernels.FilterSpace, rows: Array, n_jobs: int | None, row_ids: Int32Array | None = None
) -> ProjectedRows:
    """Return the float32 coordinates in `space` of the rows `row_ids`, or of all rows."""
    selected_row_ids = np.arange(len(rows), dtype=np.int32) if row_ids is None else row_ids
    points = kernels.allocate_huge_page_array((len(selected_row_ids), space.dims), np.float32)
    residual_norms = np.zeros(len(selected_row_ids), np.float32)

    def project_range(row_range: slice) -> None:
        space.project_rows(rows, points[row_range], residual_norms[row_range], selected_row_ids[row_range])

    row_cost_bytes = PROJECTION_BYTES_PER_DIM * space.embedding_spec.dims + ROW_OVERHEAD_BYTES
    map_ranges(project_range, len(selected_row_ids), row_cost_bytes, n_jobs)
    return ProjectedRows(points, residual_norms)


def assign_partitions(
    partitioner: kernels.Partitioner,
    space: kernels.FilterSpace,
    rows: Array,
    n_jobs: int | None,
    *,
    is_projected: bool = False,
    root_partitions: Int32Array | None = None,
) -> Int32Array:
    """Return each row's partition.

    In a forest the partitions are the leaves, and `root_partitions` holds each row's tree.
    """
    keys = kernels.allocate_huge_page_array((len(rows),), np.int32)
    if root_partitions is not None:
        keys[:] = root_partitions

    def assign_range(row_range: slice) -> None:
        if space.has_projection and not is_projected:
            points = project_rows(space, rows[row_range], 1).points
            partitioner.assign_partitions(space, points, True, keys[row_range])
        else:
            partitioner.assign_partitions(space, rows[row_range], is_projected, keys[row_range])

    dims = space.dims if is_projected else space.embedding_spec.dims
    map_ranges(assign_range, len(rows), ASSIGNMENT_BYTES_PER_DIM * dims + ROW_OVERHEAD_BYTES, n_jobs)
    return keys


def _assign_cells(
    partitioner: kernels.Partitioner, space: kernels.FilterSpace, rows: Array, n_jobs: int | None
) -> tuple[Int32Array, kernels.CellBounds]:
    """Return each row's Voronoi cell, and the bounds of the cells. `rows` are already projected."""
    cells = np.empty(len(rows), np.int32)
    min_gaps: list[Float32Array] = []

    def assign_range(row_range: slice) -> None:
        min_gaps.append(kernels.assign_cells(partitioner, space, rows[row_range], cells[row_range]))

    map_ranges(assign_range, len(rows), ASSIGNMENT_BYTES_PER_DIM * space.dims + ROW_OVERHEAD_BYTES, n_jobs)
    return cells, kernels.CellBounds(partitioner, reduce(np.minimum, min_gaps))


def build_dense_index(
    plan: Plan,
    rows: Array,
    indexed_row_ids: Int32Array,
    representatives: Int32Array | None,
    n_jobs: int | None,
    forest_offsets: Int64Array | None = None,
    *,
    stores_all_rows: bool = True,
) -> BuiltIndex:
    """With `forest_offsets`, `plan` is a tree without a partitioner, and each range of rows gets a separate tree.

    Without `stores_all_rows`, only the indexed rows are stored, and `representatives` must be None.
    """
    space = plan.space
    indexed_count = len(indexed_row_ids)
    projected = project_rows(space, rows, n_jobs) if space.has_projection else None
    projected_rows = rows if projected is None else projected.points

    key_offsets = [0, indexed_count] if forest_offsets is None else forest_offsets.tolist()
    cell_bounds = None
    if plan.partitioner is not None:
        is_every_row_indexed = indexed_count == len(rows)
        indexed_rows = projected_rows if is_every_row_indexed else projected_rows[indexed_row_ids]
        if isinstance(plan, ScanPlan) and plan.uses_cell_bounds:
            keys, cell_bounds = _assign_cells(plan.partitioner, space, indexed_rows, n_jobs)
        else:
            keys = assign_partitions(plan.partitioner, space, indexed_rows, n_jobs, is_projected=space.has_projection)
        del indexed_rows  # lowers the peak memory, if it is a copy
        by_key = sort_by_key(keys, plan.partitioner.partition_count, n_jobs)
        indexed_row_ids = by_key.order if is_every_row_indexed else indexed_row_ids[by_key.order]
        key_offsets = by_key.key_offsets.tolist()
    layout = _split_into_partitions(key_offsets, _get_max_partition_rows(plan, indexed_count, n_jobs))
    partition_count = len(layout.partition_offsets) - 1

    stored_count = len(rows) if stores_all_rows else indexed_count
    value_count = stored_count * rows.shape[1]
    storage = kernels.allocate_huge_page_array((value_count + STORAGE_PADDING_VALUES,), rows.dtype)
    stored_rows = storage[:value_count].reshape(stored_count, rows.shape[1])
    stored_row_ids = indexed_row_ids  # the build permutes them within each partition
    if plan.partitioner is None or indexed_count < stored_count:  # else the sort made an array that nothing else uses
        stored_row_ids = np.empty(stored_count, np.int32)
        stored_row_ids[:indexed_count] = indexed_row_ids
    if projected is None:
        max_residual_norms = np.zeros(partition_count, np.float32)
    else:
        residual_norms = projected.residual_norms[indexed_row_ids]
        max_residual_norms = np.maximum.reduceat(residual_norms, layout.partition_offsets[:-1])
    arguments = _DenseIndexArguments(
        space=space,
        source_rows=rows,
        projected_rows=projected_rows,
        stored_rows=stored_rows,
        row_ids=stored_row_ids,
        partition_offsets=layout.partition_offsets,
        has_ball_bounds=plan.algorithm == "ball_tree",
        uses_small_k_refinement=plan.uses_small_k_refinement,
    )
    index = _create_compiled_index(plan, arguments, layout, max_residual_norms, forest_offsets is not None, cell_bounds)
    index.uses_nearest_row_scan = plan.uses_nearest_row_scan

    def build_partitions(partitions: slice) -> None:
        for partition in range(partitions.start, partitions.stop):
            index.build_partition(partition)

    row_cost_bytes = BUILD_BYTES_PER_DIM * space.dims + BUILD_ROW_OVERHEAD_BYTES
    map_ranges(build_partitions, partition_count, indexed_count // partition_count * row_cost_bytes, n_jobs)
    duplicate_offsets = None
    if indexed_count < stored_count:
        storage_order = compute_storage_order(stored_row_ids[:indexed_count], len(rows), representatives)
        stored_row_ids[:] = storage_order.row_ids
        duplicate_offsets = storage_order.duplicate_offsets
    index.finish_build(duplicate_offsets)
    stored_rows.flags.writeable = False

    if isinstance(index, kernels.TreeIndex):
        leaf_partitioner = index.create_leaf_partitioner(plan.partitioner, layout.first_partitions)
        return BuiltIndex(index, stored_rows, stored_row_ids, leaf_partitioner, None, partition_count)
    return BuiltIndex(index, stored_rows, stored_row_ids, plan.partitioner, layout.first_partitions, partition_count)


def _create_compiled_index(
    plan: Plan,
    arguments: _DenseIndexArguments,
    layout: _PartitionLayout,
    max_residual_norms: Float32Array,
    is_forest: bool,
    cell_bounds: kernels.CellBounds | None,
) -> kernels.DenseIndex:
    if isinstance(plan, TreePlan):
        return kernels.TreeIndex(
            **arguments,
            uses_packets=plan.uses_packets,
            top_split_count=len(layout.first_partitions),
            max_residual_norm=float(max_residual_norms.max()),
            is_forest=is_forest,
        )
    create_index: Callable[..., kernels.ScanIndex] = kernels.ScanIndex
    if cell_bounds is not None:
        create_index = partial(
            kernels.CellScanIndex,
            cell_bounds=cell_bounds,
            list_cells=layout.partition_keys,
            uses_cascade=plan.uses_cascade,
        )
    return create_index(
        **arguments,
        has_box_bounds=plan.algorithm == "kd_tree",
        needs_rotation=plan.needs_rotation,
        has_shared_center=cell_bounds is not None or (plan.algorithm == "brute" and plan.partitioner is None),
        is_norm_sorted=plan.is_norm_sorted,
        uses_shared_refinement=plan.uses_shared_refinement,
        max_residual_norms=max_residual_norms,
        uses_int16_codes=plan.uses_int16_codes,
        masks_all_queries=plan.masks_all_queries,
    )


def _get_max_partition_rows(plan: Plan, row_count: int, n_jobs: int | None) -> int:
    if isinstance(plan, TreePlan):
        return row_count
    min_list_count = ceil_div(row_count, MAX_LIST_ROWS)
    if plan.is_norm_sorted:  # in a larger list, each norm bucket spans a narrower range of norms
        list_count = max(
            ceil_div(row_count, kernels.MAX_NORM_SORTED_LIST_ROWS), min(min_list_count, MIN_NORM_SORTED_LIST_COUNT)
        )
        return round_up(ceil_div(row_count, list_count), BIT_BLOCK_ROW_MULTIPLE)
    if plan.uses_inverted_lists or plan.space.embedding_spec.bit_distance:
        block_count = row_count // (TARGET_LIST_COUNT * BIT_BLOCK_ROW_MULTIPLE)
        return min(max(block_count * BIT_BLOCK_ROW_MULTIPLE, MIN_LIST_ROWS), MAX_LIST_ROWS)
    # Lists of equal size balance the threads, so a small index also gets several.
    pair_count = min(row_count * plan.space.dims // CODE_BYTES_PER_LIST_PAIR, MAX_SMALL_INDEX_LIST_PAIRS)
    list_count = max(min_list_count, 2 * pair_count)
    if row_count > MIN_LIST_ROWS * list_count:  # smaller lists give each thread one to build
        list_count = max(list_count, min(get_thread_count(n_jobs), row_count // MIN_LIST_ROWS))
    return round_up(ceil_div(row_count, list_count), TILE_ROW_MULTIPLE)


def _split_into_partitions(key_offsets: list[int], max_partition_rows: int) -> _PartitionLayout:
    row_count = key_offsets[-1]
    partition_starts: list[int] = []
    first_partitions = []
    partition_keys: list[int] = []
    for key, (start, stop) in enumerate(pairwise(key_offsets)):
        has_later_rows = start < row_count
        first_partitions.append(len(partition_starts) if has_later_rows else len(partition_starts) - 1)
        key_starts = range(start, stop, max_partition_rows)
        partition_starts.extend(key_starts)
        partition_keys.extend([key] * len(key_starts))
    return _PartitionLayout(
        partition_offsets=np.array([*partition_starts, row_count], np.int64),
        partition_keys=np.array(partition_keys, np.int32),
        first_partitions=np.array(first_partitions, np.int32),
    )
