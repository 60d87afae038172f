"""Calls that fixed costs dominate: python -m bench.small_jobs [few_queries] [tiny] [fitted] [load]"""

import pickle
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree

import knn_fast

from .baselines import import_faiss
from .formatting import format_ratio, format_seconds, format_table
from .timing import time_interleaved, time_turn

K = 10
TURN_COUNT = 2
CHECKED_QUERY_COUNT = 2
# Rows, columns and queries.
FEW_QUERY_SHAPES = [(40_000, 768, 10), (50_000, 300, 60), (200_000, 96, 25), (1_000_000, 20, 40)]
TINY_SHAPES = [(150, 4, 10), (150, 4, 150), (600, 2, 100), (500, 24, 30)]
FITTED_SHAPES = [(row_count, 384, query_count) for row_count in (10_000, 60_000) for query_count in (1, 16)]
LOAD_SHAPES = [(500_000, 3, 1), (50_000, 384, 1)]


def draw_rows(rng, shape, dtype=np.float32):
    row_count, column_count, query_count = shape
    return rng.random((row_count, column_count), dtype), rng.random((query_count, column_count), dtype)


def compare_runs(name, X, queries, run, baselines):
    """`run` returns distances and row ids, in the order of Euclidean distance."""
    for query, row_ids in zip(queries[:CHECKED_QUERY_COUNT], run()[1], strict=False):
        distances = np.linalg.norm(X - query.astype(np.float64), axis=1)
        np.testing.assert_array_equal(row_ids, np.argsort(distances, kind="stable")[:K])
    timers = {label: partial(time_turn, function) for label, function in {"knn_fast": run, **baselines}.items()}
    seconds = time_interleaved(timers, TURN_COUNT)
    fastest = min(baselines, key=seconds.get)
    return {
        "workload": f"{name}, {X.shape}, {len(queries)} queries",
        "knn_fast": format_seconds(seconds["knn_fast"]),
        "baseline": f"{fastest}, {format_seconds(seconds[fastest])}",
        "ratio": format_ratio(seconds[fastest] / seconds["knn_fast"]),
    }


def search_with_pykdtree(X, queries):
    return KDTree(X, 32).query(queries, K, sqr_dists=True)


def measure_single_searches(shapes, rng):
    for shape in shapes:
        X, queries = draw_rows(rng, shape)
        baselines = {"faiss": partial(import_faiss().knn, queries, X, K)}
        if shape in TINY_SHAPES:
            baselines["pykdtree"] = partial(search_with_pykdtree, X, queries)
        yield compare_runs("find_neighbors", X, queries, partial(knn_fast.find_neighbors, X, queries, K), baselines)


def search_with_numpy(X, queries):
    return np.argpartition(queries @ X.T, -K, axis=1)[:, -K:]


def measure_fitted_models(rng):
    """The rows are unit vectors with a decaying spectrum."""
    for shape in FITTED_SHAPES:
        spectrum = np.arange(1, shape[1] + 1, dtype=np.float32) ** -0.3
        X, queries = ((rows - 0.5) * spectrum for rows in draw_rows(rng, shape))
        X /= np.linalg.norm(X, axis=1, keepdims=True)
        model = knn_fast.NearestNeighbors(n_neighbors=K, metric="cosine").fit(X)
        baselines = {
            "faiss": partial(import_faiss().knn, queries, X, K, import_faiss().METRIC_INNER_PRODUCT),
            "NumPy": partial(search_with_numpy, X, queries),
        }
        yield compare_runs("fitted model", X, queries, partial(model.kneighbors, queries), baselines)


def load_and_search(path, queries):
    return knn_fast.load(path).kneighbors(queries)


def load_and_search_scipy(path, queries):
    with open(path, "rb") as file:
        return pickle.load(file).query(queries, K)


def load_and_search_faiss(path, queries):
    return import_faiss().read_index(str(path)).search(queries, K)


def measure_loads(rng):
    """The time is from a file in the page cache to the first result."""
    for shape in LOAD_SHAPES:
        is_tree = shape[1] < 10
        X, queries = draw_rows(rng, shape, np.float64 if is_tree else np.float32)
        with TemporaryDirectory() as directory:
            path, baseline_path = Path(directory, "model.knn"), Path(directory, "baseline")
            knn_fast.NearestNeighbors(n_neighbors=K).fit(X).save(path)
            if is_tree:
                baseline_path.write_bytes(pickle.dumps(cKDTree(X)))
                baselines = {"SciPy": partial(load_and_search_scipy, baseline_path, queries)}
            else:
                index = import_faiss().IndexFlatL2(shape[1])
                index.add(X)
                import_faiss().write_index(index, str(baseline_path))
                baselines = {"faiss": partial(load_and_search_faiss, baseline_path, queries)}
            yield compare_runs("load", X, queries, partial(load_and_search, path, queries), baselines)


SUITES = {
    "few_queries": partial(measure_single_searches, FEW_QUERY_SHAPES),
    "tiny": partial(measure_single_searches, TINY_SHAPES),
    "fitted": measure_fitted_models,
    "load": measure_loads,
}

if __name__ == "__main__":
    generator = np.random.default_rng(19)
    print(format_table([row for name in sys.argv[1:] or SUITES for row in SUITES[name](generator)]))
