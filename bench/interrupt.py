"""The latency of Ctrl-C in a long fit or query: python -m bench.interrupt CASE"""

import json
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from knn_fast import NearestNeighbors

TIMER_INTERVAL_SECONDS = 0.005
MAX_RUN_SECONDS = 1.0

rng = np.random.default_rng(0)


def make_uniform(row_count: int, column_count: int) -> np.ndarray:
    return rng.random((row_count, column_count), np.float32)


def make_low_rank(row_count: int, column_count: int) -> np.ndarray:
    return np.asarray(make_uniform(row_count, 6) @ make_uniform(6, column_count))


def make_sparse(row_count: int, term_count: int) -> Any:
    columns = rng.integers(1000, size=(row_count, term_count), dtype=np.int32) + 1000 * np.arange(
        term_count, dtype=np.int32
    )
    return scipy.sparse.csr_array(
        (make_uniform(row_count, term_count).ravel(), columns.ravel(), np.arange(row_count + 1) * term_count)
    )


CASES: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {
    "tree": (lambda: make_uniform(10_000_000, 3), {}),
    "kd-tree-that-cannot-prune": (lambda: make_uniform(2_000_000, 16), {"algorithm": "kd_tree"}),
    "ball-tree-that-cannot-prune": (lambda: make_uniform(3_000_000, 12), {"algorithm": "ball_tree"}),
    "scan": (lambda: make_uniform(500_000, 256), {"algorithm": "brute"}),
    "inverted-lists": (lambda: make_uniform(1_000_000, 64), {"algorithm": "ball_tree"}),
    "projection": (lambda: make_low_rank(500_000, 256), {}),
    "duplicates": (lambda: rng.integers(100, size=(10_000_000, 3)), {}),
    "large-k": (lambda: make_uniform(2_000_000, 3), {"n_neighbors": 2_000_000}),
    "mahalanobis": (lambda: make_uniform(30_000, 400), {"metric": "mahalanobis", "metric_params": {"VI": np.eye(400)}}),
    "minkowski": (lambda: make_uniform(200_000, 64), {"p": 2.5}),
    "sparse": (lambda: make_sparse(500_000, 50), {"metric": "cosine"}),
    "scipy": (lambda: make_uniform(100_000, 300), {"metric": "jensenshannon"}),
    "precomputed": (lambda: make_uniform(12_000, 12_000), {"metric": "precomputed"}),
    "callable": (lambda: make_uniform(1_000_000, 3), {"metric": lambda a, b: abs(a[0] - b[0])}),
}


def measure_latency(call: Callable[[], object]) -> float:
    """The longest wait for a signal handler during `call`, or for the end of `call` once a handler has raised."""
    handler_times = [time.perf_counter()]

    def handle_signal(*_: object) -> None:
        handler_times.append(time.perf_counter())
        if handler_times[-1] - handler_times[0] > MAX_RUN_SECONDS:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handle_signal)
    try:
        signal.setitimer(signal.ITIMER_REAL, TIMER_INTERVAL_SECONDS, TIMER_INTERVAL_SECONDS)
        call()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
    return float(np.diff([*handler_times, time.perf_counter()]).max())


def measure_latencies(name: str) -> dict[str, float]:
    make_rows, params = CASES[name]
    X, model = make_rows(), NearestNeighbors(**params)
    fit = measure_latency(lambda: model.fit(X))
    if not hasattr(model, "n_samples_fit_"):
        model.fit(X)
    queries = X[: 20_000_000 // params.get("n_neighbors", 5)]
    return {"fit": fit, "query": measure_latency(lambda: model.kneighbors(queries))}


if __name__ == "__main__":
    print(json.dumps(measure_latencies(sys.argv[1])))
