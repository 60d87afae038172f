"""Indexes over subsets of the rows, which make the work of a filtered search follow the number of qualifying rows.

They are built on first use, and cached in the `RowMask` or `RowKeys` that selected them. A cache entry is immutable and
affects no result, so two threads that race to fill it only repeat work.
"""

from typing import NamedTuple

import numpy as np

from knn_fast._search.backends.base import Backend
from knn_fast._search.row_blocks import RowBlocks
from knn_fast._search.row_filter import MAX_SUBSET_FRACTION, RowFilter, RowKeys, RowMask
from knn_fast._typing import Int32Array

MIN_FOREST_BLOCK_ROWS = 64
MAX_FOREST_BLOCK_ROWS = 8192  # a larger block amortizes the fixed cost of its own index
NOT_IN_FOREST = -1


class Forest(NamedTuple):
    backend: Backend
    partition_by_block: Int32Array


class BlockIndexes:
    """The blocks of some rows, and the backends that search them. Each method takes the backend of all rows."""

    def __init__(self, parent: Backend, row_keys: RowKeys, mask: RowMask | None = None) -> None:
        row_ids = parent.list_eligible_rows(None if mask is None else mask.is_allowed)
        self.is_masked = mask is not None
        self._uses_forest = parent.supports_forest and "equal" in row_keys.relations
        if self._uses_forest:
            self.blocks = RowBlocks(row_keys, row_ids, MIN_FOREST_BLOCK_ROWS, MAX_FOREST_BLOCK_ROWS)
        else:
            self.blocks = RowBlocks(row_keys, row_ids, parent.min_subset_rows, 2 * parent.min_subset_rows)
        self._subsets: dict[tuple[int, int], Backend] = {}
        self._forest: Forest | None = None

    def get_backend(self, parent: Backend, block: int, level: int, n_jobs: int | None) -> Backend:
        """Return a backend that has at least the rows of one prefix of a block."""
        if self.blocks.count_rows(block, level) > MAX_SUBSET_FRACTION * parent.eligible_count:
            return parent
        if (block, level) not in self._subsets:
            self._subsets[block, level] = parent.create_subset(self.blocks.get_row_ids(block, level), n_jobs)
        return self._subsets[block, level]

    def get_forest(self, parent: Backend, n_jobs: int | None) -> Forest | None:
        """Return one backend that has a tree for each small block, or None if there is none."""
        if self._forest is None and self._uses_forest:
            is_small = self.blocks.block_sizes <= MAX_FOREST_BLOCK_ROWS
            if is_small.any():
                backend = parent.create_forest(*self.blocks.concatenate_blocks(is_small), n_jobs)
                partitions = np.where(is_small, np.cumsum(is_small) - 1, NOT_IN_FOREST)
                self._forest = Forest(backend, np.append(partitions, NOT_IN_FOREST).astype(np.int32))  # for NO_BLOCK
        return self._forest


class _MaskState:
    """What one mask has cost, and has had built, on one backend."""

    def __init__(self) -> None:
        self.excess_cost_ns = 0.0
        self.indexes_by_keys: dict[RowKeys, BlockIndexes] = {}


_NO_KEYS = RowKeys((), np.empty((0, 0), np.int32))


def get_block_indexes(parent: Backend, row_filter: RowFilter, k: int | None, query_count: int) -> BlockIndexes | None:
    """Return the blocks by which to search, or None to search `parent` itself."""
    mask, row_keys = row_filter.mask, row_filter.row_keys
    if not parent.supports_subsets:
        return None
    if mask is not None and mask.is_selective:
        masked_indexes = _get_masked_indexes(parent, mask, row_keys or _NO_KEYS, k, query_count)
        if masked_indexes is not None:
            return masked_indexes
    if row_keys is None:
        return None
    indexes = row_keys.cache.get(parent)
    if not isinstance(indexes, BlockIndexes):
        indexes = row_keys.cache[parent] = BlockIndexes(parent, row_keys)
    return indexes


def _get_masked_indexes(
    parent: Backend, mask: RowMask, row_keys: RowKeys, k: int | None, query_count: int
) -> BlockIndexes | None:
    """Index the rows of a mask once searching without that index has cost as much as building it (ski rental)."""
    state = mask.cache.get(parent)
    if not isinstance(state, _MaskState):
        state = mask.cache[parent] = _MaskState()
    if row_keys not in state.indexes_by_keys:
        fraction = max(mask.allowed_count, 1) / len(mask.is_allowed)
        excess_cost_ns = query_count * parent.estimate_filter_excess_cost(k, fraction)
        if row_keys is _NO_KEYS:
            excess_cost_ns = min(excess_cost_ns, parent.estimate_gather_cost(query_count, mask.allowed_count))
        state.excess_cost_ns += excess_cost_ns
        if state.excess_cost_ns < parent.estimate_subset_build_cost(mask.allowed_count):
            return None
        state.indexes_by_keys[row_keys] = BlockIndexes(parent, row_keys, mask)
    return state.indexes_by_keys[row_keys]
