"""Task graph helpers: from Dask collections to one task for each partition of the rows, and back."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from distributed import Client, Future, get_client

from knn_fast._search import compute_offsets
from knn_fast._typing import Array

type Arrays = Array | Sequence[Array]
"""The result of a query method: an array, or a tuple or list of arrays with the same number of rows."""


@dataclass(frozen=True, slots=True)
class Partitions:
    tasks: list[Delayed]
    row_counts: Sequence[float]
    """NaN where Dask does not know the count."""


def create_task(
    function: Callable[..., object], *inputs: Delayed | Future | None, task_key: str | None = None, **constants: object
) -> Delayed:
    """Return a task that calls `function` on the results of `inputs`. Dask neither hashes nor traverses `constants`.

    Never pass tasks in a list: Dask would copy their graphs, and drop its references to persisted results.
    """
    return dask.delayed(partial(function, **constants), pure=False)(*inputs, dask_key_name=task_key)


def create_constant_task(value: object) -> Delayed:
    return create_task(_identity, value=value)


def _identity[T](value: T) -> T:
    return value


def persist_tasks(tasks: Sequence[Delayed]) -> list[Delayed]:
    """Keep the results on the workers. Unlike scattered data, they are recomputed if a worker dies."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # the warning recommends scattering
        return list(dask.persist(*tasks))


def get_current_client() -> Client | None:
    """Return the current client, or None under Dask's local schedulers."""
    try:
        return get_client()
    except ValueError:
        return None


def count_rows(table: Any) -> int:
    return int(table.shape[0]) if hasattr(table, "shape") else len(table)


def repartition_arrays(
    tasks: Sequence[Delayed], row_counts: Sequence[int], new_row_counts: Sequence[int]
) -> list[Delayed]:
    """Repartition the arrays of `tasks` from `row_counts` to `new_row_counts`. No new count may be 0."""
    nonempty_indices = np.flatnonzero(row_counts)
    offsets = compute_offsets(np.take(row_counts, nonempty_indices))
    new_tasks = []
    for row_start, row_stop in pairwise(compute_offsets(np.array(new_row_counts))):
        slice_tasks = []
        for i in range(offsets.searchsorted(row_start, "right") - 1, offsets.searchsorted(row_stop)):
            selection = slice(max(row_start - offsets[i], 0), row_stop - offsets[i])
            slice_tasks.append(create_task(itemgetter(selection), tasks[int(nonempty_indices[i])]))
        new_tasks.append(create_task(_concatenate_arrays, *slice_tasks))
    return new_tasks


def _concatenate_arrays(*arrays: Array) -> Array:
    return np.concatenate(arrays)


def to_dask_arrays(results: Partitions, meta: Arrays) -> Any:
    """Concatenate results that each have the structure and dtypes of `meta` into that structure of Dask arrays."""
    if isinstance(meta, np.ndarray):
        chunks = [
            da.from_delayed(task, (row_count, *meta.shape[1:]), meta=meta)
            for task, row_count in zip(results.tasks, results.row_counts, strict=True)
        ]
        return da.concatenate(chunks)
    arrays = []
    for index, item_meta in enumerate(meta):
        item_tasks = [create_task(itemgetter(index), task) for task in results.tasks]
        arrays.append(to_dask_arrays(replace(results, tasks=item_tasks), item_meta))
    return tuple(arrays) if isinstance(meta, tuple) else arrays


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Prefix a ValueError with the partition or shard that raised it, to which its row indices are relative."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {location}: {error}") from error
