"""A large tie for the k-th neighbor votes through the exact sums of its targets, so its rows need not be listed.

Exact sums can be added in any order and subtracted. So a group of duplicate rows is summed once, a self-query subtracts
its own row, and blocks of rows or Dask shards are summed separately, all with bit-identical results.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._prediction.targets import ClassTargets, Targets
from knn_fast._search import RaggedResult, compute_offsets
from knn_fast._typing import BoolArray, Float64Array, Int32Array, Int64Array

MIN_SUMMED_TIE_SIZE = 32
"""A smaller tie votes row by row. The two ways round differently, so only the tie's size may choose between them."""
LARGE_GROUP_SIZE = MIN_SUMMED_TIE_SIZE + 1  # a self-query may exclude one row


class TieSums(NamedTuple):
    """A sparse table of exact sums, with an entry for each query or group. src/vote/tie_sums.pyx defines the slots."""

    row_counts: Int64Array
    """The number of rows in each entry. It is 0 for a query whose last tie is not summed."""
    offsets: Int64Array
    """The boundaries of each entry in `slots` and `digits`."""
    slots: Int32Array
    digits: Float64Array
    """The consecutive digits of one slot add up to its sum."""

    def select_entries(self, indices: Int64Array) -> TieSums:
        """Return the given entries, which may repeat."""
        return TieSums(*reduction.add_sums(self, indices, np.arange(len(indices) + 1, dtype=np.int64)))

    def slice_entries(self, start: int, stop: int) -> TieSums:
        offsets = self.offsets[start : stop + 1]
        terms = slice(offsets[0], offsets[-1])
        return TieSums(self.row_counts[start:stop], offsets - offsets[0], self.slots[terms], self.digits[terms])

    def negate(self) -> TieSums:
        return self._replace(row_counts=-self.row_counts, digits=-self.digits)

    def negate_entries(self, is_selected: BoolArray) -> TieSums:
        signs = np.where(is_selected, -1, 1)
        digit_signs = signs.repeat(np.diff(self.offsets))
        return self._replace(row_counts=signs * self.row_counts, digits=digit_signs * self.digits)


type PartialSums = tuple[Int64Array, TieSums]
"""Sums, preceded by the index of the total to which each entry belongs."""


def add_partial_sums(parts: Sequence[PartialSums], total_count: int) -> TieSums:
    """Return `total_count` entries, each of which adds the entries of `parts` that belong to it."""
    total_indices = np.concatenate([indices for indices, _ in parts])
    table = TieSums(
        np.concatenate([sums.row_counts for _, sums in parts]),
        compute_offsets(np.concatenate([np.diff(sums.offsets) for _, sums in parts])),
        np.concatenate([sums.slots for _, sums in parts]),
        np.concatenate([sums.digits for _, sums in parts]),
    )
    offsets = compute_offsets(np.bincount(total_indices, minlength=total_count))
    return TieSums(*reduction.add_sums(table, total_indices.argsort(kind="stable"), offsets))


class SummedResult(RaggedResult):
    """A result with the sums of all its large last ties. It may omit rows of those ties beyond the k nearest."""

    tie_sums: TieSums

    @classmethod
    def from_result(cls, result: RaggedResult, tie_sums: TieSums) -> Self:
        summed_result = cls(*result)
        summed_result.tie_sums = tie_sums
        return summed_result


class LargeGroups(NamedTuple):
    """The groups of duplicates in which at least `LARGE_GROUP_SIZE` rows may be neighbors."""

    group_indices: Int32Array
    """By row id. It is -1 for a row that is in no such group, or that cannot be a neighbor."""
    first_row_ids: Int64Array
    sums: TieSums


class TieAdder(NamedTuple):
    """Sums the targets of rows."""

    targets: Targets
    row_weights: Float64Array | None
    has_squares: bool
    """Also sum the squares, for a standard deviation."""
    large_groups: LargeGroups | None = None
    """If set, a search result may omit all but the first row of each of these groups."""

    def sum_large_ties(
        self, result: RaggedResult, known_sums: TieSums | None = None, own_row_ids: Int64Array | None = None
    ) -> RaggedResult:
        """Return a `SummedResult`, or `result` itself if no query ends in a large tie.

        A query whose entry in `known_sums` has rows keeps that entry. A self-query needs `own_row_ids`.
        """
        sums = self._sum_last_ties(result, MIN_SUMMED_TIE_SIZE, known_sums, own_row_ids)
        return result if sums is None else SummedResult.from_result(result, sums)

    def sum_rows(self, row_ids: Int64Array, offsets: Int64Array) -> TieSums:
        """Return an entry for each range of `row_ids`. The first row of a large group stands for all of it."""
        sums = self._sum_last_ties(RaggedResult(np.zeros(len(row_ids)), row_ids, offsets), 1)
        if sums is None:
            return TieSums(np.diff(offsets), offsets, np.empty(0, np.int32), np.empty(0))
        return sums

    def sum_selected_entries(self, result: RaggedResult, is_selected: BoolArray) -> TieSums:
        """Return, for each query, the sums of its neighbors at which `is_selected` is true."""
        return self.sum_rows(result.row_ids[is_selected], compute_offsets(is_selected)[result.query_offsets])

    def add_large_groups(self, representatives: Int32Array) -> Self:
        """Return an adder that knows the sums of the large groups. A row with the representative -1 is in none."""
        group_sizes = np.bincount(representatives + 1, minlength=1)
        is_large = group_sizes >= LARGE_GROUP_SIZE
        is_large[0] = False
        if not is_large.any():
            return self
        group_indices = np.where(is_large, is_large.cumsum() - 1, -1).astype(np.int32)[representatives + 1]
        row_ids = np.flatnonzero(group_indices >= 0)
        member_groups = group_indices[row_ids].astype(np.min_scalar_type(np.count_nonzero(is_large)))
        row_ids = row_ids[member_groups.argsort(kind="stable")]  # a radix sort, up to 16 bits
        offsets = compute_offsets(group_sizes[is_large])
        large_groups = LargeGroups(group_indices, row_ids[offsets[:-1]], self.sum_rows(row_ids, offsets))
        return self._replace(large_groups=large_groups)

    def get_listed_row_ids(self, row_ids: Int64Array) -> Int64Array:
        """For each row, return one that a search result lists if the row is a neighbor: the first of a large group."""
        if self.large_groups is None:
            return row_ids
        group_indices = self.large_groups.group_indices[row_ids]
        return np.where(group_indices >= 0, self.large_groups.first_row_ids[group_indices], row_ids)

    def _sum_last_ties(
        self,
        result: RaggedResult,
        min_count: int,
        known_sums: TieSums | None = None,
        own_row_ids: Int64Array | None = None,
    ) -> TieSums | None:
        targets, row_weights, has_squares, large_groups = self
        classes = targets.classes if type(targets) is ClassTargets else None
        arrays = reduction.sum_last_ties(
            *result,
            min_count,
            targets.get_array(),
            classes,
            row_weights,
            has_squares,
            large_groups,
            known_sums,
            own_row_ids,
        )
        return None if arrays is None else TieSums(*arrays)
