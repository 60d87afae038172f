"""Training data that stays distributed over the workers: every shard is searched, and their results are merged.

A shard is a range of training rows with its own index, and a partition is a Dask chunk of the queries. A state is all
that `fit` learns. In a self-query (`X=None`), the queries are the training rows, and each excludes itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import dask
import numpy as np
from dask.delayed import Delayed
from distributed import Future, futures_of

from knn_fast._metrics import Metric
from knn_fast._model.constraints import FittedConstraints
from knn_fast._model.state import FittedState, build_state
from knn_fast._prediction import Targets
from knn_fast._preprocessing import TableEncoder
from knn_fast._preprocessing.constraint_columns import Constraint, ConstraintColumns
from knn_fast._search import SearchParams
from knn_fast._search.segments import stack_matrices
from knn_fast._typing import Array, Float64Array, Matrix
from knn_fast.dask._distinct_queries import (
    finalize_distinct_result,
    finalize_distinct_self_query,
    should_merge_queries,
    split_distinct_queries,
)
from knn_fast.dask._graph import Partitions, create_task
from knn_fast.dask._lazy_state import LazyState
from knn_fast.dask._query import PartitionQuery, describe_query_partition, encode_partition, read_partition_constraints
from knn_fast.dask._shard_result import exclude_self_matches, finalize_result, merge_shard_results, search_shard

MERGE_FAN_IN = 8


@dataclass(frozen=True, slots=True)
class Shard:
    state_task: Future | Delayed
    """The shard's `LazyState`: a future on a cluster, and a persisted task under a local scheduler."""
    row_start: int
    row_count: int
    eligible_count: int
    """The number of rows that can be neighbors: those whose weight is not 0."""


@dataclass(frozen=True, slots=True)
class ShardedModel:
    """Consecutive ranges of the training rows, each indexed on a worker. It satisfies the `SearchIndex` protocol."""

    shards: list[Shard]
    encoder: TableEncoder
    target_meta: Targets | None
    """Targets with the classes and outputs of `y`, and no rows."""
    metric: Metric
    algorithm: str
    requested_algorithm: str
    """The estimator's parameter, which may be "auto". `algorithm` is the resolved choice."""
    expected_k: int
    """The number of neighbors for which an index is planned."""
    constraints: tuple[Constraint, ...] = ()
    """From `require_equal`, `require_different` and `require_earlier`."""

    @property
    def has_constraints(self) -> bool:
        return bool(self.constraints)

    @property
    def row_count(self) -> int:
        return sum(shard.row_count for shard in self.shards)

    @property
    def live_count(self) -> int:
        return self.row_count

    @property
    def eligible_count(self) -> int:
        return sum(shard.eligible_count for shard in self.shards)

    @property
    def state(self) -> FittedState[ShardedModel]:
        """A state that cannot be searched, but determines an estimator's attributes, search parameters and vote."""
        return FittedState(self.encoder, self, self.target_meta)

    def collect_state(self) -> FittedState:
        """Return the state of all rows, indexed in this process."""
        self._check_cluster_alive()
        contents = dask.compute(*(create_task(_get_shard_contents, shard.state_task) for shard in self.shards))
        rows = stack_matrices([content.rows for content in contents])
        targets = row_weights = None
        if self.target_meta is not None:
            targets = self.target_meta.with_array(np.concatenate([content.target_array for content in contents]))
        if contents[0].row_weights is not None:
            row_weights = np.concatenate([content.row_weights for content in contents])
        constraints = None
        if self.constraints:
            constraints = FittedConstraints.concatenate([content.constraint_columns for content in contents])
        return build_state(
            self.encoder,
            rows,
            self.metric,
            targets,
            row_weights,
            self.requested_algorithm,
            None,
            self.expected_k,
            constraints=constraints,
        )

    def submit_query(self, tables: Partitions | None, query: PartitionQuery) -> Partitions:
        """Return a task for each partition of `tables`. None is a self-query, in one partition for each shard."""
        self._check_cluster_alive()
        params = query.search_params._replace(pads_result=False)  # padding has no target or weight: add it last
        if tables is None:
            tasks = [self._submit_self_query(shard_index, params, query) for shard_index in range(len(self.shards))]
            return Partitions(tasks, [shard.row_count for shard in self.shards])
        tasks = []
        for partition_index, table in enumerate(tables.tasks):
            location = describe_query_partition(partition_index)
            queries = [create_task(encode_partition, table, encoder=self.encoder, location=location)]
            if self.constraints:
                read_columns = partial(
                    read_partition_constraints, layout=self.encoder.layout, constraints=self.constraints
                )
                queries.append(create_task(read_columns, table, location=location))
            tasks.append(self._submit_partition(queries, partition_index, params, query))
        return Partitions(tasks, tables.row_counts)

    def _submit_partition(
        self, queries: Sequence[Delayed], partition_index: int, params: SearchParams, query: PartitionQuery
    ) -> Delayed:
        if should_merge_queries(query) and not self.constraints:  # identical queries are searched once
            distinct = create_task(split_distinct_queries, queries[0])
            merged = self._search_all_shards([distinct[0]], params, query, partition_index, needs_row_ids=False)
            return create_task(finalize_distinct_result, merged, distinct[1], query=query)
        merged = self._search_all_shards(queries, params, query, partition_index, needs_row_ids=query.reduction is None)
        return create_task(finalize_result, merged, query=query)

    def _check_cluster_alive(self) -> None:
        if any(future.cancelled() for future in futures_of(self.shards[0].state_task)):
            raise ValueError(
                "This model's shards were on a cluster that has since been closed or restarted. Fit it again. To keep "
                "a model, call save or to_local while its cluster runs."
            )

    def _submit_self_query(self, shard_index: int, params: SearchParams, query: PartitionQuery) -> Delayed:
        shard = self.shards[shard_index]
        params_with_self = params if params.k is None else params._replace(k=params.k + 1)
        queries = [create_task(_get_shard_rows, shard.state_task)]
        if self.constraints:
            queries.append(create_task(_get_shard_constraint_columns, shard.state_task))
        if query.sums_ties:  # a summed tie does not show whether it has the query's own row, so its shard excludes it
            merged = self._search_all_shards(queries, params, query, shard_index, needs_row_ids=False, own_shard=shard)
            return create_task(finalize_result, merged, query=query)
        if should_merge_queries(query) and not self.constraints:
            distinct = create_task(split_distinct_queries, queries[0])
            merged = self._search_all_shards([distinct[0]], params_with_self, query, shard_index, needs_row_ids=True)
            return create_task(
                finalize_distinct_self_query, merged, distinct[1], query=query, row_start=shard.row_start
            )
        merged = self._search_all_shards(queries, params_with_self, query, shard_index, needs_row_ids=True)
        filtered = create_task(exclude_self_matches, merged, params=params, row_start=shard.row_start)
        return create_task(finalize_result, filtered, query=query)

    def _search_all_shards(
        self,
        queries: Sequence[Delayed],
        params: SearchParams,
        query: PartitionQuery,
        partition_index: int,
        *,
        needs_row_ids: bool,
        own_shard: Shard | None = None,
    ) -> Delayed:
        """Return the root of a tree reduction whose leaves each search one shard.

        `queries` has a task for the encoded queries and, if there are constraints, one for their columns. If they are
        the rows of `own_shard`, each excludes itself.
        """

        def build_subtree(shards: Sequence[Shard]) -> Delayed:
            eligible_count = sum(shard.eligible_count for shard in shards)
            subtree_params = params if params.k is None else params._replace(k=min(params.k, eligible_count))
            if len(shards) == 1:
                is_own_shard = shards[0] is own_shard
                if is_own_shard and params.radius is None:  # a radius allows fewer than k neighbors
                    subtree_params = subtree_params._replace(radius=np.inf)
                return create_task(
                    search_shard,
                    shards[0].state_task,
                    *([None] if is_own_shard else queries),
                    params=subtree_params,
                    query=query,
                    row_start=shards[0].row_start if needs_row_ids else None,
                    partition_index=partition_index,
                )
            shards_per_child = 1
            while shards_per_child * MERGE_FAN_IN < len(shards):
                shards_per_child *= MERGE_FAN_IN
            children = [build_subtree(batch) for batch in batched(shards, shards_per_child, strict=False)]
            return create_task(merge_shard_results, *children, params=subtree_params, query=query)

        return build_subtree([shard for shard in self.shards if shard.eligible_count])


@dataclass(frozen=True, slots=True)
class _ShardContents:
    rows: Matrix
    target_array: Array | None
    row_weights: Float64Array | None
    constraint_columns: ConstraintColumns


def _get_shard_contents(shard: LazyState) -> _ShardContents:
    state = shard.get_state()
    target_array = None if state.targets is None else state.targets.get_array()
    return _ShardContents(state.index.get_rows(), target_array, state.row_weights, _get_shard_constraint_columns(shard))


def _get_shard_rows(shard: LazyState) -> Matrix:
    return shard.get_state().index.get_rows()


def _get_shard_constraint_columns(shard: LazyState) -> ConstraintColumns:
    constraints = shard.get_state().constraints
    return () if constraints is None else constraints.columns
