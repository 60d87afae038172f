"""Time inner-product search against cosine and faiss, and float16 against float32: python -m bench.embeddings"""

from functools import partial
from time import perf_counter

import numpy as np

from knn_fast import NearestNeighbors

from .baselines import import_faiss
from .formatting import format_ratio, format_seconds, format_table
from .timing import time_interleaved, wait_for_idle_threads

ROW_COUNT, QUERY_COUNT, COLUMN_COUNT, K = 40_000, 1000, 384, 10
NORM_SPREADS = (0, 0.1, 0.5)  # the standard deviation of the logarithm of a row's norm


def make_embeddings(norm_spread):
    """Return training rows and queries with a decaying spectrum and a common mean. float16 holds them exactly."""
    rng = np.random.default_rng(0)
    spectrum = np.arange(1, COLUMN_COUNT + 1, dtype=np.float32) ** -0.3
    rows = (rng.standard_normal((ROW_COUNT + QUERY_COUNT, COLUMN_COUNT), np.float32) + 0.3) * spectrum
    rows *= rng.lognormal(0, norm_spread, (len(rows), 1)) / np.linalg.norm(rows, axis=1, keepdims=True)
    rows = rows.astype(np.float16).astype(np.float32)
    return rows[:ROW_COUNT], rows[ROW_COUNT:]


def search_knn_fast(metric, X, Q):
    return NearestNeighbors(n_neighbors=K, metric=metric).fit(X).kneighbors(Q)[0]


def search_faiss(X, Q):
    index = import_faiss().IndexFlatIP(X.shape[1])
    index.add(X)
    return -index.search(Q, K)[0]


def time_search(search):
    start = perf_counter()
    search()
    seconds = perf_counter() - start
    wait_for_idle_threads()
    return seconds


def measure_spread(norm_spread):
    X, Q = make_embeddings(norm_spread)
    searches = {
        "inner product": partial(search_knn_fast, "inner_product", X, Q),
        "in float16": partial(search_knn_fast, "inner_product", X.astype(np.float16), Q.astype(np.float16)),
        "cosine": partial(search_knn_fast, "cosine", X, Q),
        "faiss": partial(search_faiss, X, Q),
    }
    distances = searches["inner product"]()
    np.testing.assert_array_equal(searches["in float16"](), distances)
    np.testing.assert_allclose(searches["faiss"](), distances, rtol=1e-4)
    seconds = time_interleaved({name: partial(time_search, search) for name, search in searches.items()}, turn_count=3)
    row = {"norm spread": str(norm_spread)} | {name: format_seconds(seconds[name]) for name in searches}
    return row | {"ratio to faiss": format_ratio(seconds["faiss"] / seconds["inner product"], 1)}


if __name__ == "__main__":
    print(format_table([measure_spread(norm_spread) for norm_spread in NORM_SPREADS]))
