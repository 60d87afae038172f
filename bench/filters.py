"""Filtered search against a search of the qualifying rows alone: python -m bench.filters [row_mask] [require_equal]"""

import sys
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from knn_fast import NearestNeighbors

from .baselines import import_faiss
from .formatting import format_ratio, format_seconds, format_table
from .timing import time_interleaved, time_turn

K = 10
TURN_COUNT = 2
CHECKED_QUERY_COUNT = 16
ALLOWED_FRACTIONS = [0.02, 0.1, 0.5, 0.9]
MASK_SHAPES = [(100_000, 32, 1000), (60_000, 256, 300), (200_000, 128, 16)]  # rows, columns and queries
GROUP_SHAPES = [(300_000, 3, 100_000, 300), (100_000, 2, 100_000, 500), (150_000, 8, 30_000, 200)]  # and groups


def check_result(result, X, queries, get_qualifying_rows):
    for query_index in range(CHECKED_QUERY_COUNT):
        row_ids = np.flatnonzero(get_qualifying_rows(query_index))
        distances = np.linalg.norm(X[row_ids].astype(np.float64) - queries[query_index], axis=1)
        nearest = np.argsort(distances, kind="stable")[:K]
        np.testing.assert_array_equal(result[1][query_index], row_ids[nearest])
        np.testing.assert_allclose(result[0][query_index], distances[nearest], rtol=1e-12)


def compare_runs(workload, runs):
    """`runs` has the keys "knn_fast", "baseline" and "unfiltered"."""
    seconds = time_interleaved({name: partial(time_turn, run) for name, run in runs.items()}, TURN_COUNT)
    times = {name: format_seconds(value) for name, value in seconds.items()}
    return {"workload": workload, **times, "ratio": format_ratio(seconds["baseline"] / seconds["knn_fast"])}


def search_subset_with_faiss(X, queries, row_mask):
    row_ids = np.flatnonzero(row_mask)
    distances, indices = import_faiss().knn(queries, X.take(row_ids, axis=0), K)
    return distances, row_ids[indices]


def measure_row_masks(rng):
    """The model is fitted, and each call has a new mask. Selecting the rows is timed on both sides."""
    for row_count, column_count, query_count in MASK_SHAPES:
        X, queries = (rng.standard_normal((count, column_count), np.float32) for count in (row_count, query_count))
        model = NearestNeighbors(n_neighbors=K).fit(X)
        for fraction in ALLOWED_FRACTIONS:
            row_mask = rng.random(row_count) < fraction
            runs = {
                "knn_fast": partial(model.kneighbors, queries, row_mask=row_mask),
                "baseline": partial(search_subset_with_faiss, X, queries, row_mask),
                "unfiltered": partial(model.kneighbors, queries),
            }
            check_result(runs["knn_fast"](), X, queries, lambda _, row_mask=row_mask: row_mask)
            yield compare_runs(f"row_mask {fraction:.0%} of {X.shape}, {query_count:,} queries", runs)


def search_groups_with_scipy(table, query_table):
    distances, row_ids = np.empty((len(query_table), K)), np.empty((len(query_table), K), np.int64)
    partitions = []
    for rows in (table, query_table):
        groups = rows[:, -1].astype(np.int16)
        partitions.append(np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1]))
    for group_row_ids, query_indices in zip(*partitions, strict=True):
        tree = KDTree(table[group_row_ids, :-1], balanced_tree=False, compact_nodes=False)
        distances[query_indices], indices = tree.query(query_table[query_indices, :-1], K, workers=-1)
        row_ids[query_indices] = group_row_ids[indices]
    return distances, row_ids


def fit_and_search(table, query_table, **params):
    return NearestNeighbors(n_neighbors=K, **params).fit(table).kneighbors(query_table)


def measure_groups(rng):
    """The time is fit + query. The last column is the group."""
    for row_count, column_count, query_count, group_count in GROUP_SHAPES:
        X, queries = rng.random((row_count, column_count)), rng.random((query_count, column_count))
        groups, query_groups = rng.integers(group_count, size=row_count), rng.integers(group_count, size=query_count)
        tables = np.column_stack([X, groups]), np.column_stack([queries, query_groups])
        runs = {
            "knn_fast": partial(fit_and_search, *tables, require_equal=-1),
            "baseline": partial(search_groups_with_scipy, *tables),
            "unfiltered": partial(fit_and_search, X, queries),
        }
        qualifies = query_groups[:CHECKED_QUERY_COUNT, None] == groups
        check_result(runs["knn_fast"](), X, queries, qualifies.__getitem__)
        yield compare_runs(f"require_equal, {group_count} groups of {X.shape}, {query_count:,} queries", runs)


SUITES = {"row_mask": measure_row_masks, "require_equal": measure_groups}

if __name__ == "__main__":
    generator = np.random.default_rng(17)
    print(format_table([row for name in sys.argv[1:] or SUITES for row in SUITES[name](generator)]))
