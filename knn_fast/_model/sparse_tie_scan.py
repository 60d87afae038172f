"""The sums of large ties among sparse rows. A tie that holds most of a segment is its total minus the other rows."""

from collections.abc import Sequence

import numpy as np

from knn_fast._prediction.tie_sums import PartialSums, TieAdder, TieSums, add_partial_sums
from knn_fast._search import find_distinct_rows
from knn_fast._search.sparse_ties import TiedRows, TieLister
from knn_fast._typing import BoolArray, Float64Array, Int64Array, Matrix
from knn_fast._utils.threads import get_thread_count, run_tasks

type SegmentTotals = dict[int, TieSums]
"""The sums of all qualifying rows of each segment. The segments of all listers are numbered consecutively."""


class SparseTieScan:
    """Sums the rows at exactly `tie_distances[i]` from query i. `are_rows_tied` can then test `watched_row_ids`.

    Missing entries are added to `segment_totals`, which must belong to the same rows, mask and targets.
    """

    def __init__(
        self,
        listers: Sequence[TieLister],
        queries: Matrix,
        tie_distances: Float64Array,
        adder: TieAdder,
        watched_row_ids: Int64Array | None,
        segment_totals: SegmentTotals,
    ) -> None:
        self._listers = listers
        self._queries = queries
        self._tie_distances = tie_distances
        self._adder = adder
        self._watched_row_ids = watched_row_ids
        self._segment_totals = segment_totals
        self._parts: list[PartialSums] = []
        self._watched_pairs = [np.empty(0, np.int64)]
        self._segments = [(lister, index) for lister in listers for index in range(lister.segment_count)]
        self._is_complement = np.zeros((len(tie_distances), len(self._segments)), bool)

    def compute_sums(self, n_jobs: int | None) -> TieSums:
        query_count = len(self._tie_distances)
        task_count = min(get_thread_count(n_jobs), query_count)

        def sum_range(task_index: int) -> None:
            query_range = range(query_count * task_index // task_count, query_count * (task_index + 1) // task_count)
            first_segment = 0
            for lister in self._listers:
                for block in lister.iterate_blocks(self._queries, self._tie_distances, query_range):
                    self._sum_block(block, first_segment)
                first_segment += lister.segment_count

        run_tasks(sum_range, task_count, n_jobs)
        if self._is_complement.any():
            self._parts.append((np.arange(query_count), self._sum_complemented_segments()))
        return add_partial_sums(self._parts, query_count)

    def are_rows_tied(self, query_indices: Int64Array, row_ids: Int64Array) -> BoolArray:
        is_tied = np.isin(self._encode_pairs(query_indices, row_ids), np.concatenate(self._watched_pairs))
        for segment in np.flatnonzero(self._is_complement.any(axis=0)).tolist():
            is_tied ^= self._is_complement[query_indices, segment] & np.isin(row_ids, self._list_segment_rows(segment))
        return is_tied

    def _sum_block(self, block: TiedRows, first_segment: int) -> None:
        self._is_complement[block.query_indices, first_segment + block.segment_indices] = block.is_complement
        sums = self._adder.sum_rows(block.row_ids, block.offsets).negate_entries(block.is_complement)
        query_indices = np.arange(block.query_indices[0], block.query_indices[-1] + 1)
        query_sums = add_partial_sums([(block.query_indices - query_indices[0], sums)], len(query_indices))
        self._parts.append((query_indices, query_sums))
        if self._watched_row_ids is not None:
            is_watched = np.isin(block.row_ids, self._watched_row_ids)
            pair_queries = block.query_indices.repeat(np.diff(block.offsets))[is_watched]
            self._watched_pairs.append(self._encode_pairs(pair_queries, block.row_ids[is_watched]))

    def _sum_complemented_segments(self) -> TieSums:
        """Return each query's total of the segments that listed a complement. Most queries have the same segments."""
        first_indices, inverse = find_distinct_rows(self._is_complement.view(np.uint8))
        patterns = self._is_complement[first_indices]
        parts = []
        for segment in np.flatnonzero(patterns.any(axis=0)).tolist():
            pattern_indices = np.flatnonzero(patterns[:, segment])
            total = self._get_segment_total(segment)
            parts.append((pattern_indices, total.select_entries(np.zeros_like(pattern_indices))))
        return add_partial_sums(parts, len(patterns)).select_entries(inverse)

    def _get_segment_total(self, segment: int) -> TieSums:
        if segment not in self._segment_totals:
            row_ids = self._list_segment_rows(segment)
            self._segment_totals[segment] = self._adder.sum_rows(row_ids, np.array([0, len(row_ids)]))
        return self._segment_totals[segment]

    def _list_segment_rows(self, segment: int) -> Int64Array:
        lister, segment_index = self._segments[segment]
        return lister.list_segment_rows(segment_index)

    def _encode_pairs(self, query_indices: Int64Array, row_ids: Int64Array) -> Int64Array:
        return row_ids * len(self._tie_distances) + query_indices
