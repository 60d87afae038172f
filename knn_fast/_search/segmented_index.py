"""`SegmentedIndex`, the index of a model to which rows were added or from which rows were removed."""

from collections.abc import Sequence
from functools import cached_property
from typing import Never, Self

import numpy as np

from knn_fast._kernels import is_flushing_subnormals
from knn_fast._preprocessing import ColumnScaling
from knn_fast._search.index import Index
from knn_fast._search.params import SearchParams
from knn_fast._search.planner.plan import Plan
from knn_fast._search.reduction import SearchPass, get_initial_max_count
from knn_fast._search.results import (
    ChunkCallback,
    PartialResult,
    QuerySelection,
    RectangularResult,
    SearchResult,
    SearchStats,
    concatenate_results,
    has_truncated_query,
    make_empty_result,
)
from knn_fast._search.segmented_executor import SegmentedExecutor
from knn_fast._search.segments import Segment, concatenate_eligibility, plan_merges, stack_matrices
from knn_fast._typing import Array, BoolArray, Int32Array, Int64Array, Matrix, ProgressCallback
from knn_fast._utils.limits import MAX_ROWS


class SegmentedIndex(Index):
    """An `Index` that has segments in place of a backend. It is immutable: an update returns a new one.

    `row_count` is the number of row ids in use or retired, and a filter is indexed by row id. The queries of a
    self-query are the live rows, in order of row id.
    """

    def __init__(
        self, segments: Sequence[Segment], row_count: int, scaling: ColumnScaling, requested_algorithm: str
    ) -> None:
        first_index = segments[0].index
        self.segments = tuple(segments)
        self.row_count = row_count
        self.live_count = sum(segment.live_count for segment in segments)
        self.eligible_count = sum(segment.eligible_count for segment in segments)
        self.scaling = scaling
        self.column_count = first_index.column_count
        self.metric = first_index.metric
        self.algorithm = first_index.algorithm
        self.requested_algorithm = requested_algorithm
        self.expected_k = first_index.expected_k

    @classmethod
    def from_index(cls, index: Index, is_eligible: BoolArray | None, is_live: BoolArray | None = None) -> Self:
        """Make `index` the only segment. Its rows get the ids at which `is_live` is true, or keep their own."""
        row_ids = np.arange(index.row_count) if is_live is None else np.flatnonzero(is_live)
        row_count = index.row_count if is_live is None else len(is_live)
        return cls(
            [Segment.from_index(index, row_ids, is_eligible)], row_count, index.scaling, index.requested_algorithm
        )

    def __reduce__(self) -> Never:
        raise TypeError("A SegmentedIndex holds removed rows, so only its model can be pickled.")

    @property
    def plan(self) -> Plan | None:
        """The plan of the largest segment."""
        return self.segments[0].index.plan

    def add_rows(self, rows: Matrix, is_eligible: BoolArray | None, scaling: ColumnScaling, n_jobs: int | None) -> Self:
        """Return an index that also has `rows`, with the next row ids. `scaling` may only add new categories."""
        row_count = self.row_count + rows.shape[0]
        if row_count > MAX_ROWS:
            raise ValueError(f"A model can issue at most {MAX_ROWS:,} row ids. Fit a new model to its current rows.")
        template = self.segments[0].index.get_rows(np.empty(0, np.int64))
        if not isinstance(template, np.ndarray):
            rows = type(template)(rows.astype(np.result_type(rows.dtype, np.float32), copy=False))
        elif not isinstance(rows, np.ndarray):
            rows = rows.toarray()
        # The rows are indexed before any merge, so that an error locates an invalid value among them.
        segment = self._build_segment(rows, np.arange(self.row_count, row_count), is_eligible, scaling, n_jobs)
        return self._merge_segments([*self.segments, segment], row_count, scaling, n_jobs)

    def remove_rows(self, row_ids: Int64Array, n_jobs: int | None) -> Self:
        """Return an index without the given distinct, live rows."""
        segments = list(self.segments)
        for segment_index, _, positions in self._locate_rows(row_ids):
            segments[segment_index] = segments[segment_index].remove_positions(positions)
        if not any(segment.eligible_count for segment in segments):
            raise ValueError(
                "row_ids lists every row that can be a neighbor, but a model needs at least one. "
                "Call add_rows first, or fit a new model."
            )
        return self._merge_segments(segments, self.row_count, self.scaling, n_jobs)

    def get_live_row_ids(self) -> Int64Array:
        return np.concatenate([segment.select_live(segment.row_ids) for segment in self.segments])

    def get_rows(self, row_ids: Int64Array | None = None) -> Matrix:
        """Return a copy of the given rows, or of all live rows. Raise a ValueError if a row was removed."""
        if row_ids is None:
            return stack_matrices([segment.get_live_rows() for segment in self.segments])
        if len(row_ids) == 0:
            return self.segments[0].index.get_rows(row_ids)
        locations = self._locate_rows(row_ids)
        rows = stack_matrices([self.segments[index].index.get_rows(positions) for index, _, positions in locations])
        order = np.empty(len(row_ids), np.int64)
        order[np.concatenate([indices for _, indices, _ in locations])] = np.arange(len(row_ids))
        return rows[order]

    @cached_property
    def max_group_size(self) -> int:
        return max(segment.index.max_group_size for segment in self.segments)

    def find_representatives(self) -> Int32Array | None:
        """Duplicates in different segments have different labels."""
        if self.max_group_size == 1:
            return None
        representatives = np.full(self.row_count, -1, np.int32)
        for segment in self.segments:
            positions = segment.index.find_representatives()
            if positions is not None and segment.eligible_count:
                labels = np.where(positions >= 0, segment.row_ids[positions], -1)
                representatives[segment.select_live(segment.row_ids)] = segment.select_live(labels)
        return representatives

    def validate_queries(self, queries: Matrix) -> None:
        self.segments[0].index.validate_queries(queries)

    def search(
        self,
        queries: Matrix | None,
        params: SearchParams,
        n_jobs: int | None = None,
        progress: ProgressCallback | None = None,
        stats: SearchStats | None = None,
        max_count: int | None = None,
    ) -> SearchResult:
        executor = self._create_executor(queries, params, n_jobs, progress, stats)
        parts: list[tuple[QuerySelection, SearchResult]] = []

        def append_part(selection: QuerySelection, result: SearchResult) -> None:
            parts.append((selection, result))
            executor.report_progress(result.query_count)

        executor.stream_results(append_part, None, max_count)
        if len(parts) <= 1:
            return parts[0][1] if parts else make_empty_result(0, params.fixed_neighbor_count)
        ragged_parts = [PartialResult(selection, result.to_ragged()) for selection, result in parts]
        result = concatenate_results(ragged_parts, executor.query_count, n_jobs)
        if params.fixed_neighbor_count is None:
            return result
        shape = executor.query_count, params.fixed_neighbor_count
        return RectangularResult(result.distances.reshape(shape), result.row_ids.reshape(shape))

    def search_small_batch(self, queries: Array, params: SearchParams, n_jobs: int | None) -> SearchResult | None:
        if len(queries) != 1 or is_flushing_subnormals():
            return None
        max_count = get_initial_max_count(params)
        result = self._create_executor(queries, params, n_jobs, None).search_block(slice(0, 1), max_count)
        return None if max_count is not None and has_truncated_query(result, max_count) else result

    def prepare_small_search(self, params: SearchParams) -> None:
        return None

    def stream(
        self,
        queries: Matrix | None,
        params: SearchParams,
        chunk_callback: ChunkCallback,
        n_jobs: int | None = None,
        progress: ProgressCallback | None = None,
        max_count: int | None = None,
    ) -> None:
        executor = self._create_executor(queries, params, n_jobs, progress)

        def forward_block(selection: QuerySelection, result: SearchResult) -> None:
            chunk_callback(selection, result)
            executor.report_progress(result.query_count)

        executor.stream_results(forward_block, None, max_count)

    def _make_search_pass(self, queries: Matrix | None, params: SearchParams, n_jobs: int | None) -> SearchPass:
        return self._create_executor(queries, params, n_jobs, None).run_pass

    def _create_executor(
        self,
        queries: Matrix | None,
        params: SearchParams,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        stats: SearchStats | None = None,
    ) -> SegmentedExecutor:
        params = self.validate_request(queries, params)
        if queries is not None:
            return SegmentedExecutor(self.segments, queries, params, None, n_jobs, progress, stats)
        row_ids, row_filter = self.get_live_row_ids(), params.row_filter
        if row_filter is not None and row_filter.row_keys is not None:
            params = params._replace(row_filter=row_filter._replace(query_keys=row_filter.row_keys.keys[row_ids]))
        return SegmentedExecutor(self.segments, self.get_rows(), params, row_ids, n_jobs, progress, stats)

    def _locate_rows(self, row_ids: Int64Array) -> list[tuple[int, Int64Array, Int64Array]]:
        """For each segment with some of the rows, return its index, their indices in `row_ids` and their positions."""
        first_row_ids = np.array([segment.row_ids[0] for segment in self.segments[1:]], np.int64)
        segment_indices = first_row_ids.searchsorted(row_ids, side="right")
        locations = []
        for segment_index, segment in enumerate(self.segments):
            indices = np.flatnonzero(segment_indices == segment_index)
            if len(indices):
                positions = segment.find_positions(row_ids[indices])
                if positions.min() < 0:
                    raise ValueError(f"Row {row_ids[indices[positions.argmin()]]} has already been removed.")
                locations.append((segment_index, indices, positions))
        return locations

    def _merge_segments(
        self, segments: Sequence[Segment], row_count: int, scaling: ColumnScaling, n_jobs: int | None
    ) -> Self:
        merged_segments = []
        for run in plan_merges(segments):
            if len(run) == 1 and not run[0].needs_compaction:
                merged_segments.append(run[0])
                continue
            rows = stack_matrices([segment.get_live_rows() for segment in run])
            row_ids = np.concatenate([segment.select_live(segment.row_ids) for segment in run])
            merged_segments.append(self._build_segment(rows, row_ids, concatenate_eligibility(run), scaling, n_jobs))
        return type(self)(merged_segments, row_count, scaling, self.requested_algorithm)

    def _build_segment(
        self,
        rows: Matrix,
        row_ids: Int64Array,
        is_eligible: BoolArray | None,
        scaling: ColumnScaling,
        n_jobs: int | None,
    ) -> Segment:
        # An index needs an eligible row. A segment that has none only stores its rows, and is never searched.
        index_eligible = is_eligible if is_eligible is not None and is_eligible.any() else None
        # A later segment is searched within the first one's k-th distance. A tree then prunes more than the planner
        # expects, so if it suits the first segment, it suits them all.
        is_later = row_ids[0] > self.segments[0].row_ids[-1] and len(row_ids) < self.segments[0].live_count
        algorithm = "kd_tree" if is_later and self.algorithm == "kd_tree" else self.requested_algorithm
        index = Index(
            rows,
            self.metric,
            scaling,
            algorithm=algorithm,
            eligible=index_eligible,
            expected_k=self.expected_k,
            n_jobs=n_jobs,
        )
        return Segment.from_index(index, row_ids, is_eligible)
