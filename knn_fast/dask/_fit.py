"""Fitting on a Dask collection: fit the encoder across all partitions, then index each shard on a worker."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from statistics import mode
from typing import NamedTuple
from uuid import uuid4

import dask
import numpy as np
from dask.delayed import Delayed
from dask.sizeof import sizeof
from dask.utils import parse_bytes
from distributed import Client, Future, futures_of

from knn_fast._metrics import Metric
from knn_fast._metrics.fitting import fit_partitioned_metric
from knn_fast._model.constraints import FittedConstraints
from knn_fast._model.state import FitParams, build_state, get_expected_k
from knn_fast._prediction import Targets
from knn_fast._preprocessing import TableEncoder, TableProfile, profile_table
from knn_fast._preprocessing.constraint_columns import Constraint, ConstraintColumns, resolve_constraints
from knn_fast._search import compute_offsets
from knn_fast._search.segments import stack_matrices
from knn_fast._typing import Float64Array, Int64Array, Matrix
from knn_fast.dask._cleanup import SHARD_KEY_PREFIX, CleanupPlugin
from knn_fast.dask._graph import (
    add_error_location,
    create_task,
    get_current_client,
    persist_tasks,
)
from knn_fast.dask._inputs import persist_together
from knn_fast.dask._lazy_state import LazyState
from knn_fast.dask._query import encode_partition, read_partition_constraints
from knn_fast.dask._sharded import Shard, ShardedModel
from knn_fast.dask._targets import TargetEncoder, shard_row_weights, shard_targets


@dataclass(frozen=True, slots=True)
class Supervision:
    """The inputs of `fit` that only classifiers and regressors have."""

    y: object
    encode_targets: TargetEncoder
    sample_weight: object
    class_weight: object = None


@dataclass(frozen=True, slots=True)
class _IndexParams:
    """What all shards are indexed with."""

    encoder: TableEncoder
    metric: Metric
    algorithm: str
    n_jobs: int | None
    expected_k: int


def fit_sharded_model(X: object, params: FitParams, supervision: Supervision | None) -> ShardedModel:
    metric = params.resolve_metric()
    if metric.name == "precomputed":
        raise ValueError(
            "A precomputed matrix cannot be sharded. Fit on it in memory; the queries may still be a Dask collection."
        )
    if params.learns_weights:
        raise ValueError(
            "feature_weights='learn' is not supported for sharded rows. Learn the weights from a sample in memory, and "
            "pass that model's feature_weights_ with scale='standard', or use from_local."
        )
    if params.adjusts_targets:
        raise ValueError("weights='adjusted' is not supported for sharded rows. Fit in memory, and use from_local.")
    fit_inputs = (X, None, None) if supervision is None else (X, supervision.y, supervision.sample_weight)
    X_partitions, y, sample_weight = persist_together(*fit_inputs)
    tables = X_partitions.tasks
    profiles, partition_bytes, (constraints, *_) = zip(*_profile_partitions(tables, metric.name, params), strict=True)
    encoder = TableEncoder.from_profile(reduce(TableProfile.merge, profiles))
    matrix_tasks = [
        create_task(encode_partition, table, encoder=encoder, location=f"partition {i} of X")
        for i, table in enumerate(tables)
    ]

    def map_partitions[ResultT](function: Callable[[Matrix], ResultT]) -> Sequence[ResultT]:
        return list(dask.compute(*(create_task(function, task) for task in matrix_tasks)))

    metric = fit_partitioned_metric(metric, encoder, map_partitions)

    client = get_current_client()
    workers = [] if client is None else list(client.nthreads())
    partition_row_counts = np.array([profile.row_count for profile in profiles])
    partitions_by_shard = _group_partitions(partition_row_counts, np.array(partition_bytes), max(len(workers), 1))
    row_counts = [int(partition_row_counts[indices].sum()) for indices in partitions_by_shard]
    row_offsets = compute_offsets(np.array(row_counts)).tolist()

    target_meta = None
    target_tasks: Sequence[Delayed | None] = [None] * len(row_counts)
    weight_tasks = target_tasks
    if supervision is not None:
        targets = shard_targets(y, supervision.encode_targets, row_counts)
        target_meta, target_tasks = targets.meta, targets.tasks
        weight_tasks = shard_row_weights(sample_weight, supervision.class_weight, targets, row_counts)

    expected_k = get_expected_k(params.n_neighbors, sum(row_counts))
    index_params = _IndexParams(encoder, metric, params.algorithm, params.n_jobs, expected_k)
    build_tasks = []
    for shard_index, partition_indices in enumerate(partitions_by_shard):
        matrices = [matrix_tasks[i] for i in partition_indices]
        constraint_task = None
        if constraints:
            read_columns = partial(read_partition_constraints, layout=encoder.layout, constraints=constraints)
            parts = [create_task(read_columns, tables[i], location=f"partition {i} of X") for i in partition_indices]
            constraint_task = create_task(_concatenate_constraints, *parts)
        inputs = [target_tasks[shard_index], weight_tasks[shard_index], constraint_task, *matrices]
        with _annotate_worker(workers, shard_index):
            key = SHARD_KEY_PREFIX + uuid4().hex
            row_start = row_offsets[shard_index]
            build_tasks.append(
                create_task(_build_shard, *inputs, task_key=key, params=index_params, row_start=row_start)
            )
    state_tasks = _persist_shards(build_tasks, client)
    summaries = dask.compute(*(create_task(_summarize_shard, task) for task in state_tasks))
    eligible_counts, algorithms = zip(*summaries, strict=True)
    if not any(eligible_counts):
        raise ValueError("Every training row has a weight of zero. At least one weight must be non-zero.")
    return ShardedModel(
        shards=list(map(Shard, state_tasks, row_offsets[:-1], row_counts, eligible_counts, strict=True)),
        encoder=encoder,
        target_meta=target_meta,
        metric=metric,
        algorithm=mode(algorithms),
        requested_algorithm=params.algorithm,
        expected_k=expected_k,
        constraints=constraints,
    )


def _persist_shards(build_tasks: list[Delayed], client: Client | None) -> list[Future | Delayed]:
    tasks = persist_tasks(build_tasks)
    futures = [future for task in tasks for future in futures_of(task)]
    if client is None or not futures:  # a local scheduler may be configured while a client exists
        return tasks
    client.register_plugin(CleanupPlugin())
    return futures


class _PartitionSummary(NamedTuple):
    profile: TableProfile
    size_bytes: int
    constraints: tuple[Constraint, ...]


def _profile_partitions(tables: Sequence[Delayed], metric_name: str, params: FitParams) -> Sequence[_PartitionSummary]:
    """A partition in which every vector is missing shows no vector column, so it needs a second pass."""

    def compute_summaries(vector_lengths: Mapping[int, int]) -> Sequence[_PartitionSummary]:
        profile = partial(_profile_partition, metric_name=metric_name, params=params, vector_lengths=vector_lengths)
        return list(dask.compute(*(create_task(profile, table, partition_index=i) for i, table in enumerate(tables))))

    summaries = compute_summaries({})
    partition_lengths = [summary.profile.layout.vector_lengths for summary in summaries if summary.profile.row_count]
    all_lengths = {index: length for lengths in partition_lengths for index, length in lengths.items()}
    is_complete = all(len(lengths) == len(all_lengths) for lengths in partition_lengths)
    return summaries if is_complete else compute_summaries(all_lengths)


def _profile_partition(
    table: object, partition_index: int, metric_name: str, params: FitParams, vector_lengths: Mapping[int, int]
) -> _PartitionSummary:
    with add_error_location(f"partition {partition_index} of X"):
        profile = profile_table(
            table,
            metric_name=metric_name,
            scale=params.scale,
            missing=params.missing,
            categorical_features=params.categorical_features,
            feature_weights=params.feature_weights,
            ignore_features=params.ignore_features,
            constraint_features=params.constraint_features,
            known_vector_lengths=vector_lengths,
        )
        return _PartitionSummary(profile, sizeof(table), resolve_constraints(table, params.constraint_features))


def _group_partitions(row_counts: Int64Array, sizes_bytes: Int64Array, worker_count: int) -> list[Int64Array]:
    """Return the indices of each shard's partitions.

    Every query is searched in every shard, so the shard count is the smallest multiple of `worker_count` at which a
    shard has about ``array.chunk-size`` bytes at most. A partition belongs to the shard that contains its midpoint.
    """
    nonempty_indices = np.flatnonzero(row_counts)
    if not len(nonempty_indices):
        raise ValueError("The training data needs at least one row, but every partition is empty.")
    sizes_bytes = sizes_bytes[nonempty_indices]
    total_bytes = sizes_bytes.sum()
    max_shard_bytes = parse_bytes(dask.config.get("array.chunk-size"))
    shard_count = worker_count * np.ceil(total_bytes / worker_count / max_shard_bytes)
    midpoints = sizes_bytes.cumsum() - sizes_bytes / 2
    shard_indices = np.floor(midpoints / total_bytes * shard_count)
    return np.split(nonempty_indices, np.flatnonzero(np.diff(shard_indices)) + 1)


def _annotate_worker(workers: list[str], shard_index: int) -> AbstractContextManager[object]:
    """Assign shards round-robin. A search runs where its shard is, so the worker with most shards limits throughput."""
    if not workers:
        return nullcontext()
    worker = workers[shard_index % len(workers)]
    annotation: AbstractContextManager[object] = dask.annotate(workers=[worker], allow_other_workers=True)
    return annotation


def _concatenate_constraints(*parts: ConstraintColumns) -> FittedConstraints:
    return FittedConstraints.concatenate(parts)


def _build_shard(
    targets: Targets | None,
    row_weights: Float64Array | None,
    constraints: FittedConstraints | None,
    *matrices: Matrix,
    params: _IndexParams,
    row_start: int,
) -> LazyState:
    # A shard whose weights are all 0 is never searched. It is indexed unweighted, to validate and store its rows.
    index_weights = row_weights if row_weights is not None and row_weights.any() else None
    with add_error_location(f"the shard that starts at training row {row_start}"):
        state = build_state(
            params.encoder,
            stack_matrices(matrices),
            params.metric,
            targets,
            index_weights,
            params.algorithm,
            params.n_jobs,
            params.expected_k,
            constraints=constraints,
        )
    return LazyState(replace(state, row_weights=row_weights))


def _summarize_shard(shard: LazyState) -> tuple[int, str]:
    """Return the number of rows with nonzero weight, and the algorithm that the planner chose."""
    state = shard.get_state()
    eligible_count = state.index.row_count if state.row_weights is None else int(np.count_nonzero(state.row_weights))
    return eligible_count, state.index.algorithm
