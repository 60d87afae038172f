"""Immutable segments with deletion masks, and the policy that merges them.

This is the logarithmic method of Bentley and Saxe. Each segment has more than `MERGE_RATIO` times the rows of the next,
so there are O(log n) segments, and the rows of a segment are indexed again only when it grows by a constant factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from knn_fast._optional import import_optional
from knn_fast._search.index import Index
from knn_fast._search.row_filter import RowFilter, RowKeys, RowMask
from knn_fast._typing import Array, BoolArray, Int64Array, Matrix

MERGE_RATIO = 4
MIN_SEGMENT_ROWS = 512  # indexing this many rows again costs less than searching one more segment a few times


@dataclass(slots=True)
class _KeyCache:
    entry: tuple[RowKeys, RowKeys] | None = None
    """The keys of all rows in the latest search, and the segment's part of them."""


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """An index of some rows. A position is a row's id in `index`, and every array here is indexed by position."""

    index: Index
    row_ids: Int64Array
    """In ascending order, so that `index` breaks ties as a search of all rows would."""
    is_eligible: BoolArray | None
    """None if every row has a weight above zero."""
    live_count: int
    eligible_count: int
    """The number of rows that are both live and eligible."""
    live_mask: RowMask | None = None
    """None if no row has been removed."""
    _key_cache: _KeyCache = field(default_factory=_KeyCache)

    @classmethod
    def from_index(cls, index: Index, row_ids: Int64Array, is_eligible: BoolArray | None) -> Self:
        eligible_count = len(row_ids) if is_eligible is None else int(np.count_nonzero(is_eligible))
        return cls(index, row_ids, is_eligible, len(row_ids), eligible_count)

    @property
    def needs_compaction(self) -> bool:
        """Whether so many rows have been removed that the search would index the others separately in any case."""
        return self.live_mask is not None and self.live_mask.is_selective

    def select_live(self, values: Array) -> Array:
        """Return the entries of `values`, which is indexed by position, that belong to live rows."""
        return values if self.live_mask is None else values[self.live_mask.is_allowed]

    def get_live_rows(self) -> Matrix:
        return self.index.get_rows(None if self.live_mask is None else np.flatnonzero(self.live_mask.is_allowed))

    def find_positions(self, row_ids: Int64Array) -> Int64Array:
        """Return the position of each row, or -1 if it is not a live row of this segment."""
        positions = self.row_ids.searchsorted(row_ids).clip(max=len(self.row_ids) - 1)
        is_found = self.row_ids[positions] == row_ids
        if self.live_mask is not None:
            is_found &= self.live_mask.is_allowed[positions]
        return np.where(is_found, positions, -1)

    def remove_positions(self, positions: Int64Array) -> Self:
        """Return this segment without the given distinct, live rows. It shares the index."""
        is_live = np.ones(len(self.row_ids), bool) if self.live_mask is None else self.live_mask.is_allowed.copy()
        is_live[positions] = False
        removed_eligible_count = len(positions) if self.is_eligible is None else int(self.is_eligible[positions].sum())
        return replace(
            self,
            live_count=self.live_count - len(positions),
            eligible_count=self.eligible_count - removed_eligible_count,
            live_mask=RowMask(is_live),
        )

    def translate_filter(self, row_filter: RowFilter | None) -> RowFilter | None:
        """Convert a filter by row id to one by position, which also excludes the removed rows."""
        if row_filter is None:
            return None if self.live_mask is None else RowFilter(self.live_mask)
        mask = self.live_mask
        if row_filter.mask is not None:
            is_allowed = row_filter.mask.is_allowed[self._get_row_selection()]
            mask = RowMask(is_allowed if mask is None else is_allowed & mask.is_allowed)
        row_keys = None if row_filter.row_keys is None else self._translate_keys(row_filter.row_keys)
        return RowFilter(mask, row_keys, row_filter.query_keys)

    def _translate_keys(self, all_keys: RowKeys) -> RowKeys:
        """Reuse the previous object if its keys are unchanged, because it holds the indexes of the groups of rows."""
        entry = self._key_cache.entry
        if entry is not None and entry[0] is all_keys:
            return entry[1]
        row_keys = RowKeys(all_keys.relations, all_keys.keys[self._get_row_selection()].copy())
        if entry is not None and entry[1].relations == row_keys.relations:
            row_keys = entry[1] if np.array_equal(entry[1].keys, row_keys.keys) else row_keys
        self._key_cache.entry = all_keys, row_keys
        return row_keys

    def _get_row_selection(self) -> slice | Int64Array:
        start, stop = int(self.row_ids[0]), int(self.row_ids[-1]) + 1
        return slice(start, stop) if stop - start == len(self.row_ids) else self.row_ids


def plan_merges(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Split `segments` into runs, each of which is to become one segment. Empty segments are dropped."""
    runs: list[list[Segment]] = []
    row_counts: list[int] = []
    for segment in segments:
        if segment.live_count == 0:
            continue
        run, row_count = [segment], segment.live_count
        while runs and row_counts[-1] <= max(MERGE_RATIO * row_count, MIN_SEGMENT_ROWS):
            run = runs.pop() + run
            row_count += row_counts.pop()
        runs.append(run)
        row_counts.append(row_count)
    return runs


def concatenate_eligibility(segments: Sequence[Segment]) -> BoolArray | None:
    """Return whether each live row of `segments` is eligible, or None if all are."""
    if all(segment.eligible_count == segment.live_count for segment in segments):
        return None
    parts = [
        np.ones(segment.live_count, bool) if segment.is_eligible is None else segment.select_live(segment.is_eligible)
        for segment in segments
    ]
    return np.concatenate(parts)


def stack_matrices(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate the rows of matrices that are all dense or all sparse."""
    if len(matrices) == 1:
        return matrices[0]
    if isinstance(matrices[0], np.ndarray):
        return np.concatenate(matrices)
    return type(matrices[0])(import_optional("scipy.sparse", "sparse").vstack(matrices, format="csr"))
