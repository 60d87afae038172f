"""From the caller's Dask collections to one task for each partition of the rows, with the rows of all inputs aligned.

`X`, `y` and `sample_weight` are matched by position. Dask optimizes each collection separately, so it would compute a
common source once for each of them, and a source need not yield its rows in the same order twice.
"""

from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.base import collections_to_expr
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from knn_fast._preprocessing import convert_to_array
from knn_fast._typing import Array
from knn_fast.dask._graph import Partitions, count_rows, create_constant_task, persist_tasks

# The keys of the tasks that append one input partition to the files of a disk shuffle are (name, partition index).
_DISK_SHUFFLE_WRITE_PREFIX = "shuffle-partition-"


def split_into_partitions(data: object) -> Partitions:
    """Return a task for each row partition of a Dask array or data frame. Data in memory is one partition."""
    (partitions,) = split_together(data)
    return (
        partitions
        if isinstance(partitions, Partitions)
        else Partitions([create_constant_task(data)], [count_rows(data)])
    )


def split_together(*inputs: Any) -> list[Any]:
    """Replace each Dask collection with its `Partitions`, which share tasks. Other inputs are returned unchanged.

    The caller must compute or persist the tasks of all inputs in one call.
    """
    collections = {i: data for i, data in enumerate(inputs) if dask.is_dask_collection(data)}
    arrays = {i: data for i, data in collections.items() if isinstance(data, da.Array)}
    frames = {i: data for i, data in collections.items() if i not in arrays}
    outputs = list(inputs)
    for i, array in arrays.items():
        row_blocks = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
        # Optimizing one of several arrays would fuse a private copy of their common source into its tasks.
        tasks = list(row_blocks.to_delayed(optimize_graph=len(collections) == 1).flat)
        outputs[i] = Partitions(_order_disk_shuffles(tasks), row_blocks.chunks[0])
    for i, frame in zip(frames, _optimize_frames(list(frames.values())), strict=True):
        tasks = frame.to_delayed(optimize_graph=False)
        outputs[i] = Partitions(_order_disk_shuffles(tasks), [np.nan] * len(tasks))
    return outputs


def persist_together(*inputs: object) -> list[Any]:
    """Return `split_together(*inputs)`, with all partitions computed in one pass and kept on the workers."""
    outputs = split_together(*inputs)
    lazy_outputs = [output for output in outputs if isinstance(output, Partitions)]
    persisted = iter(persist_tasks([task for output in lazy_outputs for task in output.tasks]))
    for output in lazy_outputs:
        output.tasks[:] = [next(persisted) for _ in output.tasks]
    return outputs


def compute_together(**inputs: object) -> dict[str, Any]:
    """Compute all `Partitions` in one pass, each as one array. Other inputs are returned unchanged."""
    lazy_inputs = {name: data for name, data in inputs.items() if isinstance(data, Partitions)}
    results = iter(dask.compute(*(task for data in lazy_inputs.values() for task in data.tasks)))
    for name, data in lazy_inputs.items():
        inputs[name] = _concatenate_partitions([next(results) for _ in data.tasks], name)
    return inputs


def _concatenate_partitions(partitions: list[object], input_name: str) -> Array:
    arrays = [convert_to_array(partition, input_name) for partition in partitions]
    return np.concatenate([array for array in arrays if len(array)] or arrays)  # an empty one may have any dtype


def _optimize_frames(frames: list[Any]) -> list[Any]:
    """Optimize the frames as one expression, so that the subexpressions which they share stay shared."""
    if not frames:
        return []
    for frame in frames:
        if not hasattr(frame, "map_partitions") or not hasattr(frame, "index"):
            raise TypeError(f"Expected a Dask array or data frame, not a {type(frame).__name__}.")
    # Tuning would merge partitions, but results must keep the partitioning of the caller's frame.
    with dask.config.set({"optimization.tune.active": False}):
        expressions = collections_to_expr(frames).optimize().operands
    return [type(frame)(expression) for frame, expression in zip(frames, expressions, strict=True)]


def _order_disk_shuffles(tasks: list[Delayed]) -> list[Delayed]:
    """Make every disk shuffle in the graph of `tasks` write its input partitions in order.

    Without a client, `merge`, `shuffle` and `sort_values` append partitions to files in whichever order they finish.
    Sharing tasks is not enough to prevent that: Dask gives two column selections of one frame a shuffle each, for
    example after `to_dask_array`. The other shuffle methods keep the order of the input partitions.
    """
    write_keys = [
        key for key in tasks[0].dask if isinstance(key, tuple) and key[0].startswith(_DISK_SHUFFLE_WRITE_PREFIX)
    ]
    if not write_keys:
        return tasks
    graph = dict(tasks[0].dask)
    for name, partition_index in write_keys:
        if partition_index > 0:
            graph[name, partition_index] = (_return_first, graph[name, partition_index], (name, partition_index - 1))
    layer_name = f"ordered-{write_keys[0][0]}"
    layers = HighLevelGraph.from_collections(layer_name, graph)
    return [Delayed(task.key, layers, layer=layer_name) for task in tasks]


def _return_first[T](result: T, dependency: object) -> T:
    return result
