"""Time knn_fast.spatial.KDTree against SciPy's, build included: python -m bench.spatial [--seed N] [PATTERN]

Both run the same call. SciPy gets all workers where a method takes them, and the faster of its two ways to build.
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.spatial

import knn_fast.spatial

from .formatting import format_ratio, format_seconds, format_table
from .synthetic import make_clustered, make_gaussian, make_uniform
from .timing import time_interleaved, time_turn

TREE_CLASSES = {
    "knn_fast": knn_fast.spatial.cKDTree,
    "SciPy": scipy.spatial.cKDTree,
    "SciPy, unbalanced": partial(scipy.spatial.cKDTree, balanced_tree=False, compact_nodes=False),
}


class Workload(NamedTuple):
    generator: Callable
    shape: tuple[int, int]
    boxsize: float | None
    neighbor_count: int
    """The radius is the median distance to the neighbor of this rank. It is 0 if the call takes no radius."""
    call: Callable
    """Takes the tree, the queries and the radius."""
    target_ratio: float


def query_nearest(k, tree, queries, radius):
    return tree.query(queries, k, workers=-1)


def query_bounded(k, tree, queries, radius):
    return tree.query(queries, k, distance_upper_bound=radius, workers=-1)


def query_pairs(tree, queries, radius):
    return tree.query_pairs(radius, output_type="ndarray")


def count_per_query(tree, queries, radius):
    return tree.query_ball_point(queries, radius, workers=-1, return_length=True)


def count_pairs(bin_count, tree, queries, radius):
    edges = np.linspace(0, radius, bin_count + 1)[1:]
    return tree.count_neighbors(tree, edges, cumulative=bin_count == 1)


WORKLOADS = {
    "periodic, k=8": Workload(make_uniform, (200_000, 3), 1, 0, partial(query_nearest, 8), 4),
    "periodic, k=1": Workload(make_uniform, (300_000, 2), 1, 0, partial(query_nearest, 1), 4),
    "bounded, k=1": Workload(make_clustered, (300_000, 3), None, 1, partial(query_bounded, 1), 4),
    "bounded, k=16": Workload(make_gaussian, (200_000, 3), None, 8, partial(query_bounded, 16), 4),
    "pairs": Workload(make_uniform, (200_000, 2), None, 10, query_pairs, 2),
    "pairs, periodic": Workload(make_uniform, (100_000, 3), 1, 50, query_pairs, 2),
    "counts for each query": Workload(make_uniform, (150_000, 3), None, 30, count_per_query, 4),
    "counts, one radius": Workload(make_gaussian, (60_000, 3), None, 50, partial(count_pairs, 1), 4),
    "counts, 20 bins, periodic": Workload(make_uniform, (30_000, 3), 1, 200, partial(count_pairs, 20), 4),
    "counts, large radius": Workload(make_uniform, (20_000, 2), None, 2000, partial(count_pairs, 1), 4),
}


def validate_result(workload: Workload, actual, expected) -> None:
    if isinstance(expected, tuple):
        np.testing.assert_allclose(actual[0], expected[0], atol=1e-14)
        actual, expected = actual[1], expected[1]
    elif workload.call is query_pairs:
        expected = expected[np.argsort(expected[:, 0] * workload.shape[0] + expected[:, 1])]
    np.testing.assert_array_equal(actual, expected)


def measure_workload(name: str, seed: int) -> dict[str, str]:
    workload = WORKLOADS[name]
    row_count, column_count = workload.shape
    data, queries = np.split(workload.generator(np.random.default_rng(seed), 2 * row_count, column_count), 2)
    tree = knn_fast.spatial.KDTree(data, boxsize=workload.boxsize)
    radius = float(np.median(tree.query(queries[:200], [max(workload.neighbor_count, 1)])[0]))

    def build_and_call(tree_class):
        return workload.call(tree_class(data, boxsize=workload.boxsize), queries, radius)

    runs = {label: partial(build_and_call, tree_class) for label, tree_class in TREE_CLASSES.items()}
    validate_result(workload, runs["knn_fast"](), runs["SciPy"]())
    seconds = time_interleaved({label: partial(time_turn, run) for label, run in runs.items()}, turn_count=2)
    own_seconds = seconds.pop("knn_fast")
    scipy_seconds = min(seconds.values())
    return {
        "workload": name,
        "points": f"{row_count:,} x {column_count}",
        "neighbors in radius": f"{workload.neighbor_count:,}" if workload.neighbor_count else "",
        "knn_fast": format_seconds(own_seconds),
        "SciPy": format_seconds(scipy_seconds),
        "ratio": format_ratio(scipy_seconds / own_seconds),
        "target": format_ratio(workload.target_ratio, 0),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over workload names")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    names = [name for name in WORKLOADS if re.search(arguments.pattern, name)]
    print(format_table([measure_workload(name, arguments.seed) for name in names]))
