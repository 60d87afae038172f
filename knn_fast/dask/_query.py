"""What is computed for each partition of the queries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knn_fast._estimators.outputs import split_by_query
from knn_fast._model.adjusted_vote import VoteOutput
from knn_fast._prediction import Targets, Vote
from knn_fast._preprocessing import InputLayout, TableEncoder
from knn_fast._preprocessing.constraint_columns import Constraint, ConstraintColumns, read_constraint_columns
from knn_fast._search import RectangularResult, SearchParams, SearchResult, make_empty_result
from knn_fast._typing import Array, Float64Array, Matrix
from knn_fast.dask._graph import Arrays, add_error_location

NO_ROW_IDS = np.empty(0, np.int64)


@dataclass(frozen=True, slots=True)
class Reduction:
    """A vote, and its two unbound methods that turn a search result into predictions."""

    vote: Vote
    """Its targets have no rows and it has no row weights, so that it is small enough to send with every task."""
    reduce_func: Callable[[Any, SearchResult], Array]
    finalize_func: Callable[[Any, Array], Arrays]
    output: VoteOutput
    """What `reduce_func` computes."""

    def bind_vote(self, targets: Targets | None, row_weights: Float64Array | None) -> Vote:
        return replace(self.vote, targets=targets, row_weights=row_weights)  # type: ignore[arg-type]

    def bind_targets(
        self, targets: Targets | None, row_weights: Float64Array | None
    ) -> Callable[[SearchResult], Array]:
        """Return `reduce_func` for results whose row ids index `targets` and `row_weights`."""
        vote = self.bind_vote(targets, row_weights)
        return lambda result: self.reduce_func(vote, result)

    def finalize(self, reduced: Array) -> Arrays:
        return self.finalize_func(self.vote, reduced)


@dataclass(frozen=True, slots=True)
class PartitionQuery:
    search_params: SearchParams
    n_jobs: int | None
    reduction: Reduction | None = None
    """None returns the distances and row ids."""

    @property
    def sums_ties(self) -> bool:
        return self.reduction is not None and self.reduction.vote.sums_ties

    def make_meta(self) -> Arrays:
        """Return the output for zero queries, from which Dask takes the dtypes and shapes."""
        result = make_empty_result(0, self.search_params.k)
        if self.reduction is None:
            return format_neighbors(result)
        reduce_func = self.reduction.bind_targets(self.reduction.vote.targets, None)
        return self.reduction.finalize(reduce_func(result))


def format_neighbors(result: SearchResult) -> tuple[Array, Array]:
    """Return the distances and row ids as `kneighbors` or `radius_neighbors` does."""
    if isinstance(result, RectangularResult):
        return result.distances, result.row_ids
    return split_by_query(result.distances, result.query_offsets), split_by_query(result.row_ids, result.query_offsets)


def encode_partition(table: object, encoder: TableEncoder, location: str) -> Matrix:
    with add_error_location(location):
        return encoder.encode(table)


def read_partition_constraints(
    table: object, layout: InputLayout, constraints: Sequence[Constraint], location: str
) -> ConstraintColumns:
    with add_error_location(location):
        return read_constraint_columns(table, layout, constraints)


def describe_query_partition(partition_index: int) -> str:
    return f"partition {partition_index} of the queries"
