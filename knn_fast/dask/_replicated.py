"""Training data that fits in memory: each worker holds a replica of the model, and searches whole query partitions.

A replica is a worker plugin, which Dask sends once to each worker, including workers that join later. Storing it as a
task's result measured slower: the scheduler assigns most queries to the first worker that has the result, and drops
the other replicas between jobs.
"""

from functools import partial
from typing import Self
from uuid import uuid4

from dask.delayed import Delayed
from distributed import Future, WorkerPlugin, get_worker

from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.adjusted_vote import AdjustedVote, VoteOutput
from knn_fast._model.state import FittedState
from knn_fast._prediction import Vote
from knn_fast._search import SearchParams
from knn_fast._typing import Array, Matrix
from knn_fast.dask._cleanup import REPLICA_KEY_PREFIX, CleanupPlugin
from knn_fast.dask._graph import (
    Arrays,
    Partitions,
    add_error_location,
    create_constant_task,
    create_task,
    get_current_client,
)
from knn_fast.dask._lazy_state import LazyState
from knn_fast.dask._query import PartitionQuery, describe_query_partition, format_neighbors


class ReplicatedModel:
    def __init__(self, state: FittedState) -> None:
        self.state = state
        self._lifetime_future: Future | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[FittedState]]:
        return type(self), (self.state,)

    @property
    def has_constraints(self) -> bool:
        return self.state.constraints is not None

    def collect_state(self) -> FittedState:
        return self.state

    def submit_query(self, tables: Partitions | None, query: PartitionQuery) -> Partitions:
        """Return a task for each partition of `tables`. None is a self-query, in one partition."""
        if tables is None:
            tables = Partitions([create_constant_task(None)], [self.state.index.live_count])
        replica = self._send_replicas()
        tasks = [
            create_task(_run_query, replica, table, query=query, partition_index=partition_index)
            for partition_index, table in enumerate(tables.tasks)
        ]
        return Partitions(tasks, tables.row_counts)

    def _send_replicas(self) -> Delayed | Future:
        """Return a task that yields the state under a local scheduler, and its plugin's name on a cluster."""
        client = get_current_client()
        if client is None:
            return create_constant_task(LazyState(self.state))
        future = self._lifetime_future
        if future is None or future.client is not client or future.cancelled():
            plugin_name = REPLICA_KEY_PREFIX + uuid4().hex
            client.register_plugin(CleanupPlugin())
            client.register_plugin(ReplicaPlugin(LazyState(self.state)), plugin_name)
            self._lifetime_future = client.submit(lambda: plugin_name, key=plugin_name)
        return self._lifetime_future


class ReplicaPlugin(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, lazy_state: LazyState) -> None:
        self.lazy_state = lazy_state


def _run_query(replica: LazyState | str, table: object, query: PartitionQuery, partition_index: int) -> Arrays:
    lazy_state: LazyState = get_worker().plugins[replica].lazy_state if isinstance(replica, str) else replica
    state = lazy_state.get_state()
    with add_error_location(describe_query_partition(partition_index)):
        queries = None if table is None else state.encoder.encode(table)
        params = state.add_constraints(query.search_params, table, "knn_fast")
        if query.reduction is None:
            return format_neighbors(state.index.search(queries, params, query.n_jobs))
        vote = query.reduction.bind_vote(state.targets, state.row_weights)
        if vote.weights == ADJUSTED_WEIGHTS:
            reduced = _reduce_adjusted(state, vote, queries, params, query.n_jobs, query.reduction.output)
        else:
            reduce_func = partial(query.reduction.reduce_func, vote)
            reduced = state.search_and_reduce(queries, params, reduce_func, query.n_jobs, None, [vote])
        return query.reduction.finalize(reduced)


def _reduce_adjusted(
    state: FittedState, vote: Vote, queries: Matrix | None, params: SearchParams, n_jobs: int | None, output: VoteOutput
) -> Array:
    adjusted_vote = AdjustedVote(state, vote)
    reduce_func = adjusted_vote.make_reduce_func(output)
    moments = state.search_and_reduce(queries, params, reduce_func, n_jobs, None, [adjusted_vote.residual_vote])
    return adjusted_vote.complete(moments, adjusted_vote.compute_query_effects(queries), output)
