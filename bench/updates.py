"""A growing or sliding data set, against a pykdtree that is rebuilt for each batch: python -m bench.updates"""

import time
from functools import partial
from typing import NamedTuple

import numpy as np
from pykdtree.kdtree import KDTree

from knn_fast import NearestNeighbors

from .formatting import format_ratio, format_seconds, format_table
from .timing import time_interleaved, wait_for_idle_threads

K = 10
INITIAL_ROW_COUNT = 300_000
BATCH_ROW_COUNT = 1000
BATCH_COUNT = 100  # enough for a merge of all rows, which is part of the amortized cost
BASELINE_STRIDE = 20  # a rebuild costs the same whatever came before it, so only some batches are timed
TURN_COUNT = 2
CHECKED_QUERY_COUNT = 16


class Workload(NamedTuple):
    column_count: int
    query_count: int
    removes_oldest: bool = False

    def describe(self):
        change = "added and removed" if self.removes_oldest else "added"
        return f"{BATCH_ROW_COUNT:,} rows {change}, {self.column_count} columns, {self.query_count:,} queries"

    def get_live_rows(self, batch_index):
        changed_count = (batch_index + 1) * BATCH_ROW_COUNT
        return slice(changed_count if self.removes_oldest else 0, INITIAL_ROW_COUNT + changed_count)


WORKLOADS = [Workload(3, 100), Workload(3, 1000), Workload(8, 100), Workload(8, 1000), Workload(3, 1000, True)]


def check_result(result, X, queries, live_rows):
    for query_index in range(CHECKED_QUERY_COUNT):
        distances = np.linalg.norm(X[live_rows] - queries[query_index], axis=1)
        nearest = np.flatnonzero(distances <= np.partition(distances, K - 1)[K - 1])
        nearest = nearest[distances[nearest].argsort()]
        np.testing.assert_array_equal(result[1][query_index], nearest + live_rows.start)
        np.testing.assert_allclose(result[0][query_index], distances[nearest], rtol=1e-12)


def time_updates(workload, X, queries):
    """Return the mean seconds of one update and its queries."""
    model = NearestNeighbors(n_neighbors=K).fit(X[:INITIAL_ROW_COUNT])
    wait_for_idle_threads()
    start = time.perf_counter()
    for batch_index in range(BATCH_COUNT):
        live_rows = workload.get_live_rows(batch_index)
        model.add_rows(X[live_rows.stop - BATCH_ROW_COUNT : live_rows.stop])
        if workload.removes_oldest:
            model.remove_rows(np.arange(live_rows.start - BATCH_ROW_COUNT, live_rows.start))
        result = model.kneighbors(queries[batch_index])
    seconds = time.perf_counter() - start
    check_result(result, X, queries[-1], live_rows)
    return seconds / BATCH_COUNT


def time_rebuilds(workload, X, queries):
    batch_indices = range(BASELINE_STRIDE // 2, BATCH_COUNT, BASELINE_STRIDE)
    start = time.perf_counter()
    for batch_index in batch_indices:
        KDTree(X[workload.get_live_rows(batch_index)]).query(queries[batch_index], K)
    return (time.perf_counter() - start) / len(batch_indices)


def measure_workload(workload, rng):
    X = rng.random((INITIAL_ROW_COUNT + BATCH_COUNT * BATCH_ROW_COUNT, workload.column_count))
    queries = rng.random((BATCH_COUNT, workload.query_count, workload.column_count))
    timers = {
        "knn_fast": partial(time_updates, workload, X, queries),
        "pykdtree": partial(time_rebuilds, workload, X, queries),
    }
    seconds = time_interleaved(timers, TURN_COUNT)
    times = {name: format_seconds(value) for name, value in seconds.items()}
    return {
        "each batch": workload.describe(),
        **times,
        "ratio": format_ratio(seconds["pykdtree"] / seconds["knn_fast"]),
    }


if __name__ == "__main__":
    generator = np.random.default_rng(17)
    print(format_table([measure_workload(workload, generator) for workload in WORKLOADS]))
