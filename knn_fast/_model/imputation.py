"""Fills each missing cell of an encoded matrix from its donors: the k nearest training rows that have its column.

Rows that tie with the k-th are donors too. One search for somewhat more than k rows finds the donors of nearly all of a
query's cells. Each remaining cell is searched again under a mask of the rows that have its column. Both ways give
bit-identical values.
"""

from functools import cached_property, partial
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from knn_fast._model.state import FittedState
from knn_fast._prediction import ClassTargets, ClassVote, MeanVote, RegressionTargets, Vote, Weights, enable_tie_sums
from knn_fast._search import RaggedResult, RowFilter, RowMask, SearchParams, SearchResult
from knn_fast._search.results import compute_offsets
from knn_fast._typing import Array, BoolArray, Float64Array, Int64Array, ProgressCallback
from knn_fast._utils.float_environment import preserve_subnormals

# A block of queries has at most this many (query, neighbor, column) triples, which bounds every temporary array.
MAX_BLOCK_VALUES = 1 << 23

# A column that fewer of the training rows have is searched only under its mask.
_MIN_SHARED_FRACTION = 0.3
# The shared search is this many standard deviations larger than the expected rank of the k-th donor.
_RANK_MARGIN = 3


class DonorColumns(NamedTuple):
    """What imputation needs to know about the columns of the encoded training rows."""

    is_present: BoolArray
    """Of shape (column_count, row_count)."""
    present_counts: Int64Array
    fallback_values: Float64Array
    """For a cell with no donor at a finite distance: the column's mean, or its most frequent category."""


def compute_donor_columns(state: FittedState) -> DonorColumns:
    rows = state.index.get_rows()
    is_present = np.ascontiguousarray(~np.isnan(rows.T))
    present_counts = np.count_nonzero(is_present, axis=1)
    category_counts = _count_categories(state)
    fallback_values = np.zeros(len(is_present))
    for column in np.flatnonzero(present_counts):
        values = rows[is_present[column], column].astype(np.float64)
        is_category = category_counts[column] > 0
        fallback_values[column] = np.bincount(values.astype(np.intp)).argmax() if is_category else values.mean()
    return DonorColumns(is_present, present_counts, fallback_values)


class MatrixImputer:
    """Imputes the queries of one call. A cell is a pair of a query and a column."""

    def __init__(
        self,
        state: FittedState,
        columns: DonorColumns,
        k: int,
        weights: Weights,
        temperature: float,
        n_jobs: int | None,
    ) -> None:
        self._state = state
        self._index = state.index
        self._columns = columns
        self._k = min(k, state.index.row_count)
        self._weights = weights
        self._temperature = temperature
        self._n_jobs = n_jobs
        self._category_counts = _count_categories(state)
        self._row_masks = [RowMask(is_present) for is_present in columns.is_present]
        present_fractions = columns.present_counts / state.index.row_count
        self._is_shared_column = present_fractions >= _MIN_SHARED_FRACTION
        fraction = float(present_fractions.min(where=self._is_shared_column, initial=1))
        self._shared_k = _get_shared_k(self._k, fraction, state.index.row_count)

    @cached_property
    def _training_rows(self) -> Array:
        rows: Array = self._index.get_rows()
        return rows

    @preserve_subnormals
    def fill_matrix(self, queries: Array, is_missing: BoolArray, progress: ProgressCallback | None) -> None:
        """Overwrite the cells of `queries` that `is_missing` selects, except in columns with no training value."""
        has_donors = self._columns.present_counts > 0
        query_indices = np.flatnonzero(is_missing.any(axis=1, where=has_donors))
        block_size = max(MAX_BLOCK_VALUES // (self._shared_k * queries.shape[1]), 1)
        for start in range(0, len(query_indices), block_size):
            block = query_indices[start : start + block_size]
            queries[block] = self._impute_block(queries[block], is_missing[block] & has_donors)
            if progress is not None:
                progress(len(block))
        if progress is not None:
            progress(len(queries) - len(query_indices))

    def _impute_block(self, queries: Array, is_missing: BoolArray) -> Array:
        imputed = np.where(is_missing, self._columns.fallback_values, queries)
        is_pending = is_missing & ~np.isnan(queries).all(axis=1, keepdims=True)  # an empty query has no nearest row

        is_shared = is_pending & self._is_shared_column
        searched = np.flatnonzero(is_shared.any(axis=1))
        result = self._index.search_rectangular(queries[searched], self._shared_k, self._n_jobs)
        result_indices, columns = np.nonzero(is_shared[searched])
        donors, is_complete = self._select_donors(result, result_indices, columns)
        cells = searched[result_indices[is_complete]], columns[is_complete]
        imputed[cells] = self._compute_values(donors, columns[is_complete])
        is_pending[cells] = False

        for column in np.flatnonzero(is_pending.any(axis=0)):
            pending = np.flatnonzero(is_pending[:, column])
            imputed[pending, column] = self._impute_column(queries[pending], int(column))
        return imputed

    def _impute_column(self, queries: Array, column: int) -> Array:
        """Predict a column as a regressor or classifier would, from the rows that have it."""
        is_mode = self._category_counts[column] > 0
        vote = self._make_vote(self._training_rows[:, column], self._columns.is_present[column], is_mode)
        params = SearchParams(self._k, include_ties=True, row_filter=RowFilter(self._row_masks[column]))
        values = self._state.search_and_reduce(queries, params, partial(_apply_vote, vote), self._n_jobs, None, [vote])
        return np.where(np.isnan(values), self._columns.fallback_values[column], values)

    def _select_donors(
        self, result: SearchResult, result_indices: Int64Array, columns: Int64Array
    ) -> tuple[RaggedResult, BoolArray]:
        """Return the donors of the cells for which `result` holds all of them, and the mask of those cells."""
        row_count = self._index.row_count
        row_ids = result.row_ids[result_indices]
        is_donor = self._columns.is_present.take(columns[:, None] * row_count + row_ids)
        ranks = is_donor.cumsum(axis=1, dtype=np.int32)
        distances = result.distances[result_indices]
        has_k_donors = ranks[:, -1] >= self._k
        kth_distances = distances[np.arange(len(ranks)), (ranks >= self._k).argmax(axis=1)]
        kth_distances[~has_k_donors] = np.inf
        has_all_rows = (ranks[:, -1] == self._columns.present_counts[columns]) | np.isinf(distances[:, -1])
        is_complete = has_all_rows | (kth_distances < distances[:, -1])  # else a tie may extend beyond the result
        is_donor &= (distances <= kth_distances[:, None]) & is_complete[:, None]
        donor_offsets = compute_offsets(np.count_nonzero(is_donor, axis=1)[is_complete])
        return RaggedResult(distances[is_donor], row_ids[is_donor], donor_offsets), is_complete

    def _compute_values(self, donors: RaggedResult, columns: Int64Array) -> Float64Array:
        """Return the weighted mean or mode of each cell's donors. `columns` has one entry for each cell."""
        cell_indices = np.arange(len(columns)).repeat(np.diff(donors.query_offsets))
        distinct_ids, positions = np.unique(donors.row_ids, return_inverse=True)
        donor_values = self._index.get_rows(distinct_ids)[positions, columns[cell_indices]].astype(np.float64)
        values = self._columns.fallback_values[columns]
        is_category = self._category_counts[columns] > 0
        is_finite = np.isfinite(donors.distances)
        for is_mode in (False, True):
            is_voter = is_finite & (is_category[cell_indices] == is_mode)
            entries = np.flatnonzero(is_voter)
            if len(entries) == 0:
                continue
            donor_counts = np.bincount(cell_indices[entries])
            cells = np.flatnonzero(donor_counts)
            # Each donor value is a target of its own, so one vote serves all columns.
            result = RaggedResult(donors.distances[entries], entries, compute_offsets(donor_counts[cells]))
            values[cells] = _apply_vote(self._make_vote(donor_values, is_voter, is_mode), result)
        return values

    def _make_vote(self, values: Array, is_used: BoolArray, is_mode: bool) -> Vote:
        """Return a vote whose targets are `values`. A result may refer only to those at which `is_used` is true."""
        column = np.where(is_used, values, 0)[:, None]
        vote: Vote
        if is_mode:
            targets = ClassTargets((np.arange(self._category_counts.max()),), column.astype(np.int32), True)
            vote = ClassVote(targets, weights=self._weights, temperature=self._temperature, tie_break="nearest")
        else:
            means = RegressionTargets(column.astype(np.float64), is_single_output=True)
            vote = MeanVote(means, weights=self._weights, temperature=self._temperature)
        enable_tie_sums(vote, self._index.metric)
        return vote


def _apply_vote(vote: Vote, result: SearchResult) -> Array:
    """Return each query's mean or category code, or NaN if it has no donor."""
    if isinstance(vote, MeanVote):
        return vote.compute_mean(result)[:, 0]
    codes = vote.compute_mode(result)
    return np.where(codes < 0, np.nan, codes)


def _get_shared_k(k: int, present_fraction: float, row_count: int) -> int:
    """Return a number of neighbors that nearly always includes k donors. Their rank is negative binomial."""
    rank_std = sqrt(k * (1 - present_fraction)) / present_fraction
    extra_count = 2  # the query itself in fit_transform, and a farther row, which shows that no tie is cut off
    return min(ceil(k / present_fraction + _RANK_MARGIN * rank_std) + extra_count, row_count)


def _count_categories(state: FittedState) -> Int64Array:
    """Return the number of categories of each column, which is 0 for a numeric one."""
    return np.array([len(schema.categories or ()) for schema in state.encoder.schemas], np.int64)
