"""The interface between the batch executor and a search implementation."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from knn_fast._kernels import kernels
from knn_fast._search.params import BuildParams
from knn_fast._typing import BoolArray, Int32Array, Int64Array, Matrix

ASSUMED_RADIUS_K = 30  # neighbors of a radius query, for cost estimates
SUBSET_OVERHEAD_NS = 200_000
REJECTION_COST_NS = 20  # for each row that is nearer than a neighbor, and that a mask rejects


class QueryWindow(NamedTuple):
    """Consecutive queries of a batch, converted for a backend."""

    request: kernels.KernelRequest
    queries: Matrix
    start: int = 0
    """The index in the batch of the first query."""
    query_order: Int32Array | None = None
    """The search order, in which nearby queries are adjacent."""
    assigned_partitions: Int32Array | None = None

    @property
    def search_count(self) -> int:
        """The number of queries to search. `query_order` may omit some."""
        return int(self.queries.shape[0]) if self.query_order is None else len(self.query_order)


class QueryChunk(NamedTuple):
    """A range of a window's search order, and the stripe of the training rows to search."""

    start: int
    stop: int
    row_stripe: int = 0
    stripe_count: int = 1


class QueryAssignment(NamedTuple):
    """The location of each query in the index."""

    partitions: Int32Array
    partition_count: int


class Backend(ABC):
    algorithm = "brute"
    stored_rows: Matrix
    """The training rows in storage order, which are the queries of a self-query."""
    stored_row_ids: Int32Array
    representatives: Int32Array | None = None
    """By row id, the indexed row that a row duplicates, or -1 if it is ineligible. None without duplicates."""
    supports_query_order = False
    """Whether `search_chunk` follows a window's `query_order`. If not, a chunk is a range of the window's queries."""
    max_stripe_count = 1
    """The number of stripes into which `search_chunk` can split the training rows."""
    group_size = 1
    """The number of queries that share one pass over the index."""
    min_window_size = 0
    """The number of queries from which sorting by partition gives locality. It is 0 if there are no partitions."""
    uses_assigned_partitions = True
    """Whether any search reads a window's `assigned_partitions`. If not, they only serve to sort the queries."""
    uses_partitions_without_k = True
    """Whether a radius search reads a window's `assigned_partitions`."""
    supports_subsets = True
    supports_forest = False
    min_subset_rows = 1024
    """A smaller subset would save less than the fixed cost of building and searching it."""

    def __init__(self, params: BuildParams, row_count: int) -> None:
        self.eligible_count = len(params.eligible_row_ids)
        self._eligible_subset = None if self.eligible_count == row_count else params.eligible_row_ids
        self._build_params = params._replace(eligible_row_ids=np.empty(0, np.int32))

    def list_eligible_rows(self, mask: BoolArray | None = None) -> Int32Array:
        """Return the ascending ids of the eligible rows, or of those that `mask` selects too."""
        row_ids = self._eligible_subset
        if row_ids is not None:
            return row_ids if mask is None else row_ids[mask[row_ids]]
        return np.arange(self.eligible_count, dtype=np.int32) if mask is None else kernels.list_true(mask)

    @abstractmethod
    def create_subset(self, row_ids: Int32Array, n_jobs: int | None) -> Backend:
        """Return a backend for some eligible rows, given in ascending order.

        Its results have this backend's row ids. It can only be searched, and not by a self-query.
        """

    def create_forest(self, row_ids: Int32Array, partition_offsets: Int64Array, n_jobs: int | None) -> Backend:
        """Like `create_subset`, with a separate tree for each range of `row_ids`. Requires `supports_forest`."""
        raise NotImplementedError

    @abstractmethod
    def estimate_subset_build_cost(self, row_count: int) -> float:
        """Return the approximate time of `create_subset`, in nanoseconds."""

    def estimate_filter_excess_cost(self, k: int | None, allowed_fraction: float) -> float:
        """Return the nanoseconds that a query under a mask takes longer here than in a subset of the mask's rows."""
        return self.estimate_query_cost(k) * (1 - allowed_fraction) + estimate_rejection_cost(k, allowed_fraction)

    def estimate_gather_cost(self, query_count: int, allowed_count: int) -> float:
        """Return the nanoseconds that the kernels take to skip the rows that a mask rejects, or inf if they cannot."""
        return np.inf

    @abstractmethod
    def validate_queries(self, queries: Matrix) -> None:
        """Raise the error that a search would raise for an invalid value."""

    @abstractmethod
    def get_rows(self, row_ids: Int64Array | None) -> Matrix:
        """Return a copy of the given training rows, or of all."""

    @abstractmethod
    def estimate_query_cost(self, k: int | None) -> float:
        """Return the approximate time of one query, in nanoseconds. `k` is None for a radius search."""

    @abstractmethod
    def convert_queries(self, queries: Matrix) -> Matrix:
        """Return the queries as `search_chunk` takes them: the same object, if no conversion is needed."""

    def find_identical_queries(self, queries: Matrix, k: int | None, n_jobs: int | None) -> Int32Array | None:
        """Map each converted query to an identical one that maps to itself, or return None to search them all."""
        return None

    def uses_partitions(self, request: kernels.KernelRequest, chunk_size: int) -> bool:
        """Return whether chunks of `chunk_size` queries gain from `assign_queries`."""
        return True

    def assign_queries(
        self, queries: Matrix, n_jobs: int | None, root_partitions: Int32Array | None = None
    ) -> QueryAssignment | None:
        """Return None if sorting the queries would not speed up the search. A forest needs `root_partitions`."""
        return None

    @abstractmethod
    def search_chunk(self, window: QueryWindow, chunk: QueryChunk, writer: kernels.ResultWriter) -> None:
        """Write the neighbors of the chunk's queries, or raise a ValueError that locates an invalid value."""


def estimate_rejection_cost(k: int | None, allowed_fraction: float) -> float:
    """Return the nanoseconds that a query spends on the rows that a random mask rejects."""
    return REJECTION_COST_NS * (k or ASSUMED_RADIUS_K) * (1 / allowed_fraction - 1)
