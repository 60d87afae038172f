"""Dask's overhead over the in-memory estimator, and an extrapolation of measured rates to a billion rows.

``python -m bench.dask_rates [overhead] [billion]`` prints the tables of docs/scaling-out.md.
"""

import math
import sys
import warnings

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, wait

import knn_fast
import knn_fast.dask
from knn_fast._utils.threads import get_thread_count

from .formatting import format_seconds, format_table
from .timing import time_call

K, PARTITIONS = 10, 16
BILLION, MILLION = 10**9, 10**6


def make_uniform(rng, row_count):
    return rng.random((row_count, 3))


def make_gaussian(rng, row_count):
    return rng.standard_normal((row_count, 32), np.float32)


def make_mixed_table(rng, row_count):
    text = {name: pd.array(list("abcdef"), "string").take(rng.integers(0, 6, row_count)) for name in ("kind", "region")}
    return pd.DataFrame(rng.random((row_count, 4)), columns=list("wxyz")).assign(**text)


OVERHEAD_CASES = {
    "uniform 10k x 3, 1k queries": (make_uniform, 10_000, 1000),
    "uniform 4M x 3, 2M queries": (make_uniform, 4 * MILLION, 2 * MILLION),
    "gaussian 400k x 32 float32, 16k queries": (make_gaussian, 400_000, 16_000),
    "table of 4 numbers and 2 texts, 1M rows, 200k queries": (make_mixed_table, MILLION, 200_000),
}
BILLION_ROW_CASES = {
    "uniform, 3 columns": (make_uniform, MILLION),
    "gaussian, 32 float32 columns": (make_gaussian, 2048),
}


def persist_on_workers(data, partitions):
    if isinstance(data, np.ndarray):
        collection = da.from_array(data, (-(-len(data) // partitions), *data.shape[1:]))
    else:
        collection = dd.from_pandas(data, partitions)
    wait(collection := collection.persist())
    return collection


def fit_and_predict(module, X, y, queries, n_jobs=None):
    """The seconds of the fit, of the first prediction and of a later one, and the labels."""
    fit, model = time_call(lambda: module.KNeighborsClassifier(K, n_jobs=n_jobs).fit(X, y))
    first, labels = time_call(lambda: np.asarray(model.predict(queries)))
    later = min(time_call(lambda: np.asarray(model.predict(queries)))[0] for _ in range(5 if first < 0.3 else 1))
    return fit, first, later, labels


def measure_overhead(worker_count, cases=OVERHEAD_CASES):
    for name, (make_rows, row_count, query_count) in cases.items():
        rng = np.random.default_rng(0)
        X, y, queries = make_rows(rng, row_count), rng.integers(0, 10, row_count), make_rows(rng, query_count)
        is_small = row_count < 100_000
        lazy_X, lazy_y, lazy_queries = (
            persist_on_workers(data, worker_count if is_small else PARTITIONS) for data in (X, y, queries)
        )
        runs = {
            # A LocalCluster sets OMP_NUM_THREADS=1 in this process too.
            "in memory": fit_and_predict(knn_fast, X, y, queries, n_jobs=worker_count),
            "replicas": fit_and_predict(knn_fast.dask, X, y, lazy_queries),
            "shards": fit_and_predict(knn_fast.dask, lazy_X, lazy_y, lazy_queries),
        }
        for mode, (*seconds, labels) in runs.items():
            assert np.array_equal(labels, runs["in memory"][-1])
            times = dict(zip(["fit", "first predict", "next predict"], map(format_seconds, seconds), strict=True))
            yield {"data": name if mode == "in memory" else "", "mode": mode} | times


def estimate_billion_rows(worker_count):
    """Time two full shards for each worker, through the cluster, and extrapolate."""
    for name, (make_rows, query_count) in BILLION_ROW_CASES.items():
        rng, shard_count = np.random.default_rng(0), 2 * worker_count
        row = make_rows(rng, 1)
        shard_rows = dask.utils.parse_bytes(dask.config.get("array.chunk-size")) // row.nbytes
        blocks = [
            dask.delayed(make_rows)(np.random.default_rng(seed), shard_rows) for seed in range(1, shard_count + 1)
        ]
        X = da.concatenate([da.from_delayed(block, (shard_rows, row.size), row.dtype) for block in blocks]).persist()
        y = da.random.default_rng(0).integers(0, 10, len(X), chunks=shard_rows).persist()
        wait([X, y])
        fit, _, query, _ = fit_and_predict(
            knn_fast.dask, X, y, persist_on_workers(make_rows(rng, query_count), 2 * worker_count)
        )
        per_row, per_shard_query = fit * worker_count / len(X), query * worker_count / (query_count * shard_count)
        total_shard_count = math.ceil(BILLION / shard_rows)
        yield {
            "data": name,
            "rows a shard": f"{shard_rows:,}",
            "fit, a row": f"{per_row * 1e9:,.0f} ns",
            "a query in a shard": f"{per_shard_query * 1e6:,.1f} µs",
            "shards": f"{total_shard_count:,}",
            "fit": f"{per_row * BILLION / 60:,.0f} core-minutes",
            "a million queries": f"{per_shard_query * total_shard_count * MILLION / 60:,.0f} core-minutes",
        }


def main():
    warnings.filterwarnings("ignore", "Sending large graph")
    worker_count = get_thread_count(None)
    knn_fast.show_config()
    print(f"Dask {dask.__version__}, {worker_count} worker processes of one thread, k={K}")
    cluster = LocalCluster(n_workers=worker_count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster):
        list(measure_overhead(worker_count, {"warming up": (make_mixed_table, 1000, 1000)}))
        for name, measure in {"overhead": measure_overhead, "billion": estimate_billion_rows}.items():
            if name in sys.argv or len(sys.argv) == 1:
                print("\n" + format_table(list(measure(worker_count))))


if __name__ == "__main__":
    main()
