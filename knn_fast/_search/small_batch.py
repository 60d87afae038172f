"""The search of a few dense queries on the calling thread, for which `BatchExecutor` would be the main cost."""

from math import inf

import numpy as np

from knn_fast._kernels import is_flushing_subnormals, kernels
from knn_fast._search.duplicates import has_many_duplicates
from knn_fast._search.kernel_arrays import KERNEL_DTYPES
from knn_fast._search.params import SearchParams
from knn_fast._search.results import RaggedResult, RectangularResult, SearchResult
from knn_fast._typing import Array

MAX_SMALL_RADIUS_BATCH_SIZE = 16  # the number of neighbors, and so the cost, is unknown in advance
MIN_SAMPLED_BATCH_SIZE = 32  # in a smaller batch, a check for identical queries would be a large part of the cost

PackedResult = kernels.PackedWriter
"""A ragged result in one buffer, which the compiled votes read without NumPy arrays."""


class SmallBatchSearch:
    """One search, prepared for any number of batches. Threads may share it. `params` must already be validated.

    A batch must have fewer than `query_limit` queries. `max_count` is as in `KernelRequest`. With `rejects_truncated`,
    a batch in which a query reaches `max_count` gets no result.
    """

    __slots__ = ("_compiled", "_neighbor_count", "_neighbor_limit", "_query_limit", "_request")

    def __init__(
        self,
        compiled: kernels.DenseIndex,
        params: SearchParams,
        query_limit: float,
        max_count: int | None,
        rejects_truncated: bool,
    ) -> None:
        k, radius, row_filter = params.k, params.radius, params.row_filter
        request = kernels.KernelRequest(k, radius, params.include_ties, None, max_count)
        if params.large_group_size or k is None:
            params.limit_listed_rows(request)
        if row_filter is not None:
            row_filter.apply_to_request(request)
        self._compiled = compiled
        self._request = request  # a search changes only its statistics, which are not read
        self._query_limit = query_limit if k is not None else min(query_limit, MAX_SMALL_RADIUS_BATCH_SIZE + 1)
        self._neighbor_count = params.fixed_neighbor_count
        self._neighbor_limit = max_count if rejects_truncated and max_count is not None else inf

    def search(self, queries: Array) -> RectangularResult | PackedResult | None:
        """Return None if the batch needs the executor. `queries` must have the column count of the index.

        That is so if it is empty or large, must be converted, repeats queries, or holds an invalid value. Only the
        executor suspends flush-to-zero mode, so that mode needs it too, and a caller may reduce a result in the current
        mode.
        """
        query_count = len(queries)
        if (
            not 0 < query_count < self._query_limit
            or queries.dtype not in KERNEL_DTYPES
            or not queries.flags.carray
            or is_flushing_subnormals()
            or (query_count >= MIN_SAMPLED_BATCH_SIZE and has_many_duplicates(queries))
        ):
            return None
        try:
            if self._neighbor_count is None:
                writer = PackedResult(query_count)
                self._compiled.search(self._request, queries, writer, 0, query_count)
                return writer if writer.max_neighbor_count < self._neighbor_limit else None
            shape = query_count, self._neighbor_count
            arrays = np.empty(shape), np.empty(shape, np.int64)
            self._compiled.search(self._request, queries, kernels.RectangularWriter(*arrays), 0, query_count)
            return tuple.__new__(RectangularResult, arrays)  # twice as fast as the generated constructor
        except kernels.InvalidQueryError:
            return None


def unpack_result(result: SearchResult | PackedResult) -> SearchResult:
    """Return `result` as NumPy arrays."""
    return tuple.__new__(RaggedResult, result.get_arrays()) if isinstance(result, PackedResult) else result
