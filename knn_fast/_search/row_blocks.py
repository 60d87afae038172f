"""Sorts the training rows by their keys, so that the rows that can qualify for a query are one contiguous range.

A group is the rows with the same keys in every "equal" relation. A block is one group, or several small ones. Within a
group, rows are sorted by a rank, and a query's qualifying rows all have a rank below the query's limit:

- with an "earlier" relation, the rank and the limit are its keys;
- with a "different" relation in which most rows have one key, those rows come last, and its queries skip them.

A range may hold rows that do not qualify. It only has to hold all that do, because the kernels apply the whole filter.
"""

from typing import NamedTuple

import numpy as np

from knn_fast._search.counting_sort import sort_by_key
from knn_fast._search.results import compute_offsets
from knn_fast._search.row_filter import MISSING_KEY, RowKeys
from knn_fast._typing import BoolArray, Int32Array, Int64Array

NO_BLOCK = -1
PREFIX_SHRINK_BITS = 2  # each prefix of a block has a quarter of the rows of the next, so all add a third to its memory
MIN_DOMINANT_KEY_FRACTION = 0.75
_KEY_BITS = 32


class QueryRanges(NamedTuple):
    """For each query, a prefix of a block."""

    blocks: Int32Array
    """`NO_BLOCK` if no row qualifies."""
    levels: Int32Array
    """Level 0 is the whole block, and each further level is shorter by `PREFIX_SHRINK_BITS`."""


class RowBlocks:
    """The blocks of those `row_ids` that have no missing key.

    Groups of fewer than `min_block_rows` rows are merged. Only a block of more than `min_split_rows` rows has prefixes.
    """

    def __init__(self, row_keys: RowKeys, row_ids: Int32Array, min_block_rows: int, min_split_rows: int) -> None:
        relations, keys = row_keys.relations, row_keys.keys
        if len(row_ids) != len(keys):
            keys = keys.take(row_ids, axis=0) if relations else np.empty((len(row_ids), 0), np.int32)
        if keys.size and keys.min() == MISSING_KEY:
            is_complete = (keys != MISSING_KEY).all(axis=1)
            keys, row_ids = keys[is_complete], row_ids[is_complete]
        self._min_block_rows = min_block_rows
        self._min_split_rows = min_split_rows
        self._equal_columns = [column for column, relation in enumerate(relations) if relation == "equal"]
        self._key_pairs: list[Int64Array] = []
        groups = self._number_groups(keys)
        group_count = int(groups.max(initial=-1)) + 1

        self._rank_column = relations.index("earlier") if "earlier" in relations else None
        self._dominant_key: int | None = None
        if self._rank_column is None and "different" in relations and len(keys):
            self._find_dominant_key(keys, relations.index("different"))

        ranks = None
        if self._rank_column is not None and len(keys):
            ranks = self._get_ranks(keys)
            order = sort_by_key(ranks, int(ranks.max()) + 1, 1).order
            row_ids, groups, ranks = row_ids[order], groups[order], ranks[order]
        by_group = sort_by_key(groups, max(group_count, 1), 1)
        self._sorted_row_ids = row_ids[by_group.order]
        self._sorted_keys = None if ranks is None else _pack_keys(groups, ranks)[by_group.order]

        group_sizes = np.diff(by_group.key_offsets)
        group_starts = by_group.key_offsets[:-1]
        groups_with_rows = np.flatnonzero(group_sizes)
        starts = group_starts[groups_with_rows]
        is_first = np.diff(starts // min_block_rows, prepend=-1) > 0
        is_first |= group_sizes[groups_with_rows] >= min_block_rows
        self.block_offsets: Int64Array = np.append(starts[is_first], len(row_ids))
        self.block_sizes: Int64Array = np.diff(self.block_offsets)
        self._group_starts = group_starts
        # The extra entry serves the group -1.
        self._block_by_group = np.full(len(group_sizes) + 1, NO_BLOCK, np.int32)
        self._block_by_group[groups_with_rows] = np.cumsum(is_first) - 1

    def get_row_ids(self, block: int, level: int) -> Int32Array:
        """Return the rows of a prefix, in ascending order."""
        start = self.block_offsets[block]
        return np.sort(self._sorted_row_ids[start : start + self.count_rows(block, level)])

    def count_rows(self, block: int, level: int) -> int:
        return int(self.block_sizes[block]) >> (PREFIX_SHRINK_BITS * level)

    def concatenate_blocks(self, is_selected: BoolArray) -> tuple[Int32Array, Int64Array]:
        """Return the rows of the selected blocks, and the boundaries of those blocks among them."""
        row_ids = self._sorted_row_ids[is_selected.repeat(self.block_sizes)]
        return row_ids, compute_offsets(self.block_sizes[is_selected])

    def locate_queries(self, query_keys: Int32Array) -> QueryRanges:
        groups = self._find_groups(query_keys)
        blocks = self._block_by_group[groups]
        if query_keys.min(initial=0) == MISSING_KEY:
            blocks[(query_keys == MISSING_KEY).any(axis=1)] = NO_BLOCK
        levels = np.zeros(len(blocks), np.int32)
        if self._sorted_keys is None:
            return QueryRanges(blocks, levels)

        selection = np.flatnonzero((blocks != NO_BLOCK) & (self.block_sizes[blocks] > self._min_split_rows))
        groups = groups[selection]  # each is the only group of its block
        limits = self._get_rank_limits(query_keys[selection])
        counts = self._sorted_keys.searchsorted(_pack_keys(groups, limits)) - self._group_starts[groups]
        ratios = self.block_sizes[blocks[selection]] // np.maximum(counts, self._min_block_rows)
        _, bit_lengths = np.frexp(np.maximum(ratios, 1))
        levels[selection] = (bit_lengths - 1) // PREFIX_SHRINK_BITS
        blocks[selection[counts == 0]] = NO_BLOCK
        return QueryRanges(blocks, levels)

    def _number_groups(self, keys: Int32Array) -> Int32Array:
        """Return each row's group. Each further column splits the groups, by the distinct pairs of group and key."""
        if not self._equal_columns:
            return np.zeros(len(keys), np.int32)
        first_column, *other_columns = self._equal_columns
        groups = np.ascontiguousarray(keys[:, first_column])
        for column in other_columns:
            key_pairs, inverse = np.unique(_pack_keys(groups, keys[:, column]), return_inverse=True)
            self._key_pairs.append(key_pairs)
            groups = inverse.astype(np.int32)
        return groups

    def _find_groups(self, query_keys: Int32Array) -> Int32Array:
        """Return each query's group, or -1."""
        if not self._equal_columns or len(self._sorted_row_ids) == 0:
            return np.zeros(len(query_keys), np.int32)
        first_column, *other_columns = self._equal_columns
        groups = query_keys[:, first_column]
        for column, key_pairs in zip(other_columns, self._key_pairs, strict=True):
            query_pairs = _pack_keys(groups, query_keys[:, column])
            indices = np.minimum(key_pairs.searchsorted(query_pairs), len(key_pairs) - 1)
            groups = np.where(key_pairs[indices] == query_pairs, indices, -1).astype(np.int32)
        return np.where(groups < len(self._group_starts), groups, -1)

    def _find_dominant_key(self, keys: Int32Array, column: int) -> None:
        key_counts = np.bincount(keys[:, column])
        if key_counts.max() >= MIN_DOMINANT_KEY_FRACTION * len(keys):
            self._rank_column = column
            self._dominant_key = int(key_counts.argmax())

    def _get_ranks(self, keys: Int32Array) -> Int32Array:
        column_keys = keys[:, self._rank_column]
        return np.ascontiguousarray(
            column_keys if self._dominant_key is None else column_keys == self._dominant_key, np.int32
        )

    def _get_rank_limits(self, query_keys: Int32Array) -> Int32Array:
        ranks = self._get_ranks(query_keys)
        return ranks if self._dominant_key is None else 2 - ranks


def _pack_keys(high_keys: Int32Array, low_keys: Int32Array) -> Int64Array:
    """Return one integer for each pair, in the pairs' lexicographic order. It is negative if either key is."""
    return (high_keys.astype(np.int64) << _KEY_BITS) | low_keys
