"""Lists the sparse rows at exactly a given distance, and refines only those that share a term with the query.

Such a tie can hold nearly every row. If it holds most of a segment of the inverted index, the other rows are listed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.backends.sparse import SparseBackend
from knn_fast._search.index import Index
from knn_fast._search.params import SearchParams
from knn_fast._search.row_filter import RowFilter
from knn_fast._search.segmented_index import SegmentedIndex
from knn_fast._typing import BoolArray, Float64Array, Int64Array, Matrix

MAX_BLOCK_ROWS = 1 << 15  # a block ends with the list that reaches this many
MAX_BLOCK_LISTS = 1 << 12
MIN_ALLOWED_FRACTION = 1 / 16  # of a mask; under L1 and L2, refining fewer rows is faster than a pass over all


class TiedRows(NamedTuple):
    """A block of lists of rows, each for one query and one segment of the inverted index."""

    query_indices: Int64Array
    segment_indices: Int64Array
    is_complement: BoolArray
    """The list has those of the segment's qualifying rows that are not tied."""
    row_ids: Int64Array
    offsets: Int64Array


class TieLister(NamedTuple):
    """Lists the rows of one backend."""

    backend: SparseBackend
    row_filter: RowFilter | None
    large_group_size: int
    row_ids: Int64Array | None
    """Translates the backend's row ids, if it holds only a part of an updated model."""

    @property
    def segment_count(self) -> int:
        return self.backend.compiled.segment_count

    def iterate_blocks(self, queries: Matrix, distances: Float64Array, query_range: range) -> Iterator[TiedRows]:
        """Yield the qualifying rows at `distances[i]` from each query i in `query_range`."""
        compiled = self.backend.compiled
        request, query_arrays = self._create_request(distances), self.backend.get_query_arrays(queries)
        start, stop = query_range.start * self.segment_count, query_range.stop * self.segment_count
        while start < stop:
            row_ids, offsets, is_complement = compiled.list_tied_rows(
                request, query_arrays, start, min(start + MAX_BLOCK_LISTS, stop), MAX_BLOCK_ROWS
            )
            pairs = np.arange(start, start + len(is_complement))
            query_indices, segment_indices = np.divmod(pairs, self.segment_count)
            yield TiedRows(query_indices, segment_indices, is_complement, self._translate_rows(row_ids), offsets)
            start += len(pairs)

    def list_segment_rows(self, segment_index: int) -> Int64Array:
        """Return the qualifying rows of a segment, of which `iterate_blocks` may list a complement."""
        return self._translate_rows(self.backend.compiled.list_segment_rows(self._create_request(0.0), segment_index))

    def _create_request(self, radius: float | Float64Array) -> kernels.KernelRequest:
        request = kernels.KernelRequest(None, radius)
        request.truncate_large_groups(self.large_group_size)
        if self.row_filter is not None:
            self.row_filter.apply_to_request(request)
        return request

    def _translate_rows(self, row_ids: Int64Array) -> Int64Array:
        return row_ids if self.row_ids is None else self.row_ids.take(row_ids)


def create_tie_listers(index: Index, params: SearchParams) -> list[TieLister] | None:
    """Return listers that cover `index`. Return None if it is not sparse, or if a search of a subset is faster."""
    row_filter = params.row_filter
    parts: list[tuple[Index, RowFilter | None, Int64Array | None]] = [(index, row_filter, None)]
    if isinstance(index, SegmentedIndex):
        segments = [segment for segment in index.segments if segment.eligible_count]
        parts = [(segment.index, segment.translate_filter(row_filter), segment.row_ids) for segment in segments]
    listers = []
    for part_index, part_filter, row_ids in parts:
        backend = part_index._backend
        if not isinstance(backend, SparseBackend) or _prefers_subset(backend, row_filter):
            return None
        listers.append(TieLister(backend, part_filter, params.large_group_size, row_ids))
    return listers


def _prefers_subset(backend: SparseBackend, row_filter: RowFilter | None) -> bool:
    if row_filter is None:
        return False
    mask, row_keys, _ = row_filter
    if row_keys is not None and "equal" in row_keys.relations:
        return True
    if mask is None or backend.is_angular:
        return False
    return mask.allowed_count < MIN_ALLOWED_FRACTION * len(mask.is_allowed)
